"""What a study ends in: every cell's result, and one table of them."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from noir_lens.core.result import Result
from noir_lens.core.storage import Saved
from noir_lens.experiments.paper.runs import RUN_COLUMNS, list_runs, summarise_runs
from noir_lens.methods.interface import looks
from noir_lens.plots import experiments as figures
from noir_lens.plots import sized
from noir_lens.steering.evaluation import label_caveat

_ROW = ["model", "task", "experiment"]


@dataclass(frozen=True)
class Place(Saved, tag="study-place"):
    """Where a cell stands in the study. Those that differ only in the seed share their rows."""

    model: str
    task: str
    experiment: str
    seed: int

    def __str__(self) -> str:
        return f"{self.experiment} of {self.model} on {self.task}, seed {self.seed}"


@dataclass(frozen=True, eq=False)
class Outcome(Saved, tag="study-outcome"):
    """A cell's result, or why it has none."""

    place: Place
    result: Any
    error: str | None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Study(Result, tag="study"):
    name: str
    cells: tuple[Outcome, ...]

    @property
    def results(self) -> dict[str, Result]:
        """By title, in the file's order."""
        return {str(cell.place): cell.result for cell in self.cells if cell.result}

    @property
    def failures(self) -> dict[str, str]:
        return {str(cell.place): cell.error for cell in self.cells if cell.error}

    @property
    def runs(self) -> pd.DataFrame:
        """A row per cell, method and train set."""
        rows = [
            vars(cell.place) | run
            for cell in self.cells
            if cell.result
            for run in list_runs(cell.result.evaluations).to_dict("records")
        ]
        return pd.DataFrame(rows, columns=[*_ROW, "seed", *RUN_COLUMNS])

    @property
    def layers(self) -> pd.DataFrame:
        """Where Deep Noir steered, over the train sets and seeds of each comparison.

        `agreeing` of the `runs` chose the `commonest` layer. A run that found nothing is left out.
        """
        rows = [
            vars(cell.place) | {"layer": found.layer}
            for cell in self.cells
            for found in getattr(cell.result, "discoveries", {}).get("deep-noir", ())
            if found.helps
        ]
        table = pd.DataFrame(rows, columns=[*_ROW, "layer"])
        return table.groupby(_ROW, sort=False, as_index=False).agg(
            layers=("layer", lambda layers: " ".join(map(str, sorted(layers)))),
            median=("layer", "median"),
            commonest=("layer", lambda layers: layers.mode()[0]),
            agreeing=("layer", lambda layers: layers.value_counts().max()),
            runs=("layer", "size"),
        )

    def summary(self) -> str:
        caveat = label_caveat({"in the lowest row": self.to_frame()["top_is_label"].min()})
        failed = "".join(f" Failed: {title}. {why}" for title, why in self.failures.items())
        return (
            f"{len(self.results)} of the study's {len(self.cells)} cells are done.{failed}{caveat}"
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per model, task, experiment and method, over its train sets and seeds.

        `gain` is the mean rise of held-out balanced accuracy over unsteered, and `low` to `high`
        its 95% interval over the runs.
        """
        return summarise_runs(self.runs, [*_ROW, "method"])

    @sized
    def plot(self) -> Any:
        """The methods and the bias control, from the first experiment on each model and task."""
        table = self.to_frame()
        shown = table[table["method"].isin(["bias", *looks()])]
        return figures.study_gains(shown.drop_duplicates(["model", "task", "method"]), looks())
