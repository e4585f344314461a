"""Golden-section search, along many lines at once so that each step is one batch."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

Points = Float[np.ndarray, " line"]

_GOLDEN = (5**0.5 - 1) / 2


def golden_section(
    score: Callable[[Points], Points], low: Points, high: Points, evaluations: int
) -> Points:
    """Where each line's score peaks between its bounds. `score` is given one point per line."""
    best = high - _GOLDEN * (high - low)
    best_score = score(best)
    for _ in range(evaluations - 1):
        point = low + high - best
        point_score = score(point)
        wins = point_score > best_score
        loser = np.where(wins, best, point)
        best, best_score = np.where(wins, point, best), np.maximum(point_score, best_score)
        low, high = np.where(loser < best, loser, low), np.where(loser < best, high, loser)
    return best
