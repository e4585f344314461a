"""Several ways to find a constant vector, fitted on the same folds and scored in one pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from noir_lens.core.messages import log
from noir_lens.core.result import Result
from noir_lens.engine.recording import Recording, record
from noir_lens.experiments.controls import label_bias
from noir_lens.experiments.paper.runs import list_runs, summarise_runs
from noir_lens.methods.deep_noir import DeepNoirDiscovery, Settings, find_vector
from noir_lens.methods.deep_noir.ranking import LayerRanking
from noir_lens.plots import experiments as figures
from noir_lens.steering.constant import ConstantSteering
from noir_lens.steering.evaluation import Evaluation, evaluate_each
from noir_lens.tasks.task import Task

Variant = Callable[[Recording], ConstantSteering]

UNCALIBRATED = 5.0
"""The magnitude where none is searched for: half of the stream's norm. The paper gives none."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Variants(Result, tag="variants"):
    """Held-out scores of Deep Noir, of other ways to find its vector, and of the bias control."""

    evaluations: dict[str, tuple[Evaluation, ...]]
    """By method, one for each fold. All are of the same examples."""
    steerings: dict[str, tuple[ConstantSteering, ...]]
    rankings: tuple[LayerRanking, ...]
    """Deep Noir's, one for each fold."""

    def summary(self) -> str:
        table = self.to_frame().set_index("method")
        full = table.loc["deep-noir"]
        others = ", ".join(
            f"{m} {100 * g:+.1f}" for m, g in table["gain"].drop("deep-noir").items()
        )
        return (
            f"from {full['unsteered']:.1%} unsteered, over {full['runs']:.0f} fold(s), Deep Noir "
            f"gains {100 * full['gain']:+.1f} points of held-out balanced accuracy; {others}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per method: its mean gain over unsteered, with the 95% interval over folds."""
        return summarise_runs(list_runs(self.evaluations))

    def plot(self) -> Any:
        return figures.gains(self.to_frame())


def score_variants(
    model: Any,
    trains: Sequence[Task],
    held_out: Task,
    variants: Mapping[str, Variant],
    seed: int,
    positions: str = "answer",
) -> Variants:
    """Fit Deep Noir and each variant on every train set. They share one recording of each."""

    def fit(train: Task, fold: int) -> tuple[DeepNoirDiscovery, list[ConstantSteering], np.ndarray]:
        log.info(f"Fitting {len(variants) + 1} methods on fold {fold + 1} of {len(trains)}.")
        recording = record(model, train, positions=positions, seed=seed + fold)
        found = find_vector(recording, Settings())
        others = [variant(recording) for variant in variants.values()]
        return found, [found.steering, *others], label_bias(recording)

    found, by_fold, biases = zip(*map(fit, trains, range(len(trains))), strict=True)
    steerings = dict(zip(["deep-noir", *variants], zip(*by_fold, strict=True), strict=True))
    every = [steering for folds in steerings.values() for steering in folds]
    scores = iter(evaluate_each(model, held_out, [None, *every], side_effects=False))
    unsteered = next(scores)
    evaluations = {
        "unsteered": (unsteered,) * len(trains),
        **{name: tuple(next(scores) for _ in trains) for name in steerings},
        "bias": tuple(replace(unsteered, logits=unsteered.logits - bias) for bias in biases),
    }
    rankings = tuple(one.ranking for one in found)
    return Variants(evaluations=evaluations, steerings=steerings, rankings=rankings)
