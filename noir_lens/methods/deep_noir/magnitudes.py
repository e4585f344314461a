"""Phase 4: how far to go along each direction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import progress
from noir_lens.engine import Edit
from noir_lens.engine.recording import Recording
from noir_lens.methods.deep_noir.directions import Direction
from noir_lens.methods.deep_noir.golden import golden_section
from noir_lens.methods.discoveries import UNIT

LOWEST, HIGHEST = 0.01, 20.0

_COARSE = (0.5, 2.0, 7.0, HIGHEST)
_FINALISTS = 4
_GOLDEN_STEPS = 5
_BRACKET = 1.35  # golden section looks this factor to either side of the interpolated peak


@dataclass(frozen=True, eq=False)
class Trial:
    direction: Direction | None
    magnitude: float
    stage: str
    logits: Float[np.ndarray, "example label"]
    round: int

    @classmethod
    def unsteered(cls, recording: Recording) -> "Trial":
        return cls(None, 0.0, "unsteered", recording.unsteered, round=0)

    def accuracy(self, targets: np.ndarray) -> float:
        return float(stats.balanced_accuracy(self.logits, targets))


@dataclass(frozen=True)
class Trier:
    """Tries steerings on a recording, on top of the vectors of earlier rounds."""

    recording: Recording
    earlier: dict[int, Tensor]
    positions: str = "answer"
    round: int = 1

    def vector(self, direction: Direction, magnitude: float) -> dict[int, Tensor]:
        layer = direction.layer + 1
        return {layer: direction.unit * (magnitude * UNIT * self.recording.stream_norm(layer))}

    def attempt(self, candidates: Sequence[tuple[Direction, float]], stage: str) -> list[Trial]:
        if not candidates:
            return []
        everywhere = self.positions == "all"
        edits = [Edit(self.earlier | self.vector(*c), everywhere=everywhere) for c in candidates]
        pairs = zip(candidates, self.recording.what_if(edits), strict=True)
        return [Trial(*candidate, stage, logits, self.round) for candidate, logits in pairs]


def search_magnitudes(
    trier: Trier,
    directions: Sequence[Direction],
    start: Float[np.ndarray, "example label"],
    weights: Float[np.ndarray, " example"],
    fixed: float | None = None,
) -> list[Trial]:
    """A coarse scan of every direction, then golden section on those that can still win.

    `start` is the label logits at magnitude 0. With a `fixed` magnitude there is no search.
    """
    if not directions:
        return []
    if fixed is not None:
        return trier.attempt([(direction, float(fixed)) for direction in directions], "fixed")
    targets = trier.recording.sample_targets

    def merit(logits: np.ndarray) -> np.ndarray:
        """Accuracy, with its flat stretches broken by log loss."""
        loss = stats.log_loss(logits, targets, weights)
        return np.asarray(stats.balanced_accuracy(logits, targets, weights) + 1e-6 / (1 + loss))

    def attempt(candidates: list[tuple[Direction, float]], stage: str) -> np.ndarray:
        trials.extend(new := trier.attempt(candidates, stage))
        bar.update(len(new))
        return np.stack([trial.logits for trial in new])

    def golden(log_magnitudes: np.ndarray) -> np.ndarray:
        magnitudes = np.exp(log_magnitudes).tolist()
        return merit(attempt(list(zip(finalists, magnitudes, strict=True)), "golden"))

    trials: list[Trial] = []
    total = len(directions) * len(_COARSE) + min(_FINALISTS, len(directions)) * _GOLDEN_STEPS
    with progress("Searching", total, "trial") as bar:
        coarse = attempt([(direction, m) for m in _COARSE for direction in directions], "coarse")
        scan = np.split(coarse, len(_COARSE))
        # Accuracy peaks sharply, and mostly between two points of the scan. Logits change
        # smoothly, so interpolating them shows where each peak is and how high.
        grid = np.geomspace(LOWEST, HIGHEST, 160)
        knots = np.stack([np.broadcast_to(start, scan[0].shape), *scan], 1)
        forecast = np.stack([merit(PchipInterpolator([0, *_COARSE], k)(grid)) for k in knots])
        best = np.argsort(-forecast.max(1), kind="stable")[:_FINALISTS]
        finalists, peaks = [directions[i] for i in best], grid[forecast[best].argmax(1)]
        low, high = (np.clip(peaks * x, LOWEST, HIGHEST) for x in (1 / _BRACKET, _BRACKET))
        golden_section(golden, np.log(low), np.log(high), _GOLDEN_STEPS)
    return trials
