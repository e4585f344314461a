"""Fingerprints side by side, and whether they differ by more than a model differs from itself."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from noir_lens.core import storage
from noir_lens.core.messages import NoirLensError, check_choice, listing, short_name
from noir_lens.core.result import Result
from noir_lens.experiments.fingerprints import distances
from noir_lens.experiments.fingerprints.one_model import Fingerprint
from noir_lens.experiments.fingerprints.one_run import Run
from noir_lens.experiments.fingerprints.profiles import depths, profile, rank_correlation
from noir_lens.plots import likeness, sized
from noir_lens.plots.fingerprints import side_by_side

_ROUNDING = 1e-9


@dataclass(frozen=True, repr=False, eq=False)
class FingerprintComparison(Result, tag="fingerprint-comparison"):
    """Profiles on one grid of relative depths. Where `task` may be left out, it is the first."""

    fingerprints: dict[str, Fingerprint]
    """By the name under which each is shown."""
    tasks: tuple[str, ...]
    """Those that all the fingerprints have."""

    @property
    def depths(self) -> np.ndarray:
        """The grid. It has a point for each layer of the shallowest model."""
        return depths(min(one.n_layers for one in self.fingerprints.values()))

    @property
    def measures(self) -> list[str]:
        """The curves and maps that all the fingerprints have."""
        first, *rest = (one.runs[0].measures for one in self.fingerprints.values())
        return [name for name in first if all(name in others for others in rest)]

    @property
    def has_distances(self) -> bool:
        """False if a fingerprint was saved by noir-lens 0.1, before there were any."""
        return all(one.runs[0].profiles for one in self.fingerprints.values())

    def distances(self) -> pd.DataFrame:
        """The distance between each two models, over all the shared tasks."""
        names, runs = list(self._shared), self._shared.values()
        return pd.DataFrame([[distances.distance(a, b) for b in runs] for a in runs], names, names)

    def pairs(self) -> pd.DataFrame:
        """A row for each two models, nearest first.

        `between_seeds` is the larger of the two models' distances between their own seeds, and
        `first_has` says in words how the first differs most from the second.
        """
        apart, runs, noise = self.distances(), self._shared, self._between_seeds()
        rows = [
            (a, b, apart[a][b], np.fmax(noise[a], noise[b]), distances.widest_gap(runs[a], runs[b]))
            for a, b in combinations(runs, 2)
        ]
        columns = ["first", "second", "distance", "between_seeds", "first_has"]
        return pd.DataFrame(rows, columns=columns).sort_values("distance", ignore_index=True)

    @property
    def mismatches(self) -> dict[str, list[str]]:
        """By task, the settings that the fingerprints do not share. Empty if they share all."""
        found = {}
        for task in self.tasks:
            first, *rest = (one.settings[task] for one in self.fingerprints.values())
            found[task] = [key for key in first if any(s.get(key) != first[key] for s in rest)]
        return {task: keys for task, keys in found.items() if keys}

    def profiles(self) -> pd.DataFrame:
        """A row per model, task, measure and depth: the runs' mean, lowest and highest."""
        tables = []
        for name, task, measure in product(self.fingerprints, self.tasks, self.measures):
            values = self._values(self._runs(name, task), measure)
            keys = {"model": name, "task": task, "measure": measure, "depth": self.depths}
            numbers = {"value": values.mean(0), "low": values.min(0), "high": values.max(0)}
            tables.append(pd.DataFrame(keys | numbers))
        return pd.concat(tables, ignore_index=True)

    def correlation(self, measure: str | None = None, task: str | None = None) -> pd.DataFrame:
        """Spearman's rank correlation of each two models' mean profiles, over the depths.

        By default it is of the gain or, if that was not measured, of the influence.
        """
        measure = measure or ("gain" if "gain" in self.measures else "influence")
        check_choice("measure", measure, self.measures)
        names = list(self.fingerprints)
        means = [self._values(self._runs(name, task), measure).mean(0) for name in names]
        return pd.DataFrame([[rank_correlation(a, b) for b in means] for a in means], names, names)

    def to_frame(self) -> pd.DataFrame:
        """A row per task, pair of models and measure.

        `difference` is the root mean square gap between the two mean profiles. `noise` is the
        largest such gap between two seeds, or two templates, of either model alone. It is NaN,
        and `exceeds_noise` is missing, unless both models have two or more seeds or templates.
        """
        rows = []
        pairs = combinations(self.fingerprints, 2)
        for task, pair, measure in product(self.tasks, pairs, ("crystallization", *self.measures)):
            runs = [self._runs(name, task) for name in pair]
            first, second = (self._values(some, measure).mean(0) for some in runs)
            difference = distances.gap(first, second)
            noise = np.max([self._noise(some, measure) for some in runs])
            keys = {"task": task, "first": pair[0], "second": pair[1], "measure": measure}
            exceeds = None if np.isnan(noise) else difference > noise + _ROUNDING
            numbers = {"correlation": rank_correlation(first, second), "difference": difference}
            rows.append(keys | numbers | {"noise": noise, "exceeds_noise": exceeds})
        return pd.DataFrame(rows).astype({"exceeds_noise": "boolean"})

    def overview(self) -> pd.DataFrame:
        """`pairs` or, with no distances, the measures that differ by more than the noise."""
        if self.has_distances:
            return self.pairs()

        def named(rows: pd.DataFrame) -> str:
            if rows["exceeds_noise"].isna().all():
                return "cannot tell"
            return ", ".join(rows["measure"][rows["exceeds_noise"]]) or "nothing"

        groups = self.to_frame().groupby(["task", "first", "second"], sort=False)
        return groups[["measure", "exceeds_noise"]].apply(named).reset_index(name="differ_in")

    def summary(self) -> str:
        verdicts = self.to_frame()["exceeds_noise"]
        said = [f"{len(self.fingerprints)} fingerprints on {', '.join(self.tasks)}."]
        if self.has_distances:
            said += self._extremes()
        elif verdicts.count():
            said.append(
                f"{verdicts.sum()} of {verdicts.count()} differences exceed what "
                f"{self._varied()} alone cause."
            )
        if verdicts.hasnans:
            said.append("A fingerprint of one run cannot show whether a difference is noise.")
        said += [
            f"Caution: on {task} the settings differ ({', '.join(keys)}), which may itself "
            "cause differences."
            for task, keys in self.mismatches.items()
        ]
        return " ".join(said)

    @sized
    def plot(self, task: str | None = None) -> Any:
        """Each model's curves and correction topology, side by side."""
        task = self._task(task)
        columns = [one.column(task, name) for name, one in self.fingerprints.items()]
        return side_by_side(task, columns, self.mismatches.get(task, []))

    @sized
    def plot_tree(self) -> Any:
        """A tree in which the models join at the distance between them."""
        differing = sorted({key for keys in self.mismatches.values() for key in keys})
        noise = float(pd.Series(self._between_seeds()).max())
        return likeness.tree(self.distances(), noise, self.tasks, differing)

    @sized
    def plot_profiles(self, task: str | None = None) -> Any:
        """All models on the same axes, with a panel for each measure."""
        task, table = self._task(task), self.profiles()
        return likeness.profiles(task, table[table["task"] == task], self.mismatches.get(task, []))

    @sized
    def plot_correlations(self, task: str | None = None) -> Any:
        """The rank-correlation matrix of each measure."""
        task = self._task(task)
        matrices = {measure: self.correlation(measure, task) for measure in self.measures}
        return likeness.correlations(task, matrices, self.mismatches.get(task, []))

    @property
    def _shared(self) -> dict[str, list[Run]]:
        return {name: one.runs_among(self.tasks) for name, one in self.fingerprints.items()}

    def _between_seeds(self) -> dict[str, float]:
        return {name: distances.between_seeds(runs) for name, runs in self._shared.items()}

    def _extremes(self) -> list[str]:
        pairs, said = self.pairs().to_dict("records"), []
        ends = {"Nearest: ": pairs[0], "Farthest: ": pairs[-1]} if pairs[1:] else {"": pairs[0]}
        for which, pair in ends.items():
            first, second, apart, noise, difference = pair.values()
            seeds = "" if np.isnan(noise) else f", against {noise:.2f} between seeds"
            where = "" if apart <= np.nan_to_num(noise) else f": {first} has {difference}"
            said.append(f"{which}{first} and {second} are {apart:.2f} apart{seeds}{where}.")
        return said

    def _task(self, task: str | None) -> str:
        task = self.tasks[0] if task is None else task
        check_choice("task", task, self.tasks)
        return task

    def _runs(self, name: str, task: str | None) -> list[Run]:
        return self.fingerprints[name].runs_of(self._task(task))

    def _values(self, runs: Sequence[Run], measure: str) -> np.ndarray:
        """A profile for each run. A decision that never crystallizes counts as depth 1."""
        if measure == "crystallization":
            return np.array([[run.crystallization_depth or 1.0] for run in runs])
        return np.stack([profile(run, measure, len(self.depths)) for run in runs])

    def _noise(self, runs: Sequence[Run], measure: str) -> float:
        values, gaps = self._values(runs, measure), []
        for levels in np.transpose([(run.seed, run.template) for run in runs]):
            means = [values[levels == level].mean(0) for level in np.unique(levels)]
            gaps += [distances.gap(*pair) for pair in combinations(means, 2)]
        # Depths that differ by less than a layer differ only in where the layers fall.
        floor = self.depths[0] if measure == "crystallization" else 0.0
        return max(*gaps, floor) if gaps else np.nan

    def _varied(self) -> str:
        groups = [self._runs(name, task) for name, task in product(self.fingerprints, self.tasks)]
        return " and ".join(
            f"{factor}s"
            for factor in ("seed", "template")
            if any(len({getattr(run, factor) for run in runs}) > 1 for runs in groups)
        )


