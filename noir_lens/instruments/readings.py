"""A lens on the streams of some examples: all that chronometry reads at each layer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.model import Network
from noir_lens.model.kernels import fast_kernels
from noir_lens.tasks.objectives import Objective, picked, pooled

ROWS_TO_UNEMBED = 128  # more would outgrow the blocks that the allocator reuses

Reader = Callable[[Float[Tensor, "layer row d_model"]], Float[Tensor, "layer row token"]]
"""A lens: from the streams after every block to the logits of the whole vocabulary."""


class Readings(NamedTuple):
    scores: Float[Tensor, "example layer choice"]
    mass: Float[Tensor, "example layer"]
    """The answers' share of the whole vocabulary's probability."""
    ranks: Int[Tensor, "example layer"]
    """The right answer's rank in the whole vocabulary, from 1. A list has its best member's."""
    top_leads: Float[Tensor, "example layer"]
    """Where the task names no rivals, the final top token's lead over all others. Otherwise 0."""


def read_layers(
    lens: Reader, streams: Float[Tensor, "example layer d_model"], objective: Objective
) -> Readings:
    parts = []
    for rows in torch.arange(len(streams)).split(max(1, ROWS_TO_UNEMBED // streams.shape[1])):
        own, logits = objective.take(rows.tolist()), lens(streams[rows].transpose(0, 1))
        scores = own.scores(logits[..., list(own.needed)] if own.needed else logits)
        best = picked(logits, own.right_answers()).amax(-1, keepdim=True)
        mass = pooled(logits.log_softmax(-1), own.answers()).exp()
        leads = torch.zeros_like(mass)
        if own.needed is None:
            top = logits[-1:].argmax(-1, keepdim=True).expand(len(logits), -1, -1)
            leads = logits.gather(-1, top)[..., 0] - logits.scatter(-1, top, -torch.inf).amax(-1)
        ranks = 1 + logits.gt_(best).sum(-1).long()  # counting floats is several times faster
        parts.append((scores, mass, ranks, leads))
    return Readings(
        *(torch.cat(part, 1).transpose(0, 1).contiguous() for part in zip(*parts, strict=True))
    )


def streams_of(net: Network, tokens: Sequence[int]) -> Float[Tensor, "layer pos d_model"]:
    """The stream after each block in an ordinary call, in which the user's hooks take part."""
    streams: list[Tensor] = []

    def read(stream: Tensor) -> None:
        streams.append(stream[0].to("cpu", torch.float32, copy=True))

    with ExitStack() as hooks, fast_kernels(net.device):
        for layer in range(net.n_layers):
            hooks.enter_context(net.on_resid_post(layer, read))
        net.run_blocks(tokens)
    if not (stacked := torch.stack(streams)).isfinite().all():
        raise NoirLensError(f"{net.name} overflows on this text; load it in float32.")
    return stacked
