import numpy as np
import planted
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import noir_lens as nl
from noir_lens.engine import recording
from noir_lens.methods.deep_noir.directions import Direction
from noir_lens.methods.deep_noir.golden import golden_section
from noir_lens.methods.deep_noir.magnitudes import Trial
from noir_lens.methods.deep_noir.selection import select


@pytest.fixture(scope="module")
def circuit():
    model = planted.model()
    train, held_out = tiny.task(80).split(30)
    return model, train, held_out, nl.discover(model, train)


def trial(answers, n_heads, magnitude):
    direction = Direction(0, tuple(range(n_heads)), "good", 1, torch.ones(1)) if n_heads else None
    return Trial(direction, float(magnitude), "coarse", np.eye(2)[answers], 1)


def test_the_planted_layer_and_head_rank_first(circuit):
    *_, found = circuit
    assert found.ranking.order[0] == planted.LAYER
    for scores in (found.head_scores.mean_attribution, found.head_scores.adversarial_strength):
        best = np.unravel_index(np.abs(scores).argmax(), scores.shape)
        assert best == (planted.LAYER, planted.HEAD)
    assert (found.layer, found.heads) == (planted.LAYER, (planted.HEAD,))
    assert found.steering.hook_name == f"blocks.{planted.LAYER + 1}.hook_resid_pre"


def test_the_steering_corrects_the_planted_fault(circuit):
    model, _, held_out, found = circuit
    assert set(nl.evaluate(model, held_out).predictions) == {"good"}
    steered = tiny.label_logits(model, held_out, fwd_hooks=found.steering.fwd_hooks())
    assert (steered.argmax(-1).numpy() == held_out.targets).mean() >= 0.95
    vector = found.steering.vector
    assert vector[planted.ANSWER] / vector.norm() < -0.95


def test_a_model_without_the_fault_is_left_alone():
    model, task = planted.model(fault=0.0), tiny.task(20)
    found = nl.discover(model, task)
    assert not found.helps and found.layer is None and not found.steering.vector.any()
    with found.steering.apply(model):
        steered = tiny.label_logits(model, task)
    assert torch.equal(steered, tiny.label_logits(model, task))


def test_the_coarse_scan_covers_every_top_layer_head_count_and_sign(circuit):
    *_, found = circuit
    coarse = found.trials.query("stage == 'coarse'")
    lines = set(zip(coarse.layer, coarse.n_heads, coarse.sign, strict=True))
    assert lines == {(n, k, s) for n in found.ranking.order[:5] for k in (1, 2, 4) for s in (1, -1)}
    assert found.trials.magnitude[1:].between(0.01, 20).all()


def test_a_magnitude_of_one_is_a_tenth_of_the_median_residual_norm(circuit):
    model, train, _, found = circuit
    name = found.steering.hook_name
    caches = [model.run_with_cache(torch.tensor([t]))[1] for t in train.tokens(model)]
    median = np.median([cache[name][0, -1].norm().item() for cache in caches])
    assert found.steering.vector.norm() == pytest.approx(found.magnitude * median / 10, rel=1e-4)
    assert found.steering.relative_norm == pytest.approx(found.magnitude / 10, rel=1e-4)


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"positions": "all", "top_layers": 2}, {"mask": "slices"}, {"rounds": 3}],
    ids=str,
)
def test_the_chosen_trial_scores_what_the_steered_model_does(name, options):
    model, task = tiny.model(name), tiny.task(16)
    found = nl.discover(model, task, **options)
    assert found.helps
    with found.steering.apply(model):
        logits = tiny.label_logits(model, task)
    last = found.chosen.iloc[-1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(task.targets))
    assert loss.item() == pytest.approx(last.log_loss, abs=1e-4)
    assert (logits.argmax(-1).numpy() == task.targets).mean() == pytest.approx(
        last.balanced_accuracy
    )


