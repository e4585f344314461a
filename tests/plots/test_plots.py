import html
import subprocess
import sys
from dataclasses import replace

import numpy as np
import plotly.io as pio
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import noir_lens as nl
from noir_lens import plots
from noir_lens.cli.figures import plot
from noir_lens.instruments.label_lens import Chronometry
from noir_lens.instruments.task_reading import probe_scores
from noir_lens.plots import theme
from noir_lens.steering.evaluation import Evaluation


def planted(n_layers=6, layer=3, n_labels=2, n=60, **fields):
    """A chronometry whose lens is noise below `layer`, and nearly right from there on."""
    targets, rng = np.arange(n) % n_labels, np.random.default_rng(0)
    signal = np.eye(n_labels)[targets][:, None] * (np.arange(n_layers) >= layer)[:, None]
    logits = rng.normal(size=signal.shape) + 8 * signal
    defaults = {"model": "m", "task": "t", "classes": tuple(f"c{i}" for i in range(n_labels))}
    return Chronometry(
        targets=targets,
        logits=logits,
        answer_mass=np.ones((n, n_layers)),
        probe_scores=-logits,
        probe_targets=targets,
        **defaults | fields,
    )


def lines(figure, name):
    return [trace for trace in figure.data if (trace.name or "").startswith(name)]


def dashes(figure):
    return {shape.x0 for shape in figure.layout.shapes if shape.type == "line"}


def test_the_curves_are_each_classs_probability_and_both_aurocs():
    curve = planted()
    figure, second = curve.plot(panels="all"), curve.targets == 1
    raw, centred = lines(figure, "Label: c1")
    np.testing.assert_allclose(raw.y, softmax(curve.logits, -1)[second, :, 1].mean(0))
    unbiased = curve.logits - curve.logits.mean(0)
    np.testing.assert_allclose(centred.y, softmax(unbiased, -1)[second, :, 1].mean(0))
    aurocs = np.array([roc_auc_score(second, x) for x in np.diff(curve.logits)[..., 0].T])
    np.testing.assert_allclose(lines(figure, "AUROC of the lens")[0].y, aurocs)
    np.testing.assert_allclose(lines(figure, "AUROC of a linear")[0].y, 1 - aurocs, atol=1e-12)
    (mark,) = dashes(figure)
    assert 2.5 <= mark <= 3 and len(curve.plot().layout.annotations) == 0


def test_a_band_is_about_two_standard_errors_to_each_side():
    curve = planted(n=400)
    line = curve.curves().query("measure == 'probability' and label == 'c0'")
    right = softmax(curve.logits, -1)[curve.targets == 0, :, 0]
    expected = 2 * 1.96 * right.std(0) / np.sqrt(len(right))
    np.testing.assert_allclose(line["high"] - line["low"], expected, rtol=0.2)


def test_models_of_unequal_depth_share_a_relative_axis():
    figure = planted(6, 2, model="small").plot(planted(32, 23, model="large"))
    assert lines(figure, "small")[0].x[-1] == lines(figure, "large")[0].x[-1] == 1
    assert sorted(dashes(figure)) == pytest.approx([0.45, 0.74], abs=0.04)


def test_unsteered_and_steered_share_the_layer_axis():
    figure = planted(layer=4).plot(planted(layer=1, steered=True), panels="accuracy")
    shown = [trace.name for trace in figure.data if trace.showlegend]
    assert shown == ["unsteered (layer 4)", "steered (layer 1)"]
    assert sorted(np.ceil(list(dashes(figure)))) == [1, 4]
    curve = planted(layer=1)
    right = curve.logits.argmax(-1) == curve.targets[:, None]
    np.testing.assert_allclose(lines(figure, "steered")[0].y, right.mean(0))


def test_a_curve_with_no_layer_no_probe_or_many_classes_is_still_drawn():
    never = replace(planted(), logits=np.zeros((60, 6, 2)))
    assert not dashes(never.plot())
    unprobed = replace(planted(), probe_scores=np.empty((0, 6, 2)), probe_targets=np.empty(0, int))
    assert not lines(unprobed.plot(panels="auroc"), "AUROC of a linear")
    assert lines(planted(n_labels=12).plot(panels=["probability"]), "Right label")


