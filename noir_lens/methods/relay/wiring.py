"""The relay as a steering: read from the heads and write to the stream, in one forward pass."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from noir_lens import plots
from noir_lens.methods.relay.lift import Gate
from noir_lens.methods.relay.reader import Reader
from noir_lens.steering.base import Reads, Steering, Views
from noir_lens.tasks.veil import Veil


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RelaySteering(Steering, tag="relay-steering"):
    """Adds `(strength * score - bias) @ directions` at the answer position, in the same pass.

    On the prompts that the `gate` knows as the task's, it also adds the `lift`.
    """

    reader: Reader
    frame: tuple[int, int]
    directions: Float[Tensor, "label d_model"]
    bias: Float[Tensor, " label"]
    strength: float
    """In logits."""
    method: str = "relay"
    gate: Gate | None = None
    lift: Float[Tensor, " d_model"] | None = None
    """Raises the labels above all other tokens, so that the model says the one that is chosen."""
    veil: Veil | None = None
    """In a hardened relay, hides the labels' names wherever the text of a prompt has them."""

    @property
    def entry_layers(self) -> tuple[int, ...]:
        return (self.origin.signature.shape[0] - 1,)

    @property
    def reads(self) -> Reads:
        layers = {layer for layer, _ in self.heads}
        layers.update(self.gate.layers.ravel().tolist() if self.gate else ())
        return Reads(tuple(sorted(layers)), self.frame)

    def additions(self, views: Views | None) -> dict[int, Tensor]:
        assert views is not None
        write = (self.strength * self.reader.score(views) - self.bias) @ self.directions
        if self.gate and self.lift is not None:
            write = write + self.gate.opening(views) * self.lift
        return {self.entry_layer: write}

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read for the answer, best first."""
        return self.reader.heads

    def summary(self) -> str:
        if not (self.strength or self.bias.any()):
            return f"no change to {self.origin.model}."
        return (
            f"reads {len(self.heads)} heads of {self.origin.model} and "
            f"writes at {self.hook_name}; its norm is {self.relative_norm:.2f} of the stream's."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per read, best first: where it is, its weight, and its own leave-one-out error."""
        return self.reader.to_frame()

    @plots.sized
    def plot(self) -> Any:
        return plots.relay_reads(self.to_frame(), *self.origin.signature.shape[:2])

    def _scaled(self, scale: float) -> "Steering":
        lift = None if self.lift is None else scale * self.lift
        strength, bias = scale * self.strength, scale * self.bias
        return replace(
            self, strength=strength, bias=bias, lift=lift, veil=self.veil if scale else None
        )
