"""Phase 3: the difference of the class means, kept to what the chosen heads can write."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.storage import Saved
from noir_lens.engine.recording import Recording
from noir_lens.instruments.direct import Writes

MASKS = ("heads", "slices", "none")
_MOST_CONTRASTS = 4


@dataclass(frozen=True, eq=False)
class Direction(Saved, tag="direction"):
    """A unit vector in the stream after `layer`: towards `label`, or away if `sign` is -1."""

    layer: int
    heads: tuple[int, ...]
    label: str
    sign: int
    unit: Float[Tensor, " d_model"]


def masked_directions(
    recording: Recording,
    head_sets: Mapping[int, Sequence[tuple[int, ...]]],
    mask: str,
    logits: Float[np.ndarray, "example label"],
    weights: Float[np.ndarray, " example"],
) -> list[Direction]:
    """A direction for each layer, set of heads, contrast between classes, and sign."""
    net, sample, directions = recording.net, recording.sample, []
    for layer, sets in head_sets.items():
        with torch.no_grad():
            writes = Writes.of(net, layer, sample.z[:, layer]).weights
        for label, contrast in _contrasts(logits, recording.sample_targets, weights):
            difference = contrast @ sample.resid[:, layer].double()
            for heads in [tuple(range(net.n_heads))] if mask == "none" else dict.fromkeys(sets):
                masked = _masked(difference, heads, writes, mask)
                if masked.norm() > 1e-6 * difference.norm():
                    unit, name = (masked / masked.norm()).float(), recording.task.classes[label]
                    directions += [Direction(layer, heads, name, s, s * unit) for s in (1, -1)]
    return directions


def _contrasts(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[int, Tensor]]:
    """Weights that give one class's mean less the others', for the most biased classes.

    Completions have no classes, so the half with the higher margins is set against the other.
    """
    if len(set(targets)) == 1:
        margins = stats.margins(logits, targets, stats.counters(logits, targets))
        targets = (margins > np.median(margins[weights > 0])).astype(np.int64)
        if not (weights * targets).any():
            return
    by_bias = np.argsort(-np.abs(stats.mean_logits(logits, targets)), kind="stable")
    present = by_bias[np.isin(by_bias, targets[weights > 0])]
    for label in [1] if len(by_bias) == 2 else present[:_MOST_CONTRASTS].tolist():
        inside, outside = weights * (targets == label), weights * (targets != label)
        yield label, torch.from_numpy(inside / inside.sum() - outside / outside.sum())


def _masked(
    vector: Float[Tensor, " d_model"],
    heads: tuple[int, ...],
    writes: Float[Tensor, "head d_head d_model"],
    mask: str,
) -> Float[Tensor, " d_model"]:
    if mask == "heads":
        rows = writes[list(heads)].flatten(0, 1).double()
        return rows.T @ (torch.linalg.pinv(rows @ rows.T, 1e-10, hermitian=True) @ (rows @ vector))
    if mask == "slices":
        owners = torch.arange(len(vector)) // (len(vector) // len(writes))
        return vector * torch.isin(owners, torch.tensor(heads))
    return vector
