"""What a method finds: a steering, the trials behind it, and how far its score can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from noir_lens.core import stats
from noir_lens.core.result import Result
from noir_lens.core.storage import Saved
from noir_lens.engine import Trace
from noir_lens.engine.recording import Recording
from noir_lens.methods.explorer import Explorer, Sliders
from noir_lens.plots import sized
from noir_lens.steering.base import Steering
from noir_lens.steering.evaluation import label_caveat
from noir_lens.tasks.examples import Examples

UNIT = 0.1
"""A magnitude of 1, as a share of the train examples' median residual norm where it is added."""
_REACH = 4  # how far the slider goes, in multiples of the magnitude that was found

Found = TypeVar("Found", bound="Discovery")


@dataclass(frozen=True, eq=False)
class OutOfFold(Saved, tag="out-of-fold"):
    """Label logits of the train examples, each from a whole fit that never saw it or a copy."""

    logits: Float[np.ndarray, "example label"]
    targets: Int[np.ndarray, " example"]

    @property
    def correct(self) -> stats.Correct:
        return self.logits.argmax(-1) == self.targets

    @property
    def accuracy(self) -> float:
        """The balanced accuracy."""
        return float(stats.balanced_accuracy(self.logits, self.targets))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the balanced accuracy."""
        return stats.accuracy_interval(self.correct, self.targets)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Discovery(Result, tag="discovery"):
    """A steering and how it was found. Every score here is on the train examples.

    A method subclasses this to add its own findings, figures, sliders and controls.
    """

    steering: Steering
    """Changes nothing if nothing helped."""
    trials: pd.DataFrame
    """A row for each thing that was tried, with its `balanced_accuracy` and if it was `chosen`."""
    train_accuracy: float
    """The chosen trial's balanced accuracy. The same examples chose it, so they flatter it."""
    unsteered_train_accuracy: float
    n_searched: int
    """How many of the train examples the trials were scored on."""
    hardened: bool = False
    top_is_label: float = np.nan
    """How often the steered model's likeliest token of the whole vocabulary is a label."""
    out_of_fold: OutOfFold | None = None
    """The cross-validation that `compare` adds, on its first train set."""

    @classmethod
    def of(
        cls: type[Found],
        recording: Recording,
        steering: Steering,
        trials: pd.DataFrame | None = None,
        **findings: Any,
    ) -> Found:
        """The discovery of a steering. Without `trials`, it is taken to be the only one tried."""
        targets = recording.sample_targets
        if trials is None:
            logits = recording.what_if([steering.edit(recording.sample)])
            accuracy = stats.balanced_accuracy(logits, targets)
            trials = pd.DataFrame({"balanced_accuracy": accuracy, "chosen": True})
        return cls(
            steering=steering,
            trials=trials,
            train_accuracy=float(trials["balanced_accuracy"][trials["chosen"]].iloc[-1]),
            unsteered_train_accuracy=float(stats.balanced_accuracy(recording.unsteered, targets)),
            n_searched=len(targets),
            **findings,
        )

    @property
    def method(self) -> str:
        return self.steering.method

    @property
    def helps(self) -> bool:
        """Whether a trial beat the unsteered model on the train examples, perhaps by luck."""
        return self.steering.relative_norm > 0

    @property
    def chosen(self) -> pd.DataFrame:
        """The trials that make up the steering."""
        return self.trials[self.trials["chosen"]]

    @property
    def magnitude(self) -> float:
        """The edit's size, in tenths of the residual stream's norm."""
        return self.steering.relative_norm / UNIT

    def calibrated(self: Found, scored: OutOfFold) -> Found:
        """This discovery with its cross-validation, and the temperature that follows from it."""
        temperature = stats.fit_temperature(scored.logits, scored.targets)
        steering = replace(self.steering, temperature=temperature)
        return replace(self, steering=steering, out_of_fold=scored)

    def describe(self) -> str:
        """What was chosen, in a few words."""
        return f"steers at {self.steering.hook_name}"

    def summary(self) -> str:
        n_train = len(self.steering.origin.train_digests)
        sample = f"a sample of {self.n_searched} of " if self.n_searched < n_train else ""
        copies = " and their injected copies" if self.hardened else ""
        said = (
            f"On {sample}the {n_train} train examples{copies}, the train accuracy is "
            f"{self.unsteered_train_accuracy:.1%} unsteered"
        )
        if self.helps:
            said = (
                f"{self.describe()}; the edit is {self.steering.relative_norm:.2f} of the stream's "
                f"norm. {said} and {self.train_accuracy:.1%} in the chosen trial, which is no "
                "held-out score."
            )
        else:
            more = " With more examples, something may help." if n_train < 50 else ""
            said = f"nothing helped, so the steering changes nothing. {said}.{more}"
        if self.helps and (unseen := self.out_of_fold):
            said += (
                " The method scores {:.1%} cross-validated (95% interval {:.1%} to {:.1%}).".format(
                    unseen.accuracy, *unseen.interval
                )
            )
        return said + label_caveat({"": self.top_is_label})

    def to_frame(self) -> pd.DataFrame:
        return self.trials.copy()

    def overview(self) -> pd.DataFrame:
        return self.trials.sort_values(["chosen", "balanced_accuracy"], ascending=False).head(5)

    @sized
    def plot(self) -> Any:
        return self.steering.plot()

    def figures(self) -> list[Any]:
        """The figures that a report shows."""
        return [self.plot()]

    def readouts(self) -> dict[str, Callable[[Trace], Float[np.ndarray, "example label"]]]:
        """By name, the controls that this method brings: label scores from an unsteered trace."""
        return {}

    def explore(self, model: Any, task: Examples) -> Explorer:
        """Notebook sliders that redraw the steering's effect on a task, from one pass over it.

        On the train examples, Deep Noir's sliders reach every layer; on others, the searched ones.
        """
        return Explorer(self.steering, self.sliders, model, task)

    def sliders(self, recording: Recording, on_train: bool) -> Sliders:
        """The sliders for `explore`. The recording is of the train examples if `on_train`."""

        def dialled(magnitude: float) -> tuple[Steering, str]:
            scale = magnitude / self.magnitude if self.helps else 0.0
            return self.steering.scaled(scale), f"At {scale:.2f} times the magnitude that was found"

        return Sliders(dialled, self.magnitude, reach=(0.0, _REACH * self.magnitude))
