"""Runs, as the paper counts them: one train set each, scored on held-out examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import t as student

from noir_lens.core import stats
from noir_lens.steering.evaluation import Evaluation

RUN_COLUMNS = ["method", "fold", "unsteered", "accuracy", "p", "top_is_label"]
_SIGNIFICANT = 0.05


def list_runs(evaluations: Mapping[str, Sequence[Evaluation]]) -> pd.DataFrame:
    """A row per method and train set: its accuracy, and McNemar's p against "unsteered"."""
    unsteered = evaluations["unsteered"][0]
    rows = unsteered.counted
    runs = [
        {
            "method": method,
            "fold": fold,
            "unsteered": unsteered.balanced_accuracy,
            "accuracy": one.balanced_accuracy,
            "p": stats.mcnemar(one.correct[rows], unsteered.correct[rows], unsteered.targets[rows]),
            "top_is_label": one.top_is_label,
        }
        for method, folds in evaluations.items()
        if method != "unsteered"
        for fold, one in enumerate(folds)
    ]
    return pd.DataFrame(runs, columns=RUN_COLUMNS)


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
        top_is_label=("top_is_label", "mean"),
    )
    margin = table.pop("error") * student.ppf(0.975, np.asarray(table["runs"], float) - 1)
    table.insert(len(by) + 3, "low", table["gain"] - margin)
    table.insert(len(by) + 4, "high", table["gain"] + margin)
    return table
