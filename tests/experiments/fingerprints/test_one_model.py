"""Measuring a fingerprint, in Python and from the command line."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy.stats import spearmanr
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.experiments.fingerprints import correction_topology
from noir_lens.methods.relay import lift

OTHER = "{text}\nThe film was"
SMALL = {"seeds": 2, "train_size": 10}


@pytest.fixture(scope="module")
def model():
    return tiny.model(n_head=8, n_layer=5)


@pytest.fixture(scope="module")
def found(model):
    return nl.fingerprint(model, tiny.task(name="films"), templates=[OTHER], **SMALL)


def test_a_run_holds_what_the_separate_tools_find_on_its_train_set(model, found):
    train = tiny.task(template=OTHER).folds(10, 2)[0][1]
    run, curve = found.runs[-1], nl.chronometry(model, train)
    constant, relay = (nl.discover(model, train, method=m, seed=1) for m in ("deep-noir", "relay"))
    assert (run.task, run.template, run.seed) == ("films", 1, 1)
    assert run.lens == pytest.approx(curve.auroc)
    assert run.probe == pytest.approx(curve.probe_auroc)
    assert run.crystallization_layer == curve.crystallization_layer
    assert (run.layer, run.heads) == (constant.layer, constant.heads)
    assert run.accuracies["unsteered"] == nl.evaluate(model, train).balanced_accuracy
    assert run.accuracies["deep-noir"] == constant.train_accuracy
    assert run.accuracies["relay"] == relay.train_accuracy
    assert set(zip(*run.topology.reads.nonzero(), strict=True)) == set(relay.heads)
    expected = nl.head_scores(model, train).mean_attribution
    assert run.topology.attribution == pytest.approx(expected, abs=1e-5)


def test_agreement_pairs_runs_that_differ_in_one_thing_only(found):
    maps = {(run.template, run.seed): run.topology.attribution.ravel() for run in found.runs}
    seeds = [spearmanr(maps[t, 0], maps[t, 1]).statistic for t in (0, 1)]
    templates = [spearmanr(maps[0, s], maps[1, s]).statistic for s in (0, 1)]
    row = found.agreement().set_index("measure").loc["attribution"]
    assert row["across_seeds"] == pytest.approx(np.mean(seeds))
    assert row["across_templates"] == pytest.approx(np.mean(templates))


def test_a_saved_fingerprint_is_the_same_and_holds_no_text(found, tmp_path):
    path = found.save(tmp_path / "fingerprint.safetensors")
    loaded = nl.load(path)
    pd.testing.assert_frame_equal(loaded.to_frame(), found.to_frame())
    pd.testing.assert_frame_equal(loaded.topology().to_frame(), found.topology().to_frame())
    assert (repr(loaded), loaded.settings) == (repr(found), found.settings)
    assert not any(text.encode() in path.read_bytes() for text in tiny.task().texts)


def test_each_task_has_its_own_templates_and_by_default_gains_an_instruction():
    three = tiny.task(30, ("bad", "good", "mixed"), name="three")
    tasks, given = [tiny.task(name="two"), three], {"two": []}
    found = nl.fingerprint(tiny.model(), tasks, templates=given, seeds=1, train_size=15)
    assert [(run.task, run.template) for run in found.runs] == [
        ("two", 0),
        ("three", 0),
        ("three", 1),
    ]
    own, instructed = found.settings["three"]["templates"]
    assert instructed.endswith(f"bad, good or mixed.\n\n{own}")
    assert found.agreement()["across_seeds"].isna().all()


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ([], {}, "one or more tasks"),
        ([tiny.task(), tiny.task()], {}, "share a name"),
        (tiny.task(), {"seeds": 0}, "seeds=0"),
        (tiny.task(), {"seeds": 5}, "Too few examples"),
        (tiny.task(), {"train_size": 8}, "at least 5 of each class"),
        (tiny.task(), {"magnitude": float("nan")}, "out of range"),
        (tiny.task(), {"templates": ["no slot"]}, "has no {text}"),
        (tiny.task(), {"templates": {"other": []}}, "'other' is not known"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_touched(tasks, options, message):
    with pytest.raises(nl.NoirLensError, match=message):
        nl.fingerprint(None, tasks, **SMALL | options)


def test_the_commands_measure_two_models_and_then_compare_them(tmp_path):
    tiny.task().to_frame().to_csv(data := tmp_path / "films.csv", index=False)

    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    files = []
    for name in ("gpt2", "llama"):
        for part in (tiny.huggingface(name), tiny.tokenizer()):
            part.save_pretrained(tmp_path / name)
        options = ["--seeds", 1, "--train-size", 10, "--other-template", r"{text}\nIt was"]
        out = ["--out", tmp_path / f"{name}-out"]
        said = run("fingerprint", data, "--model", tmp_path / name, *options, *out)
        assert [row["template"] for row in said["table"]] == [0, 1]
        files.append(said["files"]["fingerprint"])
    assert nl.load(files[0]).settings["films"]["templates"][1] == "{text}\nIt was"

    said = run("compare-fingerprints", *files, "--out", tmp_path)
    assert {(row["first"], row["second"]) for row in said["table"]} == {("gpt2", "llama")}
    assert said["mismatches"] == {}
    assert f"{said['pairs'][0]['distance']:.2f} apart" in said["summary"]
    assert (tmp_path / "fingerprints.html").read_text("utf-8").count("<figure>") == 4


def test_the_corrections_run_where_the_relay_lifts_its_labels(monkeypatch):
    monkeypatch.setattr(lift, "_FAR", np.inf)  # a random model's heads do not show the template
    model, task = tiny.model(), tiny.task()
    train = task.folds(20, 1)[0][0]
    relay = nl.discover(model, train, method="relay")
    assert relay.steering.lift is not None
    (run,) = nl.fingerprint(model, task, templates=[], seeds=1, train_size=20).runs
    assert run.accuracies["relay"] == relay.train_accuracy
    np.testing.assert_array_equal(correction_topology(model, train).reads, run.topology.reads)
