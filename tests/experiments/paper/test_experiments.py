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
from noir_lens.experiments.paper import washout
from noir_lens.experiments.paper.ablations import VARIANTS
from noir_lens.experiments.paper.runs import summarise_runs
from noir_lens.methods import choose_methods
from noir_lens.methods.deep_noir import DeepNoir
from noir_lens.model import as_network

SIZES = {"train_size": 12, "max_held_out": 16, "seed": 0}


def two_train_sets(task):
    trains, rest = task.folds(SIZES["train_size"], 2)
    return trains, rest.balanced(SIZES["max_held_out"])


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
    _, held_out = two_train_sets(task)
    assert set(ablations.steerings) == {"deep-noir", *VARIANTS}
    for name, (_, steering) in ablations.steerings.items():
        expected = tiny.label_logits(model, held_out[:3], fwd_hooks=steering.fwd_hooks())
        np.testing.assert_allclose(ablations.evaluations[name][1].logits[:3], expected, atol=1e-4)


def test_ablations_start_from_the_same_deep_noir_and_bias_as_compare(model, task, ablations):
    comparison = nl.compare(model, task, folds=2, **SIZES)
    for row in ("unsteered", "bias", "deep-noir"):
        ours, theirs = ([x.logits for x in one.evaluations[row]] for one in (ablations, comparison))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_each_ablation_takes_out_its_own_part(task):
    model, (train, _) = tiny.model(n_layer=8), task.split(12)
    recording = nl.record(model, train, positions="all")
    full, unranked, sliced = (
        method.fit(recording) for method in (DeepNoir(), VARIANTS["no-ranking"], VARIANTS["slices"])
    )
    ranked, drawn = ({one.layer for one in found.directions} for found in (full, unranked))
    assert ranked == set(full.ranking.order[:5])
    assert drawn == set(np.random.default_rng(0).permutation(8)[:5]) != ranked
    assert {len(one.heads) for one in sliced.directions} == {1, 2, 4}
    for one in sliced.directions:
        assert set((one.unit.nonzero().flatten() // 8).tolist()) == set(one.heads)


def test_an_ablations_steerings_have_its_name_and_positions(ablations):
    for name, steerings in ablations.steerings.items():
        positions = "all" if name == "all-positions" else "answer"
        assert {(one.method, one.positions) for one in steerings} == {(name, positions)}


def test_an_audit_calls_a_baselines_vector_by_its_own_name(model, task, ablations):
    table = nl.audit(
        model, task, ablations.steerings["repe"][0], scales=[], max_held_out=4
    ).to_frame()
    assert table["method"].tolist() == ["unsteered", "repe"]


def test_without_calibration_the_magnitude_is_fixed(task):
    result = paper.ablate(planted.model(), task, variants=["no-calibration"], **SIZES)
    norms = {name: steering.relative_norm for name, (steering,) in result.steerings.items()}
    assert norms["no-calibration"] == pytest.approx(0.5)
    assert norms["deep-noir"] != pytest.approx(0.5)


@pytest.mark.parametrize("name", ["repe-grid", "no-mask"])
def test_unmasked_vectors_lie_along_the_difference_of_the_class_means(model, task, ablations, name):
    (train, _), _ = two_train_sets(task)
    steering, streams = ablations.steerings[name][0], []
    hook = (steering.hook_name, lambda stream, hook: streams.append(stream[0, -1]))
    tiny.label_logits(model, train, fwd_hooks=[hook])
    means = [torch.stack(streams)[train.targets == label].mean(0) for label in (0, 1)]
    cosine = torch.cosine_similarity(means[1] - means[0], steering.vector, dim=0)
    assert abs(float(cosine)) == pytest.approx(1, abs=1e-4)


def test_each_baseline_tries_the_configurations_that_it_is_said_to(task):
    recording = nl.record(tiny.model(n_layer=4), task[:12])
    repe, grid, random = (
        {(one.layer + 1, one.heads, one.sign, one.magnitude) for one in trials[1:].itertuples()}
        for method in choose_methods(["repe", "repe-grid", "random-search"]).values()
        for trials in [method.fit(recording).trials]
    )
    assert repe == {(2, (0, 1, 2, 3), sign, 5.0) for sign in (1, -1)}
    assert repe < grid
    assert len(grid) == 4 * 2 * 6
    assert len(random) == 30
    assert {len(heads) for _, heads, _, _ in random} == {1, 2, 4}


def test_weight_ratios_are_the_rankings_that_discover_gives(model, task, ablations):
    (train, _), _ = two_train_sets(task)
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
    (row,) = summarise_runs(runs.assign(top_is_label=1.0)).itertuples()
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


def test_washouts_measures_are_those_of_plain_passes(task):
    model, (train, rest) = tiny.model(), task.split(12)
    held_out, steering = rest.balanced(16), nl.discover(model, train).steering
    row = (
        paper.measure_washout(model, task, sizes=[0.01], **SIZES)
        .to_frame()
        .set_index("update")
        .loc["1%"]
    )
    net, block, seen = as_network(model), steering.entry_layer - 1, []
    next_norm = (
        model.ln_final if steering.entry_layer == 3 else model.blocks[steering.entry_layer].ln1
    )

    def margins(hooks=()):
        seen.clear()
        keep = next_norm.register_forward_hook(lambda _, x, y: seen.append([x[0][0, -1], y[0, -1]]))
        with keep:
            logits = tiny.label_logits(model, held_out, fwd_hooks=list(hooks))
        return logits.diff()[:, 0], torch.stack([torch.stack(pair) for pair in seen])

    plain, before = margins()
    whole, part = (margins(steering.scaled(s).fwd_hooks())[0] for s in (1, row["share"]))
    weight = washout._output_weight(net, block)
    update = washout.weight_update(washout._mlp_activations(net, train, block), steering.vector, 4)
    with washout._updated(weight, update * 0.01 * weight.norm() / update.norm()):
        updated, after = margins()
    whole, part, updated = (float((x - plain).abs().mean()) for x in (whole, part, updated))
    raw, normalised = ((after - before).norm(dim=-1) / before.norm(dim=-1)).T
    expected = [whole / updated, whole / part, part / updated, float((raw / normalised).median())]
    measured = row[["attenuation", "by_size", "by_route", "by_norm"]].tolist()
    assert measured == pytest.approx(expected, rel=1e-2)


def test_a_norm_that_hides_a_change_shows_in_washout():
    model = tiny.model()
    before = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    after = before + 0.01 * torch.eye(32)[3]
    assert washout._shrinkage(as_network(model), 0, before, after) < 2
    model.blocks[1].ln1.weight.data[3] = 0
    assert washout._shrinkage(as_network(model), 0, before, after) > 3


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
