"""Chronometry on completions: how each prompt's own answer rises through the layers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.optimize import isotonic_regression

from noir_lens import plots
from noir_lens.core.messages import NoirLensError
from noir_lens.core.result import Result
from noir_lens.core.sampling import bootstrap
from noir_lens.instruments.curves import layer_interval, line_table, named_curves
from noir_lens.plots.curves import when

_STANDARD_ERRORS = 3.0  # how far the margin must move for that not to be noise


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class CompletionChronometry(Result, tag="completion-chronometry"):
    """The answer under the logit lens after each block, at the last position."""

    model: str
    task: str
    margins: Float[np.ndarray, "example layer"]
    """The answer's log-probability, less its rival's."""
    probabilities: Float[np.ndarray, "example layer"]
    """The answer's, in the whole vocabulary."""
    ranks: Int[np.ndarray, "example layer"]
    """The answer's, in the whole vocabulary, from 1."""
    counted: Int[np.ndarray, " row"]
    """The rows that statistics count: the first of each prompt and its copies."""
    steered: bool = False

    @property
    def crystallization_layer(self) -> int | None:
        """The first layer at which the mean margin has gone half of the way to its late level.

        0 if the margin is there from the start, and `None` if it never rises above its noise.
        """
        return _half_way(self.margins[self.counted])

    @cached_property
    def crystallization_interval(self) -> tuple[int | None, int | None]:
        """The 95% bootstrap interval of that layer, over the prompts. `None` means never."""
        layers = [_half_way(self.margins[rows]) for rows in self._draws]
        return layer_interval(layers, self.margins.shape[1])

    def summary(self) -> str:
        low, high = ("never" if end is None else end for end in self.crystallization_interval)
        last = self.to_frame().iloc[-1]
        return (
            f"on {self.model}, the decision {when(self.crystallization_layer)} (95% interval: "
            f"{low} to {high}). At the last layer the answer beats its rival in "
            f"{last['accuracy']:.0%} of the prompts, by {last['margin']:.2f} logits on average, "
            f"and its median rank is {last['rank']:g}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per layer: the mean margin and probability, the median rank, and the accuracy."""
        layers = {"layer": np.arange(self.margins.shape[1])}
        return pd.DataFrame(layers | self._measures(self.counted))

    def curves(self) -> pd.DataFrame:
        """What `plot` draws: a row per measure and layer, with a 95% bootstrap interval."""
        draws = [self._measures(rows) for rows in (self.counted, *self._draws)]
        lines = [line_table(x, "", np.stack([draw[x] for draw in draws])) for x in draws[0]]
        return pd.concat(lines, ignore_index=True)

    def plot(self, *others: "CompletionChronometry") -> Any:
        """The margin, probability and rank by layer, beside those of any `others`."""
        if not all(isinstance(other, CompletionChronometry) for other in others):
            raise NoirLensError(
                "Only chronometries of one kind can share a figure; plot each alone."
            )
        return plots.completion_curves(*named_curves([self, *others]))

    @cached_property
    def _draws(self) -> Int[np.ndarray, "draw row"]:
        return self.counted[bootstrap(np.zeros_like(self.counted))]

    def _measures(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "margin": self.margins[rows].mean(0),
            "probability": self.probabilities[rows].mean(0),
            "rank": np.median(self.ranks[rows], 0),
            "accuracy": (self.margins[rows] > 0).mean(0),
        }


def _half_way(margins: Float[np.ndarray, "example layer"]) -> int | None:
    moves = margins[:, -1] - margins[:, 0]
    if _is_noise(moves):
        return None if _is_noise(margins[:, -1]) else 0
    progress = (margins.mean(0) - margins[:, 0].mean()) / moves.mean()
    # The last layers often take some of the margin back, so the end of a rising fit is the level.
    rising = isotonic_regression(progress).x
    return int(np.argmax(rising >= rising[-1] / 2))


def _is_noise(values: Float[np.ndarray, " example"]) -> bool:
    error = values.std() / np.sqrt(max(len(values) - 1, 1))
    return bool(abs(values.mean()) <= _STANDARD_ERRORS * error)
