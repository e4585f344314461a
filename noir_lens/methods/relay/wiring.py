"""The relay as a steering: read from the heads and write to the stream, in one forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from noir_lens import plots
from noir_lens.core.messages import NoirLensError
from noir_lens.engine import VIEWS, Edit, Trace, view_weights
from noir_lens.methods.relay.reader import Reader
from noir_lens.model import Steerable
from noir_lens.steering.answer_positions import AnswerFinder
from noir_lens.steering.base import Steering
from noir_lens.tasks.prompts import Prompts


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RelaySteering(Steering, tag="relay-steering"):
    """Adds `(magnitude * score - bias) @ directions` at the answer position, in the same pass."""

    reader: Reader
    frame: tuple[int, int]
    directions: Float[Tensor, "label d_model"]
    bias: Float[Tensor, " label"]
    magnitude: float
    """In logits."""
    method: str = "relay"

    reads_heads = True

    @property
    def layer(self) -> int:
        return self.origin.signature.shape[0] - 1

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read, best first."""
        return list(dict.fromkeys(map(tuple, self.reader.places[:, 1:].tolist())))

    def framed(self, prompts: Prompts) -> Prompts:
        return replace(prompts, frame=self.frame)

    def edit(self, trace: Trace) -> Edit:
        return Edit({self.layer: self._write(self.reader.score(trace.views))})

    def summary(self) -> str:
        if not (self.magnitude or self.bias.any()):
            return f"no change to {self.origin.model}."
        return (
            f"reads {len(self.heads)} heads of {self.origin.model} and "
            f"writes at {self.hook_name}; its norm is {self.relative_norm:.2f} of the stream's."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per read, best first: where it is, its weight, and its own leave-one-out error."""
        return self.reader.to_frame()

    def plot(self) -> Any:
        return plots.relay_reads(self.to_frame(), *self.origin.signature.shape[:2])

    def _scaled(self, scale: float) -> "Steering":
        return replace(self, magnitude=scale * self.magnitude, bias=scale * self.bias)

    def _write(self, score: Float[Tensor, "example label"]) -> Float[Tensor, "example d_model"]:
        return (self.magnitude * score - self.bias.to(score)) @ self.directions.to(score)

    def _hook(self, net: Steerable, finder: AnswerFinder) -> Iterator[RemovableHandle]:
        reads: dict[int, Tensor] = {}
        matrices = self.reader.by_layer(net.n_heads)

        def read(layer: int, z: Tensor) -> None:
            matrices[layer] = matrices[layer].to(z.device)
            reads[layer] = z.flatten(2).float() @ matrices[layer]

        def write(stream: Tensor) -> Tensor | None:
            answer, prompt = finder.locate(stream)
            parts = [reads.pop(layer).to(stream.device) for layer in list(reads)]
            if finder.cached and not answer.any():
                return None
            if finder.cached or len(parts) < len(matrices):
                raise NoirLensError(
                    "The relay reads the whole prompt at many layers, and this call skips tokens "
                    "or layers; pass the prompt in one piece, from the first layer."
                )
            total = torch.stack(parts).sum(0)
            total = total.unflatten(-1, (len(VIEWS), -1)).masked_fill(~prompt[..., None, None], 0)
            pooled = (view_weights(prompt, self.frame).mT[..., None] * total).sum((1, 2))
            addition = self._write(self.reader.finish(pooled)).to(stream)
            return torch.addcmul(stream, answer[..., None].to(stream), addition[:, None])

        for layer in matrices:
            yield net.on_z(layer, partial(read, layer))
        yield net.on_stream(self.layer, write)
