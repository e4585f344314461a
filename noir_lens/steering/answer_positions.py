"""Finding the answer position in whatever call the user makes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.model.calls import Call, is_plain_mask

AnswerPositions = int | Sequence[int] | Tensor | None


@dataclass(frozen=True)
class Answers:
    """Where the prompts of a call are, counted from the start of what is cached."""

    positions: Int[Tensor, " batch"]
    prompts: Bool[Tensor, "batch pos"]
    """The real tokens, up to the answer position."""

    @classmethod
    def of(cls, call: Call, activation: Tensor, given: AnswerPositions) -> "Answers":
        """At each prompt's last real token, unless positions are given.

        A call that continues from a cache, outside `generate`, is taken to be past that token.
        """
        batch, length = len(activation), call.length or call.cached + activation.shape[1]
        continues = call.cached > 0 and not call.generating
        if call.generating:
            call.length = length
        if call.doubt and given is None:
            raise NoirLensError(
                f"{call.doubt}, so the answer position is not known; "
                "pass one prompt a row with its attention_mask, or give answer_positions."
            )
        columns, real = torch.arange(length), _real(None if continues else call.mask, length)
        if given is not None:
            rows = (1, batch, len(real)) if call.generating else (1, batch)
            positions = _absolute(torch.as_tensor(given).reshape(-1).cpu(), rows, length, continues)
            positions = _each(positions, batch) + _each(torch.as_tensor(call.moved).ravel(), batch)
        elif continues or call.generating:
            positions = torch.full((batch,), -1 if continues else length - 1)
        else:
            positions = _each((real * columns).amax(-1), batch)
        last = positions[:, None]
        return cls(positions, (_each(real, batch) & (columns < last)) | (columns == last))

    def among(self, start: int, count: int) -> Int[Tensor, " row"]:
        """The rows whose answer position is one of `count` tokens from `start`."""
        return ((self.positions >= start) & (self.positions < start + count)).nonzero()[:, 0]

    def add(
        self, stream: Float[Tensor, "batch pos d_model"], addition: Tensor, start: int = 0
    ) -> Float[Tensor, "batch pos d_model"]:
        """The stream with an addition, for all rows or one for each, at the answer positions."""
        rows, edited = self.among(start, stream.shape[1]), stream.clone()
        edited[rows, self.positions[rows] - start] += addition.expand(len(stream), -1)[rows]
        return edited


def _real(mask: object, length: int) -> Bool[Tensor, "batch pos"]:
    if mask is None:
        return torch.ones(1, length, dtype=torch.bool)
    if not (is_plain_mask(mask) and mask.shape[1] >= length):
        raise NoirLensError(
            "Steering finds the answer position from a [batch, position] attention mask; "
            "pass one that covers the prompt."
        )
    return mask[:, -length:].to("cpu", torch.bool)


def _each(values: Tensor, batch: int) -> Tensor:
    """One for each row, from one for all or one for each prompt, whose beams lie together."""
    return values if len(values) == batch else values.repeat_interleave(batch // len(values), 0)


def _absolute(given: Tensor, rows: Sequence[int], length: int, later: bool) -> Tensor:
    """The user's answer positions, counted from the start. `later` calls may lie past them."""
    outside = ((given >= length) | (given < -length)).any()
    if len(given) not in rows or given.is_floating_point() or (outside and not later):
        raise NoirLensError(
            f"answer_positions={given.tolist()[:8]} does not fit {rows[-1]} prompt(s) of {length} "
            "tokens; give one token index, or one for each prompt."
        )
    return torch.where(given < 0, given + length, given).long()
