"""One run of a fingerprint: all that one pass over one train set, in one template, shows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from noir_lens.core import stats
from noir_lens.core.storage import Saved
from noir_lens.engine.recording import Recording, record
from noir_lens.experiments.fingerprints.flow import Flow
from noir_lens.experiments.fingerprints.topology import Topology
from noir_lens.instruments.crystallization import half_way
from noir_lens.instruments.lens import chronometry
from noir_lens.instruments.tuned import TunedLens
from noir_lens.methods.deep_noir import DeepNoir
from noir_lens.methods.relay import Relay
from noir_lens.tasks.task import Task


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Saved, tag="fingerprint-run"):
    task: str
    template: int
    """0 is the task's own template."""
    seed: int
    lens: Float[np.ndarray, " layer"]
    """The logit lens's AUROC."""
    probe: Float[np.ndarray, " layer"]
    """A linear probe's leave-one-out AUROC."""
    crystallization_layer: int | None
    topology: Topology
    layer: int | None
    """The layer that Deep Noir chose, with `heads`. `None` if nothing helped."""
    heads: tuple[int, ...]
    accuracies: dict[str, float]
    """Balanced, by row name, on the train examples, which flatter both methods."""
    profiles: dict[str, Float[np.ndarray, " layer"]] = field(default_factory=dict)
    """The other curves, by name. Files of format 1 have none."""

    @classmethod
    def of(
        cls,
        model: Any,
        train: Task,
        template: int,
        seed: int,
        magnitude: float | None,
        lens: TunedLens | None,
    ) -> "Run":
        """Without a `magnitude` for the steering along each head, no corrections are tried."""
        recording = record(model, train, seed=seed)
        curve, flow = chronometry(model, train, lens=lens, recording=recording), Flow.of(recording)
        unsteered = stats.balanced_accuracy(recording.unsteered, recording.sample_targets)
        accuracies = {"unsteered": float(unsteered), "bias": _bias_accuracy(recording)}
        topology, constant = Topology.of(recording, flow), None
        if magnitude is not None:
            with recording.net.evaluating():
                constant, relayed = DeepNoir().fit(recording), Relay().fit(recording)
            accuracies |= {found.method: found.train_accuracy for found in (constant, relayed)}
            scores = constant.head_scores
            topology = topology.with_corrections(recording, scores, relayed, magnitude)
        assert curve.commitment is not None
        return cls(
            task=train.name,
            template=template,
            seed=seed,
            lens=curve.auroc,
            probe=curve.probe_auroc,
            crystallization_layer=curve.crystallization_layer,
            topology=topology,
            layer=constant.layer if constant else None,
            heads=constant.heads if constant else (),
            accuracies=accuracies,
            profiles={"progress": curve.progress, "commitment": curve.commitment} | flow.profiles(),
        )

    @property
    def curves(self) -> dict[str, Float[np.ndarray, " layer"]]:
        return {"lens": self.lens, "probe": self.probe} | self.profiles

    @property
    def measures(self) -> dict[str, np.ndarray]:
        """The curves, by layer, and the maps, by layer and head."""
        return self.curves | self.topology.maps

    @property
    def crystallization_depth(self) -> float | None:
        """The share of the blocks that have run when the decision crystallizes."""
        if self.profiles:
            return half_way(self.profiles["progress"])
        layer = self.crystallization_layer
        return None if layer is None else (layer + 1) / len(self.lens)


def _bias_accuracy(recording: Recording) -> float:
    """The bias control's balanced accuracy, with each fold's bias taken from the others."""
    logits = recording.unsteered
    targets, folds, unbiased = recording.sample_targets, recording.sample_folds, logits.copy()
    for fold in np.unique(folds):
        others = folds != fold
        unbiased[~others] -= stats.mean_logits(logits[others], targets[others])
    return float(stats.balanced_accuracy(unbiased, targets))
