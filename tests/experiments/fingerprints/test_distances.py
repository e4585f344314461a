"""The steady profiles and maps against real interventions, and the distances that they give."""

from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.engine import Edit
from noir_lens.experiments.fingerprints.flow import Flow

QUICK = {"seeds": 2, "train_size": 16, "templates": [], "corrections": False}
RELEASED = Path(__file__).parents[2] / "saved/format-1"


@pytest.fixture(scope="module")
def prints():
    models = {"a": tiny.model(), "b": tiny.model("bridge-llama"), "deep": planted.model()}
    return {name: nl.fingerprint(x, tiny.task(80), **QUICK) for name, x in models.items()}


def test_the_planted_head_has_all_the_influence(prints):
    influence = prints["deep"].topology().influence
    assert influence[planted.LAYER, planted.HEAD] > 0.95 * influence.sum()
    assert prints["deep"].crystallization_depth() == pytest.approx(0.5, abs=0.02)


def test_leverage_is_the_spread_that_small_steerings_through_the_head_give():
    model = tiny.model()
    recording, weights = nl.record(model, tiny.task(12)), model.blocks[1].attn.W_O[2].detach().cpu()
    # Changes of z that write a unit vector each, at right angles to one another.
    left, sizes, _ = torch.linalg.svd(weights - weights.mean(1, keepdim=True), full_matrices=False)
    edits = [Edit(z={1: torch.eye(4)[2, :, None] * 0.01 * z}) for z in (left / sizes).T]
    moves = np.diff(recording.what_if(edits) - recording.unsteered)[..., 0] / 0.01
    stream = recording.sample.resid[:, 1]
    tenth = 0.1 * (stream - stream.mean(1, keepdim=True)).norm(dim=1).quantile(0.5).item()
    expected = tenth * moves.var(1).sum() ** 0.5
    assert Flow.of(recording).leverage()[1, 2] == pytest.approx(expected, rel=0.02)


def test_a_model_is_nearest_to_itself_on_other_examples_and_labels(prints):
    other = tiny.task(90, ("bad", "good", "mixed"), seed=1, name="three")
    again = nl.fingerprint(tiny.model(), other, **QUICK)
    gaps = {name: again.distance(one) for name, one in prints.items()}
    assert min(gaps, key=gaps.get) == "a" and gaps["b"] == prints["b"].distance(again)
    assert again.distance(again) == 0


@pytest.mark.skipif("hooked" not in tiny.KINDS, reason="only HookedTransformer folds its weights")
def test_processing_the_weights_changes_nothing():
    raw, folded = tiny.model("hooked-gpt2"), tiny.model("hooked-gpt2")
    folded.process_weights_()
    first, second = (nl.fingerprint(x, tiny.task(80), **QUICK) for x in (raw, folded))
    assert first.distance(second) < 0.01
    np.testing.assert_allclose(first.topology().leverage, second.topology().leverage, rtol=0.01)


def test_a_comparison_gives_the_distances_beside_the_seeds_and_draws_their_tree(prints):
    result = nl.compare_fingerprints(prints.values())
    nearest = result.pairs().iloc[0]
    first, second = (result.fingerprints[nearest[x]] for x in ("first", "second"))
    assert nearest["distance"] == first.distance(second) > nearest["between_seeds"] > 0
    assert nearest["first_has"] in repr(result)
    assert max(result.plot_tree().data[0].x) == pytest.approx(nearest["distance"])
    assert result.plot().data and result.plot_profiles().data and result.plot_correlations().data


def test_with_no_tasks_the_built_in_ones_are_used():
    found = nl.fingerprint(tiny.model(), **QUICK | {"seeds": 1, "train_size": 10})
    assert set(found.tasks) == {"spam", "sentiment"}


def test_an_old_fingerprint_has_no_distance_and_its_noisy_maps_are_faint(prints):
    old = nl.load(RELEASED / "fingerprint.safetensors")
    with pytest.raises(nl.NoirLensError, match="measure it again"):
        old.distance(prints["a"])
    faint = [x.opacity < 1 for x in old.topology().plot().data]
    assert faint == [not old.topology().repeats[name] >= 0.7 for name in old.topology().maps]
    assert any(faint)
