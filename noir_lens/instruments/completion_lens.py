"""Chronometry on completions: how each prompt's own answer rises through the layers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from noir_lens.instruments.crystallization import Draws, Progress, rise
from noir_lens.instruments.curves import Line, TaskCurves


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class CompletionChronometry(TaskCurves, tag="completion-chronometry"):
    """The answer under the lens after each block, at the last position."""

    margins: Float[np.ndarray, "example layer"]
    """The answer's log-probability, less its rival's."""
    probabilities: Float[np.ndarray, "example layer"]
    """The answer's, in the whole vocabulary."""
    ranks: Int[np.ndarray, "example layer"]
    """The answer's, in the whole vocabulary, from 1."""
    counted: Int[np.ndarray, " row"]
    """The rows that statistics count: the first of each prompt and its copies."""

    PANELS = ("decision", "margin", "answer", "rank")

    def to_frame(self) -> pd.DataFrame:
        """A row per layer: the mean margin and probability, the median rank, and the accuracy."""
        layers = {"layer": np.arange(self.margins.shape[1])}
        return pd.DataFrame(layers | self._decision_columns() | self._measures(self.counted))

    @property
    def _counted(self) -> Int[np.ndarray, " row"]:
        return self.counted

    def _progress(self, draws: Draws) -> Progress:
        return rise(self.margins, self.probabilities, draws)

    def _rightness(self) -> str:
        last = {name: values[-1] for name, values in self._measures(self.counted).items()}
        return (
            f"The answer beats its rival in {last['accuracy']:.0%} of the prompts, by "
            f"{last['margin']:.2f} logits on average; its median rank is {last['rank']:g}."
        )

    def _lines(self) -> Iterator[Line]:
        draws = [self._measures(rows) for rows in self._draws]
        return ((name, "", np.stack([draw[name] for draw in draws])) for name in draws[0])

    def _measures(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "margin": self.margins[rows].mean(0),
            "answer_probability": self.probabilities[rows].mean(0),
            "rank": np.median(self.ranks[rows], 0),
            "accuracy": (self.margins[rows] > 0).mean(0),
        }
