"""A method that is defined here, in one place, and that everything else then uses."""

from dataclasses import dataclass

import numpy as np
import planted
import pytest
import tiny

import noir_lens as nl
from noir_lens.experiments.study import cells
from noir_lens.methods import METHODS, Discovery, Method
from noir_lens.report import write_report
from noir_lens.steering.constant import constant_steering


@pytest.fixture(autouse=True)
def toy():
    @dataclass(frozen=True)
    class Centring(Method):
        name, title, colour = "centring", "the centring vector", "#123456"

        share: float = 1.0

        def fit(self, recording):
            """Take the train examples' mean off the coordinate that the labels are read from."""
            vector = 0 * recording.sample.resid[0, -1]
            vector[planted.ANSWER] = (
                -self.share * recording.sample.resid[:, -1, planted.ANSWER].mean()
            )
            return Discovery.of(recording, constant_steering(recording, {planted.N_LAYERS: vector}))

    yield
    del METHODS["centring"]


@pytest.fixture(scope="module")
def model():
    return planted.model()


def test_it_is_discovered_explored_saved_and_loaded(model, tmp_path):
    train, held_out = tiny.task(50).split(20)
    found = nl.load(nl.discover(model, train, method="centring").save(tmp_path / "toy.safetensors"))
    assert found.method == "centring" and nl.evaluate(model, held_out, found).accuracy > 0.9
    half = nl.discover(model, train, method="centring", share=0.5)
    explorer = found.explore(model, held_out)
    explorer.sliders["magnitude"].value /= 2
    np.testing.assert_allclose(explorer.steering.vector, half.steering.vector, atol=1e-6)


def test_it_is_compared_recommended_and_reported(model, tmp_path):
    task = tiny.task(60)
    result = nl.compare(model, task, train_size=20, methods=["repe", "centring"], share=1.0)
    assert list(result.discoveries) == ["repe", "centring"] and result.accuracy("centring") > 0.9
    assert "The centring vector scores" in result.verdict and result.recommended == "centring"
    page = write_report(tmp_path / "report.html", result, nl.chronometry(model, task)).read_text()
    assert "<h2>What the centring vector found</h2>" in page and "#123456" in page


def test_it_is_audited(model):
    result = nl.audit(model, tiny.task(30), methods="centring", train_size=20, scales=[0])
    assert result.to_frame()["method"].tolist() == ["unsteered", "centring", "centring"]
    assert "#123456" in result.plot().to_json()


def test_it_runs_in_a_study(model, tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "load_model", lambda **_: model)
    monkeypatch.setattr(cells.ModelSource, "contents", lambda _: None)
    tiny.task(40).to_frame().to_csv(tmp_path / "reviews.csv", index=False)
    (tmp_path / "study.toml").write_text(
        'tasks.reviews = { source = "reviews.csv" }\n[[grid]]\nmodels = ["planted"]\n'
        'tasks = ["reviews"]\nexperiments = ["compare"]\ntrain_size = 20\n'
        'options = { methods = ["centring"], share = 1.0 }'
    )
    study = nl.run_study(tmp_path / "study.toml", tmp_path / "out")
    assert study.to_frame().set_index("method").loc["centring", "gain"] > 0.3
    assert "centring" in [trace.name for trace in study.plot().data]
