"""Laying prompts end to end, with no padding and their shared start only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from noir_lens.model import Network
from noir_lens.tasks.prompts import common_start

# On a CPU, twice as many take more memory and no less time.
_TOKENS_PER_BATCH = {"cpu": 1024, "accelerator": 8192}


@dataclass(frozen=True)
class Pack:
    """A batch of prompts as one row of tokens: the shared start, then the rest of each."""

    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    shared: int
    own: Int[Tensor, "example pos"]
    """Where each prompt's tokens after the shared start are, padded on the right."""
    real: Bool[Tensor, "example pos"]
    """Which entries of `own` are not padding."""

    @classmethod
    def of(cls, prompts: Sequence[list[int]], device: torch.device) -> "Pack":
        shared = _shared_start(prompts)
        tokens = prompts[0][:shared] + [token for row in prompts for token in row[shared:]]
        lengths = torch.tensor([len(row) - shared for row in prompts])
        steps = torch.arange(int(lengths.max()))
        real = steps < lengths[:, None]
        own = (shared + (lengths.cumsum(0) - lengths)[:, None] + steps) * real
        positions = torch.cat([torch.arange(shared), (shared + steps).expand_as(real)[real]])
        return cls(
            torch.tensor(tokens, device=device),
            positions.to(device),
            shared,
            own.to(device),
            real.to(device),
        )

    @property
    def answers(self) -> Int[Tensor, " example"]:
        """Where each prompt's last token is."""
        return self.own.amax(-1)


def token_budget(device: torch.device) -> int:
    return _TOKENS_PER_BATCH["cpu" if device.type == "cpu" else "accelerator"]


def batches(prompts: Sequence[list[int]], device: torch.device) -> Iterator[list[int]]:
    """Row numbers in batches of similar length, longest first so that memory runs out early."""
    shared = _shared_start(prompts)
    # The shared start is computed once per batch, so a long one calls for larger batches.
    budget = max(token_budget(device), 8 * shared)
    batch: list[int] = []
    for row in sorted(range(len(prompts)), key=lambda row: -len(prompts[row])):
        if batch and (len(batch) + 1) * (len(prompts[batch[0]]) - shared) > budget:
            yield batch
            batch = []
        batch.append(row)
    yield batch


def _shared_start(prompts: Sequence[list[int]]) -> int:
    """How many tokens all prompts start with. Each keeps its answer position to itself."""
    return min(common_start(prompts), min(map(len, prompts)) - 1)


def plain_batch_size(net: Network, length: int) -> int:
    """How many prompts of a length an ordinary pass takes. The user's hooks may count on one."""
    return 1 if net.user_hooks() else max(1, token_budget(net.device) // length)
