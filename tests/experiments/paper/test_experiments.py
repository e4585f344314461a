"""The paper's experiments, against ordinary hooked passes of tiny models."""

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import noir_lens as nl
from noir_lens.experiments import paper
from noir_lens.experiments.paper import baselines, washout
from noir_lens.experiments.paper.ablations import VARIANTS
from noir_lens.experiments.paper.runs import divide, summarise_runs
from noir_lens.model import as_network

SIZES = {"train_size": 12, "max_held_out": 16, "seed": 0}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def task():
    return tiny.task(48)


@pytest.fixture(scope="module")
def ablations(model, task):
    return paper.ablate(model, task, variants=list(VARIANTS), folds=2, **SIZES)


def reloaded(result, folder):
    again = nl.load(result.save(folder / "result.safetensors"))
    pd.testing.assert_frame_equal(again.to_frame(), result.to_frame())
    assert repr(again) == repr(result)
    assert again.plot().data
    return again


def test_every_variant_scores_what_its_steering_does_to_the_model(model, task, ablations):
    _, held_out = divide(task, folds=2, **SIZES)
    assert set(ablations.steerings) == {"deep-noir", *VARIANTS}
    for name, (_, steering) in ablations.steerings.items():
        expected = tiny.label_logits(model, held_out[:3], fwd_hooks=steering.fwd_hooks())
        np.testing.assert_allclose(ablations.evaluations[name][1].logits[:3], expected, atol=1e-4)


def test_ablations_start_from_the_same_deep_noir_and_bias_as_compare(model, task, ablations):
    comparison = nl.compare(model, task, folds=2, **SIZES)
    for row in ("unsteered", "bias", "deep-noir"):
        ours, theirs = ([x.logits for x in one.evaluations[row]] for one in (ablations, comparison))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_each_ablation_takes_out_its_own_part(ablations):
    def found(name):
        steerings = [one for one in ablations.steerings[name] if one.relative_norm]
        assert steerings
        return steerings

    assert all(one.positions == "all" for one in found("all-positions"))
    assert all(one.vector.count_nonzero() in (8, 16, 32) for one in found("slices"))


def test_without_calibration_the_magnitude_is_fixed(task):
    result = paper.ablate(planted.model(), task, variants=["no-calibration"], **SIZES)
    norms = {name: steering.relative_norm for name, (steering,) in result.steerings.items()}
    assert norms["no-calibration"] == pytest.approx(0.5)
    assert norms["deep-noir"] != pytest.approx(0.5)


@pytest.mark.parametrize("name", ["repe-grid", "no-mask"])
def test_unmasked_vectors_lie_along_the_difference_of_the_class_means(model, task, ablations, name):
    (train, _), _ = divide(task, folds=2, **SIZES)
    steering, streams = ablations.steerings[name][0], []
    hook = (steering.hook_name, lambda stream, hook: streams.append(stream[0, -1]))
    tiny.label_logits(model, train, fwd_hooks=[hook])
    means = [torch.stack(streams)[train.targets == label].mean(0) for label in (0, 1)]
    cosine = torch.cosine_similarity(means[1] - means[0], steering.vector, dim=0)
    assert abs(float(cosine)) == pytest.approx(1, abs=1e-4)


def test_each_baseline_tries_the_configurations_that_it_is_said_to(task, monkeypatch):
    tried, best = [], baselines._best

    def spy(recording, candidates):
        tried.append({(one.layer + 1, one.heads, one.sign, size) for one, size in candidates})
        return best(recording, candidates)

    monkeypatch.setattr(baselines, "_best", spy)
    paper.compare_baselines(tiny.model(n_layer=4), task, **SIZES)
    repe, grid, random = tried
    assert repe == {(2, (0, 1, 2, 3), sign, 5.0) for sign in (1, -1)}
    assert repe < grid
    assert len(grid) == 4 * 2 * 6
    assert len(random) == 30
    assert {len(heads) for _, heads, _, _ in random} == {1, 2, 4}


def test_weight_ratios_are_the_rankings_that_discover_gives(model, task, ablations):
    (train, _), _ = divide(task, folds=2, **SIZES)
    table = ablations.weight_ratios.query("fold == 0").set_index("lens_weight")
    assert len(table) == 7
    for weight in (0.2, 0.8):
        found = nl.discover(model, train, lens_weight=weight, magnitude=1.0)
        assert list(table["top_layers"][weight]) == found.ranking.order


