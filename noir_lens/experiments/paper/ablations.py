"""Deep Noir with one part taken out or exchanged, and its layer ranking under other weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from noir_lens.core.messages import check_choice
from noir_lens.core.sampling import seeded
from noir_lens.engine.recording import Recording
from noir_lens.experiments.paper.variants import BASELINES, Variants, score_variants
from noir_lens.experiments.protocol import Split
from noir_lens.methods import Method
from noir_lens.methods.baselines import UNCALIBRATED
from noir_lens.methods.deep_noir import DeepNoir, DeepNoirDiscovery
from noir_lens.tasks.task import Task

LENS_WEIGHTS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


class _Unranked(DeepNoir):
    """Searches as many layers as the ranking would pass on, drawn at random."""

    def fit(self, recording: Recording) -> DeepNoirDiscovery:
        layers = seeded(recording.seed).permutation(recording.net.n_layers)[: self.top_layers]
        return DeepNoir(layers=layers.tolist()).fit(recording)


VARIANTS: dict[str, Method] = {
    "no-mask": DeepNoir(mask="none"),
    "no-calibration": DeepNoir(magnitude=UNCALIBRATED),
    "no-ranking": _Unranked(),
    "slices": DeepNoir(mask="slices"),
    "all-positions": DeepNoir(positions="all"),
    **BASELINES,
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Ablations(Variants, tag="ablations"):
    @property
    def weight_ratios(self) -> pd.DataFrame:
        """A row per train set and lens weight: the top layers, beside the usual weight's."""
        rows = []
        for fold, ranking in enumerate(self.rankings):
            usual = ranking.order[: ranking.top_layers]
            for weight in LENS_WEIGHTS:
                top = replace(ranking, lens_weight=weight).order[: ranking.top_layers]
                rows.append((fold, weight, tuple(top), top[0] == usual[0], len({*top} & {*usual})))
        columns = ["fold", "lens_weight", "top_layers", "same_first", "shared"]
        return pd.DataFrame(rows, columns=columns)

    def summary(self) -> str:
        ratios = self.weight_ratios
        ratios["same_set"] = ratios["shared"] == ratios["top_layers"].map(len)
        same = ratios.groupby("fold")[["same_first", "same_set"]].all().sum()
        return (
            f"{super().summary()} Under {len(LENS_WEIGHTS)} weight ratios the first layer stays "
            f"the same in {same['same_first']} train set(s), and the set of top layers in "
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

    Args:
        model: A TransformerLens model.
        task: Labelled texts.
        variants: The names of the variants to fit.
        train_size: How many class-balanced examples each train set has.
        folds: How many disjoint train sets to fit on.
        max_held_out: The most other examples to score.
        seed: Decides every random draw.
    """
    for name in variants:
        check_choice("variant", name, VARIANTS)
    split = Split.draw(task, train_size, folds, max_held_out, seed)
    return Ablations(
        **vars(score_variants(model, split, {name: VARIANTS[name] for name in variants}))
    )
