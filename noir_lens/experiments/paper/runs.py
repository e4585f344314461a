"""Runs, as the paper counts them: one train set each, scored on held-out examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import t as student

from noir_lens.core import stats
from noir_lens.experiments.comparison import held_out_sample
from noir_lens.steering.evaluation import Evaluation
from noir_lens.tasks.task import Task, check_task

RUN_COLUMNS = ["method", "fold", "unsteered", "accuracy", "p"]
_SIGNIFICANT = 0.05


def divide(
    task: Task, train_size: int, folds: int, max_held_out: int, seed: int
) -> tuple[list[Task], Task]:
    """The train sets and the held-out sample that `compare` draws with the same settings."""
    check_task(task)
    trains, rest = task.folds(train_size, folds, seed)
    return trains, held_out_sample(rest, max_held_out, seed)


def list_runs(evaluations: Mapping[str, Sequence[Evaluation]]) -> pd.DataFrame:
    """A row per method and fold: its balanced accuracy, and McNemar's p against "unsteered"."""
    unsteered = evaluations["unsteered"][0]
    rows = [
        {
            "method": method,
            "fold": fold,
            "unsteered": unsteered.balanced_accuracy,
            "accuracy": one.balanced_accuracy,
            "p": stats.mcnemar(one.correct, unsteered.correct, unsteered.targets),
        }
        for method, folds in evaluations.items()
        if method != "unsteered"
        for fold, one in enumerate(folds)
    ]
    return pd.DataFrame(rows, columns=RUN_COLUMNS)


def summarise_runs(runs: pd.DataFrame, by: Sequence[str] = ("method",)) -> pd.DataFrame:
    """The paper's table: the mean gain, Student's 95% interval over runs, and the runs improved.

    `significant` counts the improvements at p < 0.05. One run has no interval.
    """
    gain = runs["accuracy"] - runs["unsteered"]
    marked = runs.assign(gain=gain, up=gain > 0, clear=(gain > 0) & (runs["p"] < _SIGNIFICANT))
    table = marked.groupby(list(by), sort=False, as_index=False).agg(
        unsteered=("unsteered", "mean"),
        accuracy=("accuracy", "mean"),
        gain=("gain", "mean"),
        error=("gain", "sem"),
        runs=("gain", "size"),
        improved=("up", "sum"),
        significant=("clear", "sum"),
    )
    margin = table.pop("error") * student.ppf(0.975, np.asarray(table["runs"], float) - 1)
    table.insert(len(by) + 3, "low", table["gain"] - margin)
    table.insert(len(by) + 4, "high", table["gain"] + margin)
    return table