def compare_fingerprints(
    fingerprints: Iterable[Fingerprint | storage.StrPath],
) -> FingerprintComparison:
    """Compare fingerprints, or the files that hold them, on the tasks that they share.

    It needs no model. The summary and the figures say if they were made with different settings.

    Args:
        fingerprints: Two or more results of `fingerprint`, or the paths that they were saved to.
    """
    lone = isinstance(fingerprints, Fingerprint | str | os.PathLike)
    given = [] if lone else [_loaded(one) for one in fingerprints]
    if len(given) < 2:
        raise NoirLensError("There is nothing to compare; give a list of two or more fingerprints.")
    tasks = tuple(task for task in given[0].tasks if all(task in one.tasks for one in given))
    if not tasks:
        theirs = "; ".join(f"{one.model} has {listing(one.tasks, 3)}" for one in given[:3])
        raise NoirLensError(
            f"The fingerprints share no task ({theirs}); measure all on tasks of the same name."
        )
    names = [short_name(one.model) for one in given]
    names = [f"{n} ({i})" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]
    return FingerprintComparison(dict(zip(names, given, strict=True)), tasks)


def _loaded(source: Any) -> Fingerprint:
    is_path = isinstance(source, str | os.PathLike)
    found = storage.load(source) if is_path else source
    if not isinstance(found, Fingerprint):
        raise NoirLensError(
            f"{f'{source} holds' if is_path else 'This is'} a {type(found).__name__}, not a "
            "fingerprint; make one with noir_lens.fingerprint or `noir-lens fingerprint`."
        )
    return found
