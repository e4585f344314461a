"""Several ways to find a constant vector, fitted on the same train sets and scored in one pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from noir_lens.core.result import Result
from noir_lens.experiments.controls import label_bias
from noir_lens.experiments.paper.runs import list_runs, summarise_runs
from noir_lens.experiments.protocol import Scores, Split, by_name, score, unseen
from noir_lens.experiments.verdicts import caveat_on
from noir_lens.methods import Method, choose_methods
from noir_lens.methods.deep_noir import DeepNoir, DeepNoirDiscovery
from noir_lens.methods.deep_noir.ranking import LayerRanking
from noir_lens.methods.interface import looks
from noir_lens.plots import experiments as figures
from noir_lens.plots import sized
from noir_lens.steering.base import Steering
from noir_lens.tasks.task import Task

BASELINES = choose_methods(["repe", "repe-grid", "random-search"])


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Variants(Result, tag="variants"):
    """Held-out scores of Deep Noir, of other ways to find its vector, and of the bias control."""

    evaluations: Scores
    """By method, one for each train set. All are of the same examples."""
    steerings: dict[str, tuple[Steering, ...]]
    rankings: tuple[LayerRanking, ...]
    """Deep Noir's, one for each train set."""

    def summary(self) -> str:
        table = self.to_frame().set_index("method")
        full = table.loc["deep-noir"]
        others = ", ".join(
            f"{m} {100 * g:+.1f}" for m, g in table["gain"].drop("deep-noir").items()
        )
        return (
            f"from {full['unsteered']:.1%} unsteered, over {full['runs']:.0f} train set(s), "
            f"Deep Noir gains {100 * full['gain']:+.1f} points of held-out balanced accuracy; "
            f"{others}."
            f"{caveat_on(self.evaluations, ['unsteered', 'deep-noir'])}"
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per method: its mean gain over unsteered, with the 95% interval over train sets."""
        return summarise_runs(list_runs(self.evaluations))

    @sized
    def plot(self) -> Any:
        return figures.gains(self.to_frame(), looks())


def compare_baselines(
    model: Any,
    task: Task,
    *,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Variants:
    """Deep Noir's held-out gain beside that of RepE, RepE with a grid search, and random search.

    Like Deep Noir, each takes its best trial on the train examples, or no steering if none helps.

    Args:
        model: A TransformerLens model.
        task: Labelled texts.
        train_size: How many class-balanced examples each train set has.
        folds: How many disjoint train sets to fit on.
        max_held_out: The most other examples to score.
        seed: Decides every random draw.
    """
    return score_variants(model, Split.draw(task, train_size, folds, max_held_out, seed), BASELINES)


def score_variants(model: Any, split: Split, variants: Mapping[str, Method]) -> Variants:
    """Fit Deep Noir and each variant on every train set. They share one recording of each."""
    fits, biases, rankings = [], [], []
    for found, recording in split.fits(model, {DeepNoir.name: DeepNoir(), **variants}):
        full = found[DeepNoir.name]
        assert isinstance(full, DeepNoirDiscovery)
        fits.append({name: one.steering for name, one in found.items()})
        biases.append(label_bias(recording))
        rankings.append(full.ranking)
    steerings = by_name(fits)
    held_out = unseen(model, split.held_out, [one.origin for one in steerings[DeepNoir.name]])
    evaluations = score(model, held_out, {**steerings, "bias": biases}, briefly=steerings)
    return Variants(evaluations=evaluations, steerings=steerings, rankings=tuple(rankings))
