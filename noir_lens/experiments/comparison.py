"""Both methods beside their controls, on the same held-out examples, with a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, check_choice, log, notify
from noir_lens.core.result import Result
from noir_lens.core.sampling import fold_numbers, round_robin, seeded
from noir_lens.engine import Trace
from noir_lens.engine.recording import Recording
from noir_lens.experiments.controls import LinearProbe, label_bias, random_like, tfidf_scores
from noir_lens.experiments.verdicts import verdict
from noir_lens.methods.catalogue import METHODS, discover_each
from noir_lens.methods.interface import Discovery
from noir_lens.steering.constant import ConstantSteering
from noir_lens.steering.evaluation import Evaluation, evaluate_each
from noir_lens.tasks.copies import digests
from noir_lens.tasks.task import Task, check_task

ROWS = ("unsteered", "bias", "random", "deep-noir", "relay", "probe", "tf-idf")
_FEWEST_BALANCED = 60


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Comparison(Result, tag="comparison"):
    """Held-out scores of each of `ROWS`."""

    evaluations: dict[str, tuple[Evaluation, ...]]
    """By row, one for each fold. All are of the same examples."""
    discoveries: dict[str, tuple[Discovery, ...]]
    """By method, one for each fold. After `cross_validate`, the one fitted on all examples."""
    cross_validated: bool = False

    @property
    def recommended(self) -> str:
        """The relay if it helps on the first train set, else Deep Noir, else "unsteered".

        Their train accuracies cannot rank them: Deep Noir's is only partly cross-validated.
        """
        for method in ("relay", "deep-noir"):
            found = self.discoveries[method][0]
            to_beat = max(found.unsteered_train_accuracy, 1 / len(found.steering.classes))
            if found.helps and found.train_accuracy > to_beat:
                return method
        return "unsteered"

    @property
    def targets(self) -> np.ndarray:
        return self.evaluations["unsteered"][0].targets

    def accuracy(self, row: str) -> float:
        """A row's balanced accuracy, averaged over the folds."""
        return float(np.mean([fold.balanced_accuracy for fold in self._folds(row)]))

    def p_value(self, row: str, against: str = "bias") -> float:
        """McNemar's two-sided test of two rows."""
        first, second = (np.stack([e.correct for e in self._folds(r)]) for r in (row, against))
        return stats.mcnemar(first, second, self.targets)

    @property
    def verdict(self) -> str:
        """What the table shows, in plain words. Differences count at p < 0.01."""
        return verdict(self.accuracy, self.p_value, self.targets)

    def summary(self) -> str:
        return self.verdict

    def to_frame(self) -> pd.DataFrame:
        """A row per method and control, averaged over folds.

        `low` and `high` are the 95% interval over held-out examples; `fold_sd` is the spread that
        the choice of train examples causes.
        """
        rows = []
        for row, folds in self.evaluations.items():
            measures = pd.DataFrame([fold.measures() for fold in folds])
            low, high = stats.wilson(self.accuracy(row), stats.effective_size(self.targets))
            norms = [found.steering.relative_norm for found in self.discoveries.get(row, ())]
            extra = {
                "low": low,
                "high": high,
                "fold_sd": measures["balanced_accuracy"].std(),
                "p_vs_unsteered": np.nan if row == "unsteered" else self.p_value(row, "unsteered"),
                "p_vs_bias": np.nan if row == "bias" else self.p_value(row),
                "relative_norm": np.mean(norms) if norms else np.nan,
            }
            rows.append({"method": row, **measures.mean().to_dict(), **extra})
        return pd.DataFrame(rows)

    def overview(self) -> pd.DataFrame:
        columns = ["method", "balanced_accuracy", "low", "high", "auroc", "p_vs_bias", "kl"]
        return self.to_frame()[[*columns, "relative_norm"]]

    def plot(self) -> Any:
        return plots.comparison(self.to_frame(), stats.chance(self.targets))

    def _folds(self, row: str) -> tuple[Evaluation, ...]:
        check_choice("row", row, self.evaluations)
        return self.evaluations[row]


def compare(
    model: Any,
    task: Task,
    held_out: Task | None = None,
    *,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 500,
    seed: int = 0,
    recording: Recording | None = None,
    **options: Any,
) -> Comparison:
    """Fit both methods and every control, then score them all in one pass over held-out data.

    Given one task, it draws `folds` disjoint train sets of `train_size`, and holds out a balanced
    sample of the rest. Given `held_out` too, it scores all of that, and trains on all of `task`,
    or with several folds on an equal part each. `options` are those of `discover`.
    """
    for part in (task, task if held_out is None else held_out):
        check_task(part)
    options |= {"seed": seed, "recording": recording}
    if held_out is None:
        return compare_split(model, *task.folds(train_size, folds, seed), max_held_out, **options)
    trains = [task[rows] for rows in _partition(task, folds, seed)]
    return compare_split(model, trains, _without_overlap(task, held_out), None, **options)


def compare_split(
    model: Any,
    trains: Sequence[Task],
    rest: Task,
    max_held_out: int | None,
    *,
    seed: int,
    recording: Recording | None,
    **options: Any,
) -> Comparison:
    """`compare`, on data that is already divided. A `recording` is of the first train set."""
    held_out = rest if max_held_out is None else held_out_sample(rest, max_held_out, seed)
    fits = [
        _Fit.of(model, train, seed + fold, None if fold else recording, options)
        for fold, train in enumerate(trains)
    ]
    discoveries = {method: tuple(fit.found[method] for fit in fits) for method in METHODS}
    return Comparison(evaluations=_score(model, fits, held_out), discoveries=discoveries)