def test_each_kept_round_helps_and_uses_a_new_layer():
    runs = [
        nl.discover(tiny.model(seed=s), tiny.task(60), rounds=5, top_layers=1, head_counts=[1])
        for s in (0, 4)
    ]
    assert max(len(found.chosen) for found in runs) > 1
    for found in runs:
        assert found.chosen.layer.is_unique and len(found.steering.vectors) == len(found.chosen)
        assert (np.diff(found.chosen.balanced_accuracy) > 0).all()


@pytest.mark.parametrize("name", [f"{kind}-qwen3" for kind in tiny.KINDS])
def test_a_head_mask_means_attention_heads_and_not_slices_of_the_stream(name):
    model, task = tiny.model(name), tiny.task(12)
    assert model.cfg.n_heads * model.cfg.d_head != model.cfg.d_model
    for direction in nl.discover(model, task, head_counts=[1]).directions:
        writes = model.blocks[direction.layer].attn.W_O[direction.heads[0]].detach().numpy()
        _, leftover, *_ = np.linalg.lstsq(writes.T, direction.unit.numpy())
        assert leftover < 1e-9 and direction.unit.norm() == pytest.approx(1)
    for direction in nl.discover(model, task, head_counts=[1], mask="slices").directions:
        (head,) = direction.heads
        assert direction.unit.nonzero().flatten().tolist() == list(range(8 * head, 8 * head + 8))


def test_an_unmasked_direction_is_the_difference_of_the_class_means():
    model, task = tiny.model(), tiny.task(10)
    direction, opposite = nl.discover(model, task, mask="none", layers=[0]).directions
    caches = [model.run_with_cache(torch.tensor([t]))[1] for t in task.tokens(model)]
    streams = torch.stack([cache["blocks.1.hook_resid_pre"][0, -1] for cache in caches])
    difference = streams[task.targets == 1].mean(0) - streams[task.targets == 0].mean(0)
    torch.testing.assert_close(direction.unit, difference / difference.norm(), atol=1e-4, rtol=0)
    assert torch.equal(opposite.unit, -direction.unit)


def test_ties_go_to_fewer_heads_and_then_to_the_lower_magnitude():
    targets, right = np.array([0, 0, 1, 1]), [0, 0, 1, 1]
    unsteered, nearly = trial([1, 1, 1, 1], 0, 0), trial([0, 1, 1, 1], 1, 0.1)
    trials = [unsteered, nearly, trial(right, 4, 1), trial(right, 2, 9), trial(right, 2, 3)]
    assert select(trials, targets, np.full(4, 0.25)) is trials[-1]


def test_always_answering_the_majority_label_is_never_chosen():
    targets = np.array([0] * 9 + [1])
    below_chance, majority = trial([1] + [0] * 9, 0, 0), trial([0] * 10, 1, 1)
    weights = np.where(targets, 1 / 2, 1 / 18)
    assert majority.accuracy(targets) == 0.5
    assert select([below_chance, majority], targets, weights) is below_chance


def test_many_examples_are_searched_on_a_balanced_sample_and_the_result_says_so(monkeypatch):
    monkeypatch.setattr(recording, "SAMPLE_SIZE", 12)
    task = tiny.task(60)
    task = task[(task.targets == 0) | (np.arange(60) < 14)]
    found = nl.discover(planted.model(), task)
    assert np.bincount(found.head_scores.targets).tolist() == [6, 6]
    assert "a sample of 12 of the 37 train examples" in repr(found)


@given(st.lists(st.floats(-4.9, 4.9), min_size=1, max_size=5))
def test_golden_section_finds_each_lines_peak(peaks):
    bound = np.full(len(peaks), 5.0)
    found = golden_section(lambda x: -np.abs(x - peaks), -bound, bound, 20)
    np.testing.assert_allclose(found, peaks, atol=10 * 0.62**19)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "magic"}, "'deep-noir', 'relay'"),
        ({"mask": "head"}, "'heads', 'slices'"),
        ({"rounds": 6}, "1 to 5"),
        ({"round": 2}, "'rounds'"),
        ({"layers": [0, 3]}, "0 to 2"),
        ({"head_counts": [0]}, "whole number from 1"),
        ({"method": "relay", "rounds": 2}, "no option 'rounds'"),
    ],
)
def test_a_wrong_option_is_refused_with_the_right_ones(options, words):
    with pytest.raises(nl.NoirLensError, match=words):
        nl.discover(tiny.model(), tiny.task(8), **options)


