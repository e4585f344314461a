"""What `discover` returns, whichever the method."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import pandas as pd

from noir_lens.core.result import Result
from noir_lens.steering.base import Steering
from noir_lens.tasks.task import Task


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Discovery(Result):
    """A steering and how it was found. Every score here is on the train examples."""

    steering: Steering
    """Changes nothing if nothing helped."""
    trials: pd.DataFrame
    train_accuracy: float
    """Balanced and cross-validated: over the relay's whole fit, and Deep Noir's last phase."""
    unsteered_train_accuracy: float
    n_searched: int
    """How many of the train examples the trials were scored on."""
    hardened: bool = False

    @abstractmethod
    def describe(self) -> str:
        """What was chosen, in a few words."""

    @property
    def method(self) -> str:
        return self.steering.method

    @property
    def helps(self) -> bool:
        return self.steering.relative_norm > 0

    @property
    def chosen(self) -> pd.DataFrame:
        """The trials that make up the steering."""
        return self.trials[self.trials["chosen"]]

    @property
    def magnitude(self) -> float:
        return float(self.chosen["magnitude"].iloc[0])

    def explore(self, model: Any, task: Task) -> Any:
        """Notebook sliders that redraw the steering's effect on a task, from one pass over it.

        On the train examples, Deep Noir's sliders reach every layer; on others, the searched ones.
        """
        from noir_lens.methods.explorer import Explorer

        return Explorer(self, model, task)

    def summary(self) -> str:
        n_train = len(self.steering.origin.train_digests)
        sample = f"a sample of {self.n_searched} of " if self.n_searched < n_train else ""
        copies = " and their injected copies" if self.hardened else ""
        before = (
            f"On {sample}the {n_train} train examples{copies}, {self.unsteered_train_accuracy:.1%}"
        )
        if not self.helps:
            more = " With more examples, something may." if n_train < 50 else ""
            return f"nothing helped, so the steering changes nothing. {before} unsteered.{more}"
        return (
            f"{self.describe()}; the edit is {self.steering.relative_norm:.2f} of the stream's "
            f"norm. {before} unsteered and {self.train_accuracy:.1%} steered (cross-validated)."
        )

    def to_frame(self) -> pd.DataFrame:
        return self.trials.copy()

    def overview(self) -> pd.DataFrame:
        return self.trials.sort_values(["chosen", "balanced_accuracy"], ascending=False).head(5)