def cross_validate(
    model: Any,
    task: Task,
    *,
    folds: int = 5,
    seed: int = 0,
    recording: Recording | None = None,
    **options: Any,
) -> Comparison:
    """Score every example by fits on the other folds, then fit both methods on all examples."""
    if folds < 2:
        raise NoirLensError(f"Cross-validation cannot work with folds={folds}; use 2 or more.")
    check_task(task)
    task = task.distinct()
    parts, scored = _partition(task, folds, seed), []
    found, _ = discover_each(model, task, METHODS, seed=seed, recording=recording, **options)
    for rows in parts:
        others = task[np.setdiff1d(np.arange(len(task)), rows)]
        scored.append(_score(model, [_Fit.of(model, others, seed, None, options)], task[rows]))
    return Comparison(
        evaluations={row: (_pooled([part[row][0] for part in scored], parts),) for row in ROWS},
        discoveries={one.method: (one,) for one in found},
        cross_validated=True,
    )


def held_out_sample(rest: Task, at_most: int, seed: int) -> Task:
    """A class-balanced sample of what a split left. Says how many examples it has."""
    sample, how = rest.balanced(at_most, seed), "balanced by class"
    if len(sample) < min(_FEWEST_BALANCED, at_most // 2, len(rest) // 2):
        sample = rest[round_robin(rest.targets, at_most, seeded(seed))]
        how = "with classes weighted equally. One is rare, so cross-validation would tell more"
    notify(f"Scoring {len(sample)} of the {len(rest)} held-out examples, {how}.")
    return sample


@dataclass(frozen=True)
class _Fit:
    """All that is fitted on one train set. It holds no recording, so folds do not add up."""

    train: Task
    found: dict[str, Discovery]
    random: ConstantSteering
    bias: np.ndarray
    probe: LinearProbe

    @classmethod
    def of(
        cls,
        model: Any,
        train: Task,
        seed: int,
        recording: Recording | None,
        options: dict[str, Any],
    ) -> "_Fit":
        log.info(f"Fitting both methods on {len(train)} examples.")
        found, recording = discover_each(
            model, train, METHODS, seed=seed, recording=recording, **options
        )
        constant = found[METHODS.index("deep-noir")].steering
        assert isinstance(constant, ConstantSteering)
        return cls(
            recording.task,
            {one.method: one for one in found},
            random_like(constant, recording, seed),
            label_bias(recording),
            LinearProbe.fit(recording),
        )


def _score(model: Any, fits: Sequence[_Fit], held_out: Task) -> dict[str, tuple[Evaluation, ...]]:
    probe_scores = np.empty((len(fits), len(held_out), len(held_out.classes)))

    def read_probes(rows: list[int], trace: Trace) -> None:
        probe_scores[:, rows] = [fit.probe.scores(trace) for fit in fits]

    def outside_the_model(scores: np.ndarray) -> Evaluation:
        shared = {name: getattr(unsteered, name) for name in ("classes", "targets", "class_shares")}
        return Evaluation(logits=scores, **shared)

    log.info(f"Scoring {len(held_out)} held-out examples.")
    steerings = [fit.random for fit in fits] + [f.found[m].steering for m in METHODS for f in fits]
    unsteered, *steered = evaluate_each(model, held_out, [None, *steerings], observer=read_probes)
    n = len(fits)
    rows = [
        [unsteered] * n,
        [outside_the_model(unsteered.logits - fit.bias) for fit in fits],
        *(steered[start : start + n] for start in range(0, len(steered), n)),
        [outside_the_model(scores) for scores in probe_scores],
        [outside_the_model(tfidf_scores(fit.train, held_out)) for fit in fits],
    ]
    return dict(zip(ROWS, map(tuple, rows), strict=True))


def _partition(task: Task, folds: int, seed: int) -> list[np.ndarray]:
    rarest = np.bincount(task.targets, minlength=len(task.classes)).min()
    if not 1 <= folds <= rarest:
        raise NoirLensError(
            f"Too few examples for {folds} fold(s): the rarest class has {rarest}; "
            "use fewer folds or add examples."
        )
    numbers = fold_numbers(task.targets, folds, seeded(seed), digests(task.texts))
    return [np.flatnonzero(numbers == fold) for fold in range(folds)]


def _without_overlap(train: Task, held_out: Task) -> Task:
    """The held-out examples that are no train examples, in the train examples' prompt format."""
    seen = np.isin(digests(held_out.texts), digests(train.texts))
    unseen = held_out[~seen]
    if len(set(unseen.labels)) < 2:
        raise NoirLensError(
            "Fewer than two classes have held-out texts that are not train texts; "
            "divide the data with task.split(n)."
        )
    if seen.any():
        notify(f"Set aside {seen.sum()} held-out text(s) that are also train texts.")
    if held_out.template not in (None, train.template):
        raise NoirLensError("The train and held-out tasks have different templates; use one.")
    return unseen.in_format(train.format)


def _pooled(parts: Sequence[Evaluation], rows: Sequence[np.ndarray]) -> Evaluation:
    """Evaluations of disjoint rows, as one in row order."""
    order, sizes = np.concatenate(rows).argsort(), [len(part) for part in rows]
    means = ("answer_mass", "top_is_label", "kl", "unrelated_kl")
    changes: dict[str, Any] = {
        name: float(np.average([getattr(part, name) for part in parts], weights=sizes))
        for name in means
    }
    for name in ("targets", "logits"):
        changes[name] = np.concatenate([getattr(part, name) for part in parts])[order]
    return replace(parts[0], n_cut=sum(part.n_cut for part in parts), **changes)
