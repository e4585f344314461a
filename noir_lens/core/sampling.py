"""Seeded draws of rows that respect the classes: folds, samples and bootstraps."""

import numpy as np
from jaxtyping import Int

from noir_lens.core.messages import check_whole
from noir_lens.core.stats import Targets

_DRAWS = 200
_FEWEST_TO_RESAMPLE = 5  # of a class: a bootstrap of fewer barely varies, and shows no doubt


def seeded(seed: int) -> np.random.Generator:
    """A generator of our own, so that global random state is never touched."""
    check_whole("seed", seed, 0)
    return np.random.default_rng(seed)


def fold_numbers(
    targets: Targets, count: int, rng: np.random.Generator, groups: Int[np.ndarray, " example"]
) -> Targets:
    """A fold for each example, stratified by class. Examples of one group share a fold."""
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((rng.permutation(len(firsts)), targets[firsts]))
    return (order.argsort() % count)[group_of]


def round_robin(targets: Targets, at_most: int, rng: np.random.Generator) -> list[int]:
    """Up to `at_most` row numbers, drawn from each class in turn."""
    order = rng.permutation(len(targets))
    turns = np.eye(targets.max() + 1, dtype=int)[targets[order]].cumsum(0)
    turn = turns[np.arange(len(order)), targets[order]]
    return sorted(order[turn.argsort(kind="stable")[:at_most]].tolist())


def resamples(
    targets: Targets, count: int, rng: np.random.Generator
) -> Int[np.ndarray, "n example"]:
    """Bootstrap draws of row numbers. Every place in a draw keeps its class."""
    draws = np.empty((count, len(targets)), dtype=np.int64)
    for label in np.unique(targets):
        rows = np.flatnonzero(targets == label)
        draws[:, rows] = rng.choice(rows, (count, len(rows)))
    return draws


def bootstrap(targets: Targets) -> Int[np.ndarray, "draw example"]:
    """The draws behind every bootstrap interval. There are none if a class is too small."""
    enough = np.unique(targets, return_counts=True)[1].min() >= _FEWEST_TO_RESAMPLE
    return resamples(targets, _DRAWS if enough else 0, seeded(0))
