"""Steerings that add the same vectors whatever the input."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens import plots
from noir_lens.core.messages import NoirLensError, check_choice
from noir_lens.engine.recording import POSITIONS, Recording
from noir_lens.model import Steerable
from noir_lens.model.calls import call_around_hook
from noir_lens.steering.answer_positions import AnswerPositions, Answers
from noir_lens.steering.base import Steering, Views
from noir_lens.steering.origin import Origin


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConstantSteering(Steering, tag="constant-steering"):
    """The same vectors for every input, at the answer position or at all positions."""

    vectors: dict[int, Float[Tensor, " d_model"]]
    """By the layer that each enters, in the order that they were found."""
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
        """What is added at `hook_name`. If there are several, `vectors` has them all."""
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
        hooks = list(map(self._hook_name, sorted(self.vectors)))
        span = f"each of {len(hooks)} layers, from {hooks[0]} to {hooks[-1]}"
        names = span if len(hooks) > 3 else ", ".join(hooks)
        where = "every position" if self.everywhere else "the answer position"
        return (
            f"adds a vector to {self.origin.model} at {names}, at {where}; "
            f"its norm is {self.relative_norm:.2f} of the stream's."
        )

    def to_frame(self) -> pd.DataFrame:
        names = [self._hook_name(layer) for layer in self.vectors]
        norms = [float(vector.norm()) for vector in self.vectors.values()]
        return pd.DataFrame({"layer": list(self.vectors), "hook": names, "norm": norms})

    @plots.sized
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


def given_steering(net: Steerable, given: Mapping[Any, Any], positions: str) -> ConstantSteering:
    """A steering that adds a user's vectors, by layer."""
    check_choice("positions", positions, POSITIONS)
    if not (given and all(isinstance(n, Integral) and 0 <= int(n) <= net.n_layers for n in given)):
        raise NoirLensError(
            f"The layers {list(given)[:8]} will not do; use whole numbers from 0 to {net.n_layers}."
        )
    with net.without_user_hooks():
        streams = sample_streams(net)
    vectors = {int(layer): _checked(given[layer], streams.shape[-1]) for layer in sorted(given)}
    sizes = [v.norm() / streams[layer].norm(dim=-1).median() for layer, v in vectors.items()]
    return ConstantSteering(
        origin=Origin.unknown(net),
        relative_norm=float(np.linalg.norm(sizes)),
        vectors=vectors,
        positions=positions,
        method="given",
    )


def sample_streams(net: Steerable) -> Float[Tensor, "layer pos d_model"]:
    """The stream that enters each layer, and the final one, on a fixed string of common tokens."""
    streams: list[Tensor] = []
    with net.evaluating(), ExitStack() as hooks:
        for layer in range(net.n_layers + 1):
            keep = net.on_stream(layer, lambda x: streams.append(x[0].float().cpu().clone()))
            hooks.enter_context(keep)
        net.run_blocks([token % len(net.embedding) for token in range(300, 1500, 101)])
    return torch.stack(streams)


def _checked(given: Any, width: int) -> Float[Tensor, " d_model"]:
    way_out = f"give {width} finite numbers, one for each dimension of the residual stream"
    try:
        vector = torch.as_tensor(given).detach().to("cpu", torch.float32, copy=True).squeeze()
    except (RuntimeError, TypeError, ValueError):
        raise NoirLensError(f"This {type(given).__name__} is not a vector; {way_out}.") from None
    if vector.shape != (width,):
        raise NoirLensError(f"The vector has the shape {list(vector.shape)}; {way_out}.")
    if not vector.isfinite().all():
        raise NoirLensError(f"The vector holds infinities or NaNs; {way_out}.")
    return vector
