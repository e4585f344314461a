"""The correction topology: maps over every layer and head."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from noir_lens.core.result import Result
from noir_lens.engine.recording import Recording, record
from noir_lens.experiments.fingerprints.flow import Flow, PerHead
from noir_lens.experiments.fingerprints.gains import (
    MAGNITUDE,
    check_measurable,
    control_auroc,
    head_gains,
)
from noir_lens.instruments.heads import HeadScores, head_name, score_heads
from noir_lens.methods.relay import Relay, RelayDiscovery
from noir_lens.plots import fingerprints as plots
from noir_lens.plots import sized
from noir_lens.tasks.task import Task, check_task

MAPS = ("attribution", "gain", "reads", "influence", "leverage")
_STEADY = ("influence", "leverage")
_REPEATS = 0.7  # the rank correlation between seeds from which a map is drawn solid


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Topology(Result, tag="topology"):
    """Which heads the answer depends on, where it can be corrected, and where it is decodable.

    A map that was not measured is `None`.
    """

    model: str
    task: str
    influence: PerHead | None = None
    """How far the margin moves, in logits, were the head's output that of another example."""
    leverage: PerHead | None = None
    """How far steering through the head can move the examples' margins apart, in logits."""
    attribution: PerHead | None = None
    """The margin's change, in logits, were the head to output the rival class's mean."""
    gain: PerHead | None = None
    """The cross-validated AUROC when steering along the head, less `control_auroc`."""
    reads: PerHead | None = None
    """The share of the runs in which the relay reads the head."""
    control_auroc: float
    """The bias control's, which is also the unsteered model's."""
    n_runs: int = 1
    repeats: dict[str, float] = field(default_factory=dict)
    """Each map's rank correlation between two seeds, if there were several."""

    @classmethod
    def of(cls, recording: Recording, flow: Flow) -> "Topology":
        """The two maps that need no labels."""
        return cls(
            model=recording.net.name,
            task=recording.task.name,
            influence=flow.influence(),
            leverage=flow.leverage(),
            control_auroc=control_auroc(recording),
        )

    def with_corrections(
        self, recording: Recording, scores: HeadScores, relayed: RelayDiscovery, magnitude: float
    ) -> "Topology":
        """With the three maps that do."""
        reads = np.zeros_like(scores.mean_attribution)
        reads[tuple(np.transpose(relayed.heads))] = 1
        gain = head_gains(recording, magnitude)
        return replace(self, attribution=scores.mean_attribution, gain=gain, reads=reads)

    @classmethod
    def mean(cls, several: Sequence["Topology"], repeats: dict[str, float]) -> "Topology":
        """The mean of some runs of one model on one task."""
        means: dict[str, Any] = {
            name: np.mean([getattr(one, name) for one in several], 0)
            for name in (*several[0].maps, "control_auroc")
        }
        return replace(several[0], n_runs=len(several), repeats=repeats, **means)

    @property
    def maps(self) -> dict[str, PerHead]:
        return {name: values for name in MAPS if (values := getattr(self, name)) is not None}

    @property
    def unsteady(self) -> list[str]:
        """The maps that do not repeat across seeds or, from one seed, that seldom do."""
        known = {name: value for name, value in self.repeats.items() if not np.isnan(value)}
        return [name for name in self.maps if known.get(name, name in _STEADY) < _REPEATS]

    def summary(self) -> str:
        table, said = self.to_frame(), []
        for name in _STEADY:
            if name in self.maps:
                top = table.nlargest(3, name)
                heads = ", ".join(map(head_name, top["layer"], top["head"]))
                said.append(f"the heads of most {name} are {heads}")
        if self.gain is not None:
            said.append(
                f"steering along one head changes the bias control's AUROC of "
                f"{self.control_auroc:.2f} by {self.gain.mean():+.3f} on average"
            )
        return f"on {self.model}, {'; '.join(said)}."

    def to_frame(self) -> pd.DataFrame:
        """A row per head."""
        layer, head = np.indices(next(iter(self.maps.values())).shape)
        columns: dict[str, Any] = {"layer": layer, "head": head, **self.maps}
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()})

    def overview(self) -> pd.DataFrame:
        return self.to_frame().nlargest(5, "gain" if self.influence is None else "influence")

    @sized
    def plot(self) -> Any:
        name = f"{self.model} on {self.task}"
        return plots.topology(self.maps, self.unsteady, name, self.control_auroc)


def correction_topology(
    model: Any,
    train: Task,
    *,
    magnitude: float = MAGNITUDE,
    seed: int = 0,
    recording: Recording | None = None,
) -> Topology:
    """The topology on one train set. `fingerprint` averages it over several, which is steadier.

    Args:
        model: A TransformerLens model.
        train: Labelled examples, at least five of each class.
        magnitude: That of the steering along each head, in tenths of the stream's norm.
        seed: Decides the folds of the cross-validation.
        recording: What `record` gave for these examples, which saves the pass over them.
    """
    check_task(train)
    check_measurable(train, magnitude)
    recording = recording or record(model, train, seed=seed)
    recording.check_fits(model, train)
    with recording.net.evaluating():
        corrections = score_heads(recording), Relay().fit(recording), magnitude
    return Topology.of(recording, Flow.of(recording)).with_corrections(recording, *corrections)
