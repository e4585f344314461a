"""What the paper sets Deep Noir against: RepE, RepE with a grid search, and random search."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from noir_lens.core import stats
from noir_lens.core.sampling import seeded
from noir_lens.engine.recording import Recording
from noir_lens.experiments.paper.runs import divide
from noir_lens.experiments.paper.variants import UNCALIBRATED, Variant, Variants, score_variants
from noir_lens.methods.deep_noir import Settings
from noir_lens.methods.deep_noir.directions import Direction, masked_directions
from noir_lens.methods.deep_noir.magnitudes import HIGHEST, LOWEST, Trial, Trier
from noir_lens.methods.deep_noir.selection import select
from noir_lens.steering.constant import ConstantSteering, constant_steering
from noir_lens.tasks.task import Task

_GRID_LAYERS = 8
_GRID_MAGNITUDES = (0.5, 1.0, 2.0, 5.0, 10.0, 20.0)
_RANDOM_CONFIGURATIONS = 30


def compare_baselines(
    model: Any,
    task: Task,
    *,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Variants:
    """Deep Noir's held-out gain beside that of each of `BASELINES`.

    Like Deep Noir, each takes its best trial on the train examples, or no steering if none helps.
    """
    trains, held_out = divide(task, train_size, folds, max_held_out, seed)
    return score_variants(model, trains, held_out, BASELINES, seed)


def _repe(recording: Recording) -> ConstantSteering:
    """The difference of the class means, unmasked, entering the middle layer."""
    middle = max(recording.net.n_layers // 2 - 1, 0)
    return _best(recording, list(product(_directions(recording, middle), [UNCALIBRATED])))


def _repe_grid(recording: Recording) -> ConstantSteering:
    """The same, over evenly spaced layers and a grid of magnitudes."""
    layers = np.unique(np.linspace(0, recording.net.n_layers - 1, _GRID_LAYERS).round())
    directions = [direction for layer in layers for direction in _directions(recording, int(layer))]
    return _best(recording, list(product(directions, _GRID_MAGNITUDES)))


def _random_search(recording: Recording) -> ConstantSteering:
    """Deep Noir's kind of direction, with the layer, heads, sign and magnitude drawn at random."""
    net, rng, candidates = recording.net, seeded(recording.seed), []
    for _ in range(_RANDOM_CONFIGURATIONS):
        heads = rng.permutation(net.n_heads)[: rng.choice(Settings.head_counts)]
        directions = _directions(recording, int(rng.integers(net.n_layers)), heads.tolist())
        if directions:
            direction = directions[rng.integers(len(directions))]
            candidates.append((direction, rng.uniform(LOWEST, HIGHEST)))
    return _best(recording, candidates)


BASELINES: dict[str, Variant] = {
    "repe": _repe,
    "repe-grid": _repe_grid,
    "random-search": _random_search,
}


def _directions(recording: Recording, layer: int, heads: Sequence[int] = ()) -> list[Direction]:
    weights, mask = stats.class_weights(recording.sample_targets), "heads" if heads else "none"
    head_sets = {layer: [tuple(sorted(heads))]}
    return masked_directions(recording, head_sets, mask, recording.unsteered, weights)


def _best(recording: Recording, candidates: list[tuple[Direction, float]]) -> ConstantSteering:
    trier, targets = Trier(recording, {}), recording.sample_targets
    trials = [Trial(None, 0.0, "unsteered", recording.unsteered, round=0)]
    trials += trier.attempt(candidates, "baseline") if candidates else []
    best = select(trials, targets, stats.class_weights(targets))
    vectors = trier.vector(best.direction, best.magnitude) if best.direction else {}
    return constant_steering(recording, vectors)