def test_ablations_survive_saving(ablations, tmp_path):
    assert reloaded(ablations, tmp_path).weight_ratios.equals(ablations.weight_ratios)


@given(st.lists(st.integers(0, 100), min_size=2, max_size=9, unique=True))
def test_the_interval_over_runs_is_scipys(percents):
    gains = np.array(percents) / 100 - 0.5
    runs = pd.DataFrame({"method": "m", "unsteered": 0.5, "accuracy": gains + 0.5, "p": 0.01})
    (row,) = summarise_runs(runs).itertuples()
    expected = stats.ttest_1samp(gains, 0).confidence_interval()
    assert (row.low, row.high) == pytest.approx(tuple(expected))
    assert row.improved == row.significant == sum(p > 50 for p in percents)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox"])
def test_a_full_rank_update_does_to_a_train_prompts_stream_what_the_vector_does(kind, architecture):
    model, train = tiny.model(f"{kind}-{architecture}"), tiny.task(4)
    net, vector, streams = as_network(model), torch.linspace(-1, 1, 32), []
    update = washout.weight_update(washout._mlp_activations(net, train, 1), vector, rank=4)
    hooks = [("blocks.2.hook_resid_pre", lambda stream, hook: streams.append(stream[0, -1]))]
    tiny.label_logits(model, train[0], fwd_hooks=hooks)
    with washout._updated(washout._output_weight(net, 1), update):
        tiny.label_logits(model, train[0], fwd_hooks=hooks)
    torch.testing.assert_close(streams[1] - streams[0], vector, atol=1e-3, rtol=0)


def test_washout_is_linear_in_small_sizes_and_restores_the_weights(model, task, tmp_path):
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    result = paper.measure_washout(model, task, sizes=(1e-3, 1e-2), **SIZES)
    assert all(torch.equal(weight, before[name]) for name, weight in model.named_parameters())
    table = reloaded(result, tmp_path).to_frame().set_index("update")
    small, larger = table.loc["0.1%"], table.loc["1%"]
    assert small["size"] == pytest.approx(1e-3)
    assert larger["weight_shift"] / small["weight_shift"] == pytest.approx(10, rel=0.1)
    assert table.loc["full", "by_size"] == 1
    np.testing.assert_allclose(table["attenuation"], table["by_size"] * table["by_route"])


def test_an_interrupted_washout_restores_the_weights(model, task, monkeypatch):
    before, read = [weight.clone() for weight in model.parameters()], washout._read

    def unchanged():
        return all(map(torch.equal, before, model.parameters()))

    def interrupt_once_updated(*args):
        if not unchanged():
            raise KeyboardInterrupt
        return read(*args)

    monkeypatch.setattr(washout, "_read", interrupt_once_updated)
    with pytest.raises(KeyboardInterrupt):
        paper.measure_washout(model, task, **SIZES)
    assert unchanged()


def test_reasoning_sets_aside_questions_that_would_lose_an_option(model, caplog):
    texts = [f"{text}\nA. film\nB. plot" for text in tiny.task(20).texts]
    texts += [f"{'story ' * 60}\nA. film\nB. plot", "a film with no options"]
    questions = nl.Task(texts, ["A", "B"] * 11, max_text_tokens=50)
    result = paper.compare_on_questions(model, questions, train_size=8)
    assert "Set aside 2 question(s)" in caplog.text
    assert len(result.targets) == 12
    assert result.evaluations["unsteered"][0].n_cut == 0


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        (paper.ablate, {"variants": ["no-heads"]}, "no-mask"),
        (paper.measure_washout, {"sizes": [0.0]}, "above 0"),
        (paper.measure_washout, {"rank": 0}, "rank"),
        (paper.compare_on_questions, {}, "lists the options"),
        (paper.compare_baselines, {"folds": 9}, "Too few examples"),
    ],
)
def test_mistakes_are_refused_in_one_line(model, task, experiment, options, message):
    with pytest.raises(nl.NoirLensError, match=message):
        experiment(model, task, **SIZES | options)


def test_washout_refuses_a_precision_that_would_round_its_updates_away(task):
    with pytest.raises(nl.NoirLensError, match="float32"):
        paper.measure_washout(tiny.model(dtype=torch.bfloat16), task, **SIZES)