def test_overlaid_curves_take_the_names_that_are_given():
    figure = planted(layer=4).plot(planted(layer=1), names=["base", "<tuned>"])
    assert lines(figure, "base (layer 4)") and lines(figure, "&#60;tuned&#62; (layer 1)")
    for options, complaint in [({"names": ["a"]}, "as many names"), ({"panels": "x"}, "not known")]:
        with pytest.raises(nl.NoirLensError, match=complaint):
            planted().plot(planted(), **options)


def test_a_head_map_has_layers_across_and_outlines_the_chosen_heads():
    values = np.arange(12.0).reshape(3, 4)
    figure = plots.head_maps(values - 8, values, [(2, 1)])
    assert figure.data[1].z[1][2] == values[2, 1]
    assert (figure.data[0].zmin, figure.data[0].zmax) == (-8, 8)
    assert [(shape.x0, shape.y0) for shape in figure.layout.shapes] == [(1.5, 0.5)] * 2


def test_labels_that_look_like_numbers_keep_their_order():
    fields = {"classes": ("10", "2"), "class_shares": np.ones(2) / 2}
    figure = Evaluation(targets=np.array([0, 0, 1]), logits=np.eye(2)[[0, 1, 1]], **fields).plot()
    assert figure.layout.xaxis.ticktext == ("10", "2")
    np.testing.assert_array_equal(figure.data[0].z, [[50, 50], [0, 100]])


@given(st.text("<>&$%{}#;/abr=1 ", max_size=40))
def test_plain_text_holds_no_markup_and_reads_as_typed(text):
    assert not set(theme.escaped(text)) & set("<>$%")
    assert html.unescape(theme.escaped(text)) == text


def test_plotlys_own_default_is_left_alone():
    planted().plot()
    assert pio.templates.default == "plotly"


def test_a_figure_is_refused_an_unknown_suffix_or_a_missing_browser(tmp_path, monkeypatch):
    with pytest.raises(nl.NoirLensError, match=r"\.svg"):
        plots.save_figure(theme.figure("x"), tmp_path / "x.bmp")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nl.NoirLensError, match="Chromium"):
        plots.save_figure(theme.figure("x"), tmp_path / "x.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "start"), [("PNG", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")]
)
def test_images_are_written_by_suffix(tmp_path, suffix, start):
    path = plots.save_figure(planted().plot(), tmp_path / f"curve.{suffix}")
    assert path.read_bytes().startswith(start)


def test_the_command_puts_chronometries_in_one_figure_and_refuses_a_mixture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [planted(model=name).save(name) for name in ("alpha", "beta")]
    plot(files)
    page = (tmp_path / "noir-lens-out/plot-1/alpha.html").read_text("utf-8")
    assert "alpha (layer 3)" in page
    assert "beta (layer 3)" in page

    fields = {"classes": ("a", "b"), "class_shares": np.ones(2) / 2}
    score = Evaluation(targets=np.arange(2), logits=np.eye(2), **fields).save("score")
    with pytest.raises(nl.NoirLensError, match="one at a time"):
        plot([files[0], score])


@pytest.mark.slow
def test_the_command_imports_no_transformer_lens(tmp_path):
    saved, out = planted().save(tmp_path / "curve"), tmp_path / "curve.html"
    script = "import sys; sys.modules.update(transformer_lens=None, transformers=None)\n"
    script += "from noir_lens.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "plot", saved, "--out", out], check=True)
    assert "crystallizes at layer 3" in out.read_text("utf-8")


def test_the_probes_curve_is_at_chance_on_noise():
    targets, noise = np.arange(50) % 2, np.random.default_rng(0).normal(size=(50, 60, 768))
    scores = probe_scores(torch.from_numpy(noise), targets, 2)
    curve = replace(planted(60, n=50), probe_scores=scores)
    assert curve.probe_auroc.mean() == pytest.approx(0.5, abs=0.05)
