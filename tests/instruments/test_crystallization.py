"""The crystallization depth and the commitment, against SciPy, simulations and real swaps."""

from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch
from devices import DEVICE
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr

import noir_lens as nl
from noir_lens.instruments.crystallization import half_way, rise
from noir_lens.instruments.label_lens import Chronometry

ONE = np.zeros((1, 1), int)


def made_up(agreements, n=50, seed=0):
    """Margins that have these squared correlations with the last layer's, on average."""
    rng, shares = np.random.default_rng(seed), np.array(agreements)
    margins = shares**0.5 * rng.normal(size=(n, 1))
    margins += (1 - shares) ** 0.5 * rng.normal(size=margins.shape)
    return Chronometry(
        model="m",
        task="t",
        classes=("a", "b"),
        targets=np.arange(n) % 2,
        logits=np.stack([0 * margins, margins], -1),
        answer_mass=np.ones_like(margins),
        probe_scores=np.empty((0, len(shares), 2)),
        probe_targets=np.empty(0, int),
    )


def test_progress_is_the_squared_correlation_with_the_last_layer():
    curve = made_up([0, 0, 0, 0.3, 0.8, 1.0])
    margins = curve.logits[..., 1].T
    expected = [max(pearsonr(x, margins[-1]).statistic, 0) ** 2 for x in margins]
    np.testing.assert_allclose(curve.progress, expected, atol=1e-9)


@given(st.integers(0, 99), st.floats(-50, 50), st.floats(0.5, 20))
def test_no_label_bias_or_scale_moves_the_depth(seed, bias, scale):
    curve = made_up([0, 0.2, 0.6, 1.0], seed=seed)
    changed = replace(curve, logits=scale * curve.logits + [0, bias], targets=curve.targets[::-1])
    assert changed.crystallization_depth == pytest.approx(curve.crystallization_depth)
    low, high = curve.crystallization_interval
    assert 0 <= low <= curve.crystallization_layer <= high <= 3


def test_the_interval_covers_the_true_depth_about_as_often_as_it_says():
    truth = np.array([0, 0.05, 0.1, 0.25, 0.4, 0.55, 0.7, 0.9, 1.0])
    intervals = np.array([made_up(truth, seed=seed).depth_interval for seed in range(100)])
    covered = (intervals[:, 0] <= half_way(truth)) & (half_way(truth) <= intervals[:, 1])
    assert covered.mean() >= 0.9 and np.ptp(intervals, axis=1).mean() < 0.25


def test_noise_crystallizes_only_at_the_last_layer_and_a_constant_answer_never():
    noise = [made_up([0] * 9 + [1.0], seed=seed) for seed in range(30)]
    assert {curve.crystallization_layer for curve in noise} == {9}
    constant = replace(noise[0], logits=0 * noise[0].logits + [0, 30])
    assert constant.crystallization_layer is None and "no decision" in repr(constant)


def test_a_margin_too_faint_to_matter_does_not_count_however_well_it_correlates():
    curve = made_up([1.0] * 5)
    faint = curve.logits * np.array([1e-3, 1e-3, 1e-3, 1, 1])[:, None]
    assert replace(curve, logits=faint).crystallization_layer == 3


@pytest.mark.parametrize("layer", [0, 2, 6])
def test_a_planted_circuit_is_found_at_its_own_depth_by_every_kind_of_reading(layer):
    model, task = planted.model(0.0, layer, n_layers=8), tiny.task(30)
    prompts = [tiny.TEMPLATE.format(text=text) for text in task.texts]
    rivals = [task.classes[1 - target] for target in task.targets]
    curve = nl.chronometry(model, task)
    completed = nl.chronometry(model, nl.Completions(prompts, task.labels, rivals=rivals))
    alone = nl.chronometry(model, prompts[0], labels=task.classes)
    assert {one.crystallization_layer for one in (curve, completed, alone)} == {layer}
    for one in (curve, completed):
        np.testing.assert_allclose(one.commitment, np.arange(8) >= layer, atol=0.05)


def test_one_prompts_early_lead_counts_only_if_its_words_are_in_play():
    leads = np.array([[2.5, 3.0, 5.0, 2.0, 3.0, 2.0]])
    rare = np.array([[1e-6] * 4 + [0.3] * 2])
    assert 4 / 6 < half_way(rise(leads, rare, ONE)[0]) <= 5 / 6
    assert half_way(rise(leads, 1 + 0 * rare, ONE)[0]) <= 1 / 6


