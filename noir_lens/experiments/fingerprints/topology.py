"""The correction topology: three maps over every layer and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from noir_lens.core.result import Result
from noir_lens.engine.recording import Recording, record
from noir_lens.experiments.fingerprints.gains import (
    MAGNITUDE,
    check_measurable,
    control_auroc,
    head_gains,
)
from noir_lens.instruments.heads import HeadScores, score_heads
from noir_lens.methods.relay import Relay, RelayDiscovery
from noir_lens.plots import fingerprints as plots
from noir_lens.tasks.task import Task, check_task

MAPS = ("attribution", "gain", "reads")
PerHead = Float[np.ndarray, "layer head"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Topology(Result, tag="topology"):
    """Which heads the answer depends on, where it can be corrected, and where it is decodable."""

    model: str
    task: str
    attribution: PerHead
    """The margin's change, in logits, were the head to output the rival class's mean."""
    gain: PerHead
    """The cross-validated AUROC when steering along the head, less `control_auroc`."""
    reads: PerHead
    """The share of the runs in which the relay reads the head."""
    control_auroc: float
    """The bias control's, which is also the unsteered model's."""
    n_runs: int = 1

    @classmethod
    def of(
        cls, recording: Recording, scores: HeadScores, relayed: RelayDiscovery, magnitude: float
    ) -> "Topology":
        reads = np.zeros_like(scores.mean_attribution)
        reads[tuple(np.transpose(relayed.heads))] = 1
        return cls(
            model=recording.net.name,
            task=recording.task.name,
            attribution=scores.mean_attribution,
            gain=head_gains(recording, magnitude),
            reads=reads,
            control_auroc=control_auroc(recording),
        )

    @classmethod
    def mean(cls, several: Sequence["Topology"]) -> "Topology":
        """The mean of some runs of one model on one task."""
        means: dict[str, Any] = {
            name: np.mean([getattr(one, name) for one in several], 0)
            for name in (*MAPS, "control_auroc")
        }
        return cls(model=several[0].model, task=several[0].task, n_runs=len(several), **means)

    @property
    def maps(self) -> dict[str, PerHead]:
        return {name: getattr(self, name) for name in MAPS}

    def summary(self) -> str:
        layer, head = np.unravel_index(self.gain.argmax(), self.gain.shape)
        return (
            f"on {self.model}, steering along one head changes the bias control's AUROC of "
            f"{self.control_auroc:.2f} by {self.gain.mean():+.3f} on average, and by "
            f"{self.gain.max():+.3f} at head {layer}.{head}, the best of {self.gain.size}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per head."""
        layer, head = np.indices(self.gain.shape)
        columns: dict[str, Any] = {"layer": layer, "head": head, **self.maps}
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()})

    def overview(self) -> pd.DataFrame:
        return self.to_frame().nlargest(5, "gain")

    def plot(self) -> Any:
        return plots.topology(self.maps, f"{self.model} on {self.task}", self.control_auroc)


def correction_topology(
    model: Any,
    train: Task,
    *,
    magnitude: float = MAGNITUDE,
    seed: int = 0,
    recording: Recording | None = None,
) -> Topology:
    """The topology on one train set. `fingerprint` averages it over several, which is steadier.

    `magnitude` is that of the steering along each head, in tenths of the stream's norm.
    """
    check_task(train)
    check_measurable(train, magnitude)
    recording = recording or record(model, train, seed=seed)
    recording.check_fits(model, train)
    scores = score_heads(recording)
    return Topology.of(recording, scores, Relay().fit(recording), magnitude)
