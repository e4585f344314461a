"""Profiles by relative depth, the form in which models of different shapes can be compared."""

import numpy as np
from jaxtyping import Float
from scipy.stats import spearmanr

from noir_lens.experiments.fingerprints.one_run import Run


def depths(count: int) -> Float[np.ndarray, " depth"]:
    """The share of the blocks that have run after each of `count` equal stretches."""
    return np.arange(1, count + 1) / count


def profile(run: Run, measure: str, count: int) -> Float[np.ndarray, " depth"]:
    """A measure at `depths(count)`.

    A curve is read at each depth. A map is averaged over the heads of the stretch that ends
    there; all maps but the gain are taken as shares of the whole model's, and sum to 1.
    """
    values = run.measures[measure]
    own, grid = depths(len(values)), depths(count)
    if values.ndim == 1:
        return np.interp(grid, own, values)
    by_layer = values.mean(1) if measure == "gain" else np.abs(values).sum(1)
    totals = np.diff(np.interp([0, *grid], [0, *own], [0, *by_layer.cumsum()]))
    return totals * count / len(values) if measure == "gain" else totals / (totals.sum() or 1)


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, over all entries. NaN if either is flat, and so has no order."""
    # Rounded, so that equal values tie whatever the order of the sum that made them.
    first, second = (np.round(values.ravel(), 12) for values in (first, second))
    return float(spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else np.nan
