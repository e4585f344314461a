"""Steerings that add the same vectors whatever the input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens import plots
from noir_lens.engine.recording import Recording
from noir_lens.model.calls import call_around_hook
from noir_lens.steering.answer_positions import AnswerPositions, Answers
from noir_lens.steering.base import Steering, Views
from noir_lens.steering.origin import Origin


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConstantSteering(Steering, tag="constant-steering"):
    """The same vectors for every input, at the answer position or at all positions."""

    vectors: dict[int, Float[Tensor, " d_model"]]
    """By the layer that each enters, one for each round, in the order that they were found."""
    positions: str = "answer"
    method: str = "deep-noir"

    @property
    def entry_layers(self) -> tuple[int, ...]:
        return tuple(self.vectors)

    @property
    def everywhere(self) -> bool:
        return self.positions == "all"

    def additions(self, views: Views | None) -> dict[int, Tensor]:
        return self.vectors

    @property
    def vector(self) -> Float[Tensor, " d_model"]:
        """What is added at `hook_name`. After several rounds, `vectors` has the others too."""
        return self.vectors[self.entry_layer]

    def fwd_hooks(
        self, answer_positions: AnswerPositions = None
    ) -> list[tuple[str, Callable[..., Tensor]]]:
        """Hooks for `run_with_hooks`. Unlike `apply`, they cannot mask padding on the left."""

        def add(vector: Tensor, stream: Tensor, hook: Any = None) -> Tensor:
            if self.everywhere:
                return stream + vector.to(stream)
            answers = Answers.of(call_around_hook(), stream, answer_positions)
            return answers.add(stream, vector.to(stream))

        return [(self._hook_name(layer), partial(add, v)) for layer, v in self.vectors.items()]

    def summary(self) -> str:
        if not self.relative_norm:
            return f"no change to {self.origin.model}."
        names = ", ".join(map(self._hook_name, self.vectors))
        where = "every position" if self.everywhere else "the answer position"
        return (
            f"adds a vector to {self.origin.model} at {names}, at {where}; "
            f"its norm is {self.relative_norm:.2f} of the stream's."
        )

    def to_frame(self) -> pd.DataFrame:
        names = [self._hook_name(layer) for layer in self.vectors]
        norms = [float(vector.norm()) for vector in self.vectors.values()]
        return pd.DataFrame({"layer": list(self.vectors), "hook": names, "norm": norms})

    def plot(self) -> Any:
        return plots.vectors({self._hook_name(n): v.numpy() for n, v in self.vectors.items()})

    def _scaled(self, scale: float) -> "Steering":
        return replace(self, vectors={layer: scale * v for layer, v in self.vectors.items()})


def constant_steering(
    recording: Recording,
    vectors: dict[int, Tensor],
    positions: str = "answer",
    method: str = "deep-noir",
) -> ConstantSteering:
    """A steering that adds these vectors. With none, it changes nothing."""
    vectors = vectors or {recording.net.n_layers: torch.zeros(recording.net.d_model)}
    sizes = [float(v.norm()) / recording.stream_norm(layer) for layer, v in vectors.items()]
    return ConstantSteering(
        origin=Origin.of(recording),
        relative_norm=float(np.linalg.norm(sizes)),
        vectors=vectors,
        positions=positions,
        method=method,
    )