def test_one_example_of_a_class_is_too_few():
    with pytest.raises(nl.NoirLensError, match="Too few examples: 'good' has 1"):
        nl.discover(tiny.model(), tiny.task(3))


def test_a_recording_is_refused_once_the_task_the_hooks_or_the_weights_differ():
    model, task = tiny.model(), tiny.task(10)
    record = nl.record(model, task)
    assert nl.discover(model, task, recording=record).trials.equals(nl.discover(model, task).trials)
    with pytest.raises(nl.NoirLensError, match="record again"):
        nl.discover(model, task[1:], recording=record)
    with model.hooks(fwd_hooks=[("blocks.0.attn.hook_z", lambda z, hook: z)]):  # noqa: SIM117
        with pytest.raises(nl.NoirLensError, match="record again"):
            nl.chronometry(model, task, recording=record)
    model.blocks[0].attn.o.original_component.weight.data *= 2
    with pytest.raises(nl.NoirLensError, match="record again"):
        nl.discover(model, task, recording=record)


def test_the_ranking_marks_just_the_layers_that_were_searched():
    found = nl.discover(tiny.model(), tiny.task(20), top_layers=2)
    searched = {direction.layer for direction in found.directions}
    assert {mark.x for mark in found.ranking.plot().layout.annotations} == searched
    assert set(found.ranking.overview()["layer"]) == searched


def test_the_lens_gap_is_the_mean_distance_between_the_two_leading_labels_probabilities():
    model, task = tiny.model(), tiny.task(12, classes=("bad", "good", "mixed"))
    ids, gaps = list(task.tokenized(model).objective.candidates), []
    for tokens, target in zip(task.tokens(model), task.targets, strict=True):
        _, cache = model.run_with_cache(torch.tensor([tokens]))
        streams = torch.cat([cache[f"blocks.{n}.hook_resid_post"] for n in range(3)])
        chances = model.unembed(model.ln_final(streams))[:, -1, ids].softmax(-1).detach()
        rival = max({0, 1, 2} - {target}, key=lambda label: chances[-1, label])
        gaps.append((chances[:, target] - chances[:, rival]).abs())
    found = nl.discover(model, task, top_layers=1, magnitude=1.0)
    np.testing.assert_allclose(found.ranking.lens_gap, torch.stack(gaps).mean(0), atol=1e-5)


def test_on_shuffled_labels_its_probabilities_claim_to_know_little():
    model, new, confidence = tiny.model(), tiny.task(20, seed=99).texts, []
    for seed in range(6):
        task = tiny.task(50, seed=seed)
        shuffled = task.replace(labels=np.random.default_rng(seed).permutation(task.labels))
        table = nl.predict(model, new, nl.discover(model, shuffled))
        confidence.append(table[["p_bad", "p_good"]].max(axis=1).mean())
    assert np.mean(confidence) < 0.56


def test_a_fixed_layer_and_magnitude_are_returned_though_there_is_nothing_to_fix():
    model, train = planted.model(fault=0.0), tiny.task(20)
    found = nl.discover(model, train, layers=[planted.LAYER], magnitude=20.0)
    assert (found.layer, found.magnitude, found.helps) == (planted.LAYER, 20.0, False)
    assert found.steering.relative_norm == pytest.approx(2.0)
    logits = tiny.label_logits(model, train, fwd_hooks=found.steering.fwd_hooks())
    assert found.train_accuracy == np.mean(logits.argmax(-1).numpy() == train.targets) < 1
    assert "does not help" in found.summary() and "nothing left to fix" in found.summary()
    searched = nl.discover(model, train, layers=[planted.LAYER])
    assert searched.layer is None and "nothing left to fix" in searched.summary()
