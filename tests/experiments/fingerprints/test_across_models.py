"""Comparing and drawing fingerprints, on made-up ones whose true differences are known."""

import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import noir_lens as nl
from noir_lens.experiments.fingerprints import Fingerprint, Run, Topology
from noir_lens.experiments.fingerprints.profiles import profile


def made_up(model, shape=(12, 4), peak=0.5, *, draw=0, seeds=3, sway=0.0, task="films", **settings):
    """All happens at depth `peak`, or `sway` later in a second template, with some noise."""
    rng, runs, depth = np.random.default_rng(draw), [], np.arange(1, shape[0] + 1) / shape[0]
    for template, seed in product(range(1 + bool(sway)), range(seeds)):
        at = peak + sway * template
        bump = np.exp(-(((depth - 0.5 / shape[0] - at) / 0.2) ** 2))[:, None]
        curve = 0.5 + 0.4 / (1 + np.exp(10 * (at - depth)))
        topology = Topology(
            model=model,
            task=task,
            attribution=bump * rng.normal(size=shape),
            gain=0.1 * bump + 0.02 * rng.normal(size=shape),
            reads=(rng.random(shape) < bump).astype(float),
            control_auroc=0.6,
        )
        lens, probe = curve + 0.02 * rng.normal(size=(2, shape[0]))
        measured = {"lens": lens, "probe": probe + 0.05, "topology": topology}
        chosen = {"crystallization_layer": int(at * shape[0]), "layer": 1, "heads": (0,)}
        runs.append(
            Run(task=task, template=template, seed=seed, accuracies={}, **measured | chosen)
        )
    return Fingerprint(model=model, runs=tuple(runs), settings={task: {"chat": False} | settings})


def verdicts(*fingerprints):
    return nl.compare_fingerprints(fingerprints).to_frame().set_index("measure")["exceeds_noise"]


def test_models_that_decide_at_different_depths_differ_in_every_measure():
    assert verdicts(made_up("early", peak=0.25), made_up("late", (32, 8), 0.75)).all()


def test_one_profile_in_models_of_different_shapes_seldom_differs():
    pairs = [(made_up("a", draw=i), made_up("b", (36, 9), draw=100 + i)) for i in range(10)]
    assert np.mean([verdicts(*pair).mean() for pair in pairs]) < 0.05


def test_a_difference_that_a_template_could_cause_is_not_counted():
    steady = made_up("a", peak=0.3), made_up("b", peak=0.5, draw=1)
    swayed = made_up("a", peak=0.1, sway=0.4), made_up("b", peak=0.5, draw=1)
    assert verdicts(*steady).all()
    assert not verdicts(*swayed).any()


def test_a_single_run_gives_no_verdict():
    result = nl.compare_fingerprints([made_up("a", seeds=1), made_up("b", peak=0.9)])
    assert result.to_frame()["exceeds_noise"].isna().all()
    assert result.overview()["differ_in"].tolist() == ["cannot tell"]
    assert "cannot show whether" in result.summary()


def test_the_correlation_is_spearmans_of_the_mean_profiles():
    pair = made_up("org/a"), made_up("org/b", peak=0.7, draw=1)
    expected = spearmanr(*(one.topology().gain.mean(1) for one in pair)).statistic
    matrix = nl.compare_fingerprints(pair).correlation("gain")
    assert matrix.loc[["a", "b"], ["a", "b"]].to_numpy() == pytest.approx(
        np.array([[1, expected], [expected, 1]])
    )


@given(st.integers(2, 12), st.integers(1, 4), st.integers(1, 12), st.integers(0, 99))
def test_a_maps_profile_ignores_head_numbers_and_how_finely_depth_is_cut(layers, cuts, grid, draw):
    run = made_up("a", (layers, 4), draw=draw, seeds=1).runs[0]
    finer = {name: x.repeat(cuts, 0)[:, ::-1] for name, x in run.topology.maps.items()}
    deeper = replace(run, topology=replace(run.topology, **finer))
    for measure in finer:
        assert profile(deeper, measure, grid) == pytest.approx(profile(run, measure, grid))
    assert profile(run, "attribution", grid).sum() == pytest.approx(1)
    assert profile(run, "gain", grid).mean() == pytest.approx(run.topology.gain.mean())


def test_a_decision_crystallizes_only_if_it_does_in_most_runs():
    found = made_up("a", seeds=4)

    def depth(*layers):
        runs = (
            replace(r, crystallization_layer=n) for r, n in zip(found.runs, layers, strict=True)
        )
        return replace(found, runs=tuple(runs)).crystallization_depth()

    assert depth(0, 2, 5, None) == 6 / 12
    assert depth(0, 2, None, None) is None


def test_different_settings_are_flagged_in_the_summary_and_in_every_figure():
    same = nl.compare_fingerprints([made_up("a"), made_up("a")])
    assert list(same.fingerprints) == ["a (1)", "a (2)"]
    assert not same.mismatches
    assert "Caution" not in same.summary()

    result = nl.compare_fingerprints([made_up("a"), made_up("b", chat=True)])
    assert result.mismatches == {"films": ["chat"]}
    assert "settings differ (chat)" in result.summary()
    for figure in (result.plot(), result.plot_profiles(), result.plot_correlations()):
        assert "different settings:</b> chat" in figure.layout.title.subtitle.text


def test_side_by_side_maps_hold_each_layers_values_sorted_on_one_scale():
    pair = made_up("<b>a", (6, 8)), made_up("b", (32, 4), draw=1)
    figure = nl.compare_fingerprints(pair).plot()
    gains = [trace for trace in figure.data if trace.type == "heatmap"][2:4]
    for trace, one in zip(gains, pair, strict=True):
        assert np.allclose(trace.z.T, 100 * np.sort(one.topology().gain, 1))
        assert trace.x0 + (one.n_layers - 0.5) * trace.dx == pytest.approx(1)
    assert gains[0].zmax == gains[1].zmax
    assert figure.layout.annotations[0].text == "<b>&#60;b&#62;a</b>"


def test_what_cannot_be_compared_is_refused(tmp_path):
    one = made_up("a")
    other_kind = one.topology().save(tmp_path / "topology.safetensors")
    for given_, message in [
        ([one], "two or more"),
        ([one, made_up("b", task="spam")], "share no task"),
        ([one, other_kind], "holds a Topology"),
        ([one, tmp_path / "missing"], "no file"),
    ]:
        with pytest.raises(nl.NoirLensError, match=message):
            nl.compare_fingerprints(given_)


@pytest.mark.slow
def test_saved_fingerprints_are_compared_and_drawn_without_transformer_lens(tmp_path):
    files = [made_up(name).save(tmp_path / name) for name in "ab"]
    script = (
        "import sys, noir_lens as nl\n"
        "result = nl.load(nl.compare_fingerprints(sys.argv[1:]).save(sys.argv[1] + 'b'))\n"
        "result.plot(), result.fingerprints['a'].plot(), result._repr_html_()\n"
        "assert not {'transformer_lens', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *files], check=True)
