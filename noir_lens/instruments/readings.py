"""The logit lens on the streams of some examples: all that chronometry reads at each layer."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.model import Network
from noir_lens.tasks.objectives import Objective, picked, pooled

ROWS_TO_UNEMBED = 128  # more would outgrow the blocks that the allocator reuses


class Readings(NamedTuple):
    scores: Float[Tensor, "example layer choice"]
    mass: Float[Tensor, "example layer"]
    """The answers' share of the whole vocabulary's probability."""
    ranks: Int[Tensor, "example layer"]
    """The right answer's rank in the whole vocabulary, from 1. A list has its best member's."""


def read_layers(
    net: Network, streams: Float[Tensor, "example layer d_model"], objective: Objective
) -> Readings:
    parts = []
    for rows in torch.arange(len(streams)).split(max(1, ROWS_TO_UNEMBED // streams.shape[1])):
        own, logits = objective.take(rows.tolist()), net.logits(streams[rows].transpose(0, 1))
        scores = own.scores(logits[..., list(own.needed)] if own.needed else logits)
        best = picked(logits, own.right_answers()).amax(-1, keepdim=True)
        mass = pooled(logits.log_softmax(-1), own.answers()).exp()
        parts.append((scores, mass, 1 + (logits > best).count_nonzero(-1)))
    return Readings(
        *(torch.cat(part, 1).transpose(0, 1).contiguous() for part in zip(*parts, strict=True))
    )
