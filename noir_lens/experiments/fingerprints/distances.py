"""How far apart two fingerprints are, and where."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from jaxtyping import Float

from noir_lens.core.messages import NoirLensError
from noir_lens.experiments.fingerprints.one_run import Run
from noir_lens.experiments.fingerprints.profiles import depths, profile

_POINTS = 16
# About how far each profile moves when a model changes task. The two cosines share a unit.
_UNITS = {"influence": 0.04, "sensitivity": 0.25, "alignment": 0.08, "convergence": 0.08}

Shape = Float[np.ndarray, "profile depth"]


def distance(first: Sequence[Run], second: Sequence[Run]) -> float:
    """The root mean square gap between the mean profiles of two groups of runs."""
    return float(np.sqrt(np.square(_shape(first) - _shape(second)).mean()))


def between_seeds(runs: Sequence[Run]) -> float:
    """The mean distance between the runs of two seeds. Not a number if there is only one."""
    by_seed = [[run for run in runs if run.seed == seed] for seed in {run.seed for run in runs}]
    gaps = [distance(*pair) for pair in combinations(by_seed, 2)]
    return float(np.mean(gaps)) if gaps else np.nan


def widest_gap(first: Sequence[Run], second: Sequence[Run]) -> str:
    """In words, how the first group differs most from the second."""
    gaps = _shape(first) - _shape(second)
    if not gaps.any():
        return "no difference"
    which = np.square(gaps).sum(1).argmax()
    where = np.abs(gaps[which]).argmax()
    name, more = list(_UNITS)[which], gaps[which, where] > 0
    depth = f"{depths(_POINTS)[where]:.0%} of the depth"
    if name == "influence":
        return f"{'more' if more else 'less'} of the heads' influence before {depth}"
    return f"{'higher' if more else 'lower'} {name} at {depth}"


def _shape(runs: Sequence[Run]) -> Shape:
    if not all(run.profiles for run in runs):
        raise NoirLensError(
            f"The fingerprint of {runs[0].topology.model} is from noir-lens 0.1, and lacks the "
            "profiles that a distance needs; measure it again."
        )
    means = {name: np.mean([profile(run, name, _POINTS) for run in runs], 0) for name in _UNITS}
    means["influence"] = means["influence"].cumsum()
    return np.stack([means[name] / unit for name, unit in _UNITS.items()])
