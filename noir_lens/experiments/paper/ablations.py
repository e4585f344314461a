"""Deep Noir with one part taken out or exchanged, and its layer ranking under other weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from noir_lens.core.messages import check_choice
from noir_lens.core.sampling import seeded
from noir_lens.engine.recording import Recording
from noir_lens.experiments.paper.baselines import BASELINES
from noir_lens.experiments.paper.runs import divide
from noir_lens.experiments.paper.variants import UNCALIBRATED, Variant, Variants, score_variants
from noir_lens.methods.deep_noir import Settings, find_vector
from noir_lens.steering.constant import ConstantSteering
from noir_lens.tasks.task import Task

LENS_WEIGHTS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


def _with(recording: Recording, **settings: Any) -> ConstantSteering:
    return find_vector(recording, Settings(**settings)).steering


def _unranked(recording: Recording) -> ConstantSteering:
    """As many layers as the ranking would pass on, drawn at random."""
    layers = seeded(recording.seed).permutation(recording.net.n_layers)[: Settings.top_layers]
    return _with(recording, layers=layers.tolist())


VARIANTS: dict[str, Variant] = {
    "no-mask": partial(_with, mask="none"),
    "no-calibration": partial(_with, magnitude=UNCALIBRATED),
    "no-ranking": _unranked,
    "slices": partial(_with, mask="slices"),
    "all-positions": partial(_with, positions="all"),
    **BASELINES,
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Ablations(Variants, tag="ablations"):
    @property
    def weight_ratios(self) -> pd.DataFrame:
        """A row per fold and lens weight: the top layers, against those at the usual weight."""
        rows = []
        for fold, ranking in enumerate(self.rankings):
            usual = ranking.order[: Settings.top_layers]
            for weight in LENS_WEIGHTS:
                top = replace(ranking, lens_weight=weight).order[: Settings.top_layers]
                rows.append((fold, weight, tuple(top), top[0] == usual[0], len({*top} & {*usual})))
        columns = ["fold", "lens_weight", "top_layers", "same_first", "shared"]
        return pd.DataFrame(rows, columns=columns)

    def summary(self) -> str:
        ratios = self.weight_ratios
        ratios["same_set"] = ratios["shared"] == ratios["top_layers"].map(len)
        same = ratios.groupby("fold")[["same_first", "same_set"]].all().sum()
        return (
            f"{super().summary()} Under {len(LENS_WEIGHTS)} weight ratios the first layer stays "
            f"the same in {same['same_first']} fold(s), and the set of top layers in "
            f"{same['same_set']}."
        )


def ablate(
    model: Any,
    task: Task,
    *,
    variants: Sequence[str] = ("no-mask", "no-calibration", "no-ranking", "slices"),
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Ablations:
    """Deep Noir's held-out gain beside that of each of some `VARIANTS`, baselines among them.

    "all-positions" reruns every token for every trial, and takes far longer than the others.
    """
    for name in variants:
        check_choice("variant", name, VARIANTS)
    trains, held_out = divide(task, train_size, folds, max_held_out, seed)
    positions = "all" if "all-positions" in variants else "answer"
    chosen = {name: VARIANTS[name] for name in variants}
    return Ablations(**vars(score_variants(model, trains, held_out, chosen, seed, positions)))