def test_completions_that_the_model_gets_wrong_crystallize_too():
    step = np.array([0, 0, 0, 4, 4.0])
    margins, draws = np.stack([step, -step] * 5), np.arange(10)[None]
    assert half_way(rise(margins, np.ones_like(margins), draws)[0]) == pytest.approx(3.5 / 5)
    assert half_way(rise(0 * margins, np.ones_like(margins), draws)[0]) is None


def test_the_depth_is_the_models_own_whichever_word_is_called_the_answer():
    model, task = tiny.model(), tiny.completions(8)
    swapped = task.replace(answers=task.rivals, rivals=task.answers)
    for pair in ((task, swapped), (task.replace(rivals=None), swapped.replace(rivals=None))):
        first, second = (nl.chronometry(model, one, commitment=False).progress for one in pair)
        np.testing.assert_allclose(first, second, atol=1e-4)


def test_a_lead_that_only_wobbles_was_there_from_the_start():
    leads = np.array([[1.6, 1.0, 1.2, 1.5, 1.1, 1.9, 2.1, 1.8, 1.2]])
    assert half_way(rise(leads, np.ones_like(leads), ONE)[0]) <= 1 / 9


def slopes_by_real_swaps(model, prompts, donors, margin):
    def run(tokens, hooks=()):
        logits = model.run_with_hooks(torch.tensor([tokens], device=DEVICE), fwd_hooks=[*hooks])
        return logits[0, -1].detach().cpu()

    changes = np.empty((len(prompts), model.cfg.n_layers))
    for row, (own, donor) in enumerate(zip(prompts, donors, strict=True)):
        cache = model.run_with_cache(torch.tensor([donor], device=DEVICE))[1]
        for layer in range(model.cfg.n_layers):
            name = f"blocks.{layer}.hook_resid_post"

            def swap(stream, hook, theirs=cache[name]):
                return torch.cat([stream[:, :-1], theirs[:, -1:]], 1)

            changes[row, layer] = margin(row, run(own, [(name, swap)])) - margin(row, run(own))
    return np.linalg.lstsq(changes[:, -1:], changes)[0][0]


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_commitment_is_the_slope_that_real_swaps_give(name):
    model, task = tiny.model(name), tiny.task(6)
    bad, good = (tiny.token(model, label) for label in task.classes)
    order = np.argsort(np.diff(tiny.label_logits(model, task))[:, 0])
    prompts = [task.tokens(model)[row] for row in order]
    donors = prompts[3:] + prompts[:3]
    expected = slopes_by_real_swaps(model, prompts, donors, lambda _, x: x[good] - x[bad])
    np.testing.assert_allclose(nl.chronometry(model, task).commitment, expected, atol=1e-3)
    recorded = nl.chronometry(model, task, recording=nl.record(model, task))
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        hooked = nl.chronometry(model, task)
    np.testing.assert_allclose([recorded.commitment, hooked.commitment], [expected] * 2, atol=1e-3)


def test_a_completions_donor_is_its_corrupted_prompt():
    model, task = tiny.model(), tiny.completions(4)
    prompts = task.tokenized(model)

    def margin(row, logits):
        answer, rival = (tiny.token(model, x[row]) for x in (task.answers, task.rivals))
        return logits[answer] - logits[rival]

    expected = slopes_by_real_swaps(model, prompts.tokens, prompts.corrupted, margin)
    np.testing.assert_allclose(nl.chronometry(model, task).commitment, expected, atol=1e-3)
    assert nl.chronometry(model, task, commitment=False).commitment is None


@pytest.mark.slow
@pytest.mark.vital
def test_gpt2_decides_indirect_objects_and_capitals_where_their_margins_rise(gpt2):
    ioi = nl.load_task("ioi")[:16]
    for task in (ioi, nl.load_task("capitals").usable(gpt2)[:30]):
        curve = nl.chronometry(gpt2, task, commitment=False)
        assert curve.crystallization_layer == np.diff(curve.margins.mean(0)).argmax() + 1
    assert all(nl.chronometry(gpt2, ioi[row]).crystallization_layer >= 7 for row in range(8))
