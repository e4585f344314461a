"""What the chronometries of tasks share: their commitment, their curves and their figure."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float

from noir_lens.core.messages import NoirLensError, check_choice, short_name
from noir_lens.instruments.crystallization import Crystallizing, half_way
from noir_lens.plots import curves as plots
from noir_lens.plots import sized

Line = tuple[str, str, Float[np.ndarray, "draw layer"]]
"""A measure, a label or "" for all, and the curve itself above those of its bootstrap draws."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TaskCurves(Crystallizing):
    model: str
    task: str
    steered: bool = False
    tuned: bool = False
    """Whether the layers were read with a tuned lens, and not the logit lens."""
    commitment: Float[np.ndarray, " layer"] | None = None
    """The share of the margin that follows when the stream after a layer is swapped for a donor's,
    at the answer position. `None` under a steering, or if it was not measured."""

    PANELS: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _lines(self) -> Iterator[Line]: ...

    @abstractmethod
    def _rightness(self) -> str:
        """A sentence on whether the final decision is right."""

    @property
    def commitment_depth(self) -> float | None:
        """The share of the blocks that have run when `commitment` passes a half."""
        return None if self.commitment is None else half_way(self.commitment)

    def summary(self) -> str:
        said = f"on {self.model}, {self._where()}{', by a tuned lens' * self.tuned}."
        if depth := self.commitment_depth:
            said += f" By the causal check, the stream holds half of the margin at {depth:.0%}."
        return f"{said} {self._rightness()}"

    def curves(self) -> pd.DataFrame:
        """What `plot` draws: a row per measure, label and layer, with a 95% bootstrap interval.

        The label "" stands for all classes together.
        """
        lines = [*self._lines(), ("progress", "", self._drawn_progress)]
        if self.commitment is not None:
            lines.append(("commitment", "", self.commitment[None]))
        return pd.concat([_table(*line) for line in lines], ignore_index=True)

    @sized
    def plot(
        self,
        *others: "TaskCurves",
        panels: str | Sequence[str] = "decision",
        names: Sequence[str] | None = None,
    ) -> Any:
        """The crystallization curve, with those of any `others` on the same axes.

        `panels` is "all", or some of `PANELS`. `names` labels the curves, this one first.
        """
        every = [self, *others]
        if not all(isinstance(one, TaskCurves) for one in others):
            raise NoirLensError("Only chronometries of tasks can share a figure; plot each alone.")
        known = [panel for panel in self.PANELS if all(panel in one.PANELS for one in others)]
        chosen = known if panels == "all" else [panels] if isinstance(panels, str) else panels
        for panel in chosen or [""]:
            check_choice("panels", panel, known)
        shared, own_names = _names(every)
        if names is not None and (isinstance(names, str) or len(names) != len(every)):
            raise NoirLensError(f"There are {len(every)} curves; give a list of as many names.")
        curves = [
            plots.Curves(
                str(name), one.curves(), one.crystallization_layer, one._mark(), one._rightness()
            )
            for name, one in zip(names or own_names, every, strict=True)
        ]
        title = names[0] if names and not others else shared
        return plots.crystallization(curves, chosen, str(title))

    def _mark(self) -> tuple[float, float, float] | None:
        depth = self.crystallization_depth
        return None if depth is None else (depth, *self.depth_interval)

    def _decision_columns(self) -> dict[str, Any]:
        commitment = np.nan if self.commitment is None else self.commitment
        return {"progress": self.progress, "commitment": commitment}


def _table(measure: str, label: str, values: Float[np.ndarray, "draw layer"]) -> pd.DataFrame:
    low, high = np.quantile(values[1:], [0.025, 0.975], 0) if len(values) > 1 else (np.nan, np.nan)
    keys = {"measure": measure, "label": label, "layer": np.arange(values.shape[1])}
    return pd.DataFrame(keys | {"value": values[0], "low": low, "high": high})


def _names(every: Sequence[TaskCurves]) -> tuple[str, list[str]]:
    """What some chronometries have in common, and a name for each from what they have not."""
    facts = pd.DataFrame({"model": [short_name(one.model) for one in every]})
    facts["task"] = [one.task for one in every]
    if any(one.steered for one in every):
        facts["steered"] = ["steered" if one.steered else "unsteered" for one in every]
    facts["lens"] = ["tuned lens" if one.tuned else "logit lens" for one in every]
    differs = facts.nunique() > 1
    names = [", ".join(row) for row in facts.loc[:, differs].to_numpy()]
    if len(set(names)) < len(names):
        names = [f"{name} #{i}".strip() for i, name in enumerate(names, 1)]
    return ", ".join(facts.loc[0, ~differs]), names
