"""Steerings: edits to the residual stream, and putting them on a model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from noir_lens import plots
from noir_lens.answer_positions import AnswerFinder, AnswerPositions
from noir_lens.engine import Edit, Keep, Trace
from noir_lens.messages import NoirLensError, listing, notify
from noir_lens.model import Steerable, as_steerable
from noir_lens.model.signature import Signature, signature_of
from noir_lens.prompts import PromptFormat, Prompts
from noir_lens.recording import Recording
from noir_lens.result import Result
from noir_lens.storage import Saved
from noir_lens.task import Task, checked_texts, digests

_applied: WeakKeyDictionary[Any, list["Steering"]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Origin(Saved):
    """What a steering was fitted on."""

    model: str
    signature: Signature
    task: str
    format: PromptFormat
    seed: int
    train_digests: Int[np.ndarray, " example"]
    """Hashes of the train texts, so that a score on them is never taken for a held-out one."""

    @classmethod
    def of(cls, recording: Recording) -> "Origin":
        net, task = recording.net, recording.train
        prompt_format = task.format.for_model(net.model)
        train = digests(task.texts)
        return cls(net.name, signature_of(net), task.name, prompt_format, recording.seed, train)

    def seen(self, task: Task) -> Bool[np.ndarray, " example"]:
        """Which of a task's texts were train examples."""
        return np.isin(digests(task.texts), self.train_digests)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Result):
    """What Deep Noir's constant vectors and the relay have in common."""

    origin: Origin
    relative_norm: float
    """The edit's norm over the stream's, at the train examples' answer position (medians)."""
    temperature: float = 1.0
    """Divides the steered label logits so that their softmax is calibrated."""

    method: ClassVar[str]
    reads_heads: ClassVar[bool] = False

    @property
    @abstractmethod
    def layer(self) -> int:
        """The layer whose input is edited; the number of layers means the final stream."""

    @property
    def keep(self) -> Keep:
        """What a trace must have kept for `edit` to be replayed on it."""
        return Keep(heads=self.reads_heads, replay_from=self.layer)

    @abstractmethod
    def edit(self, trace: Trace) -> Edit:
        """What this steering does to the prompts of an unsteered trace."""

    def scaled(self, scale: float) -> "Steering":
        """This steering at a multiple of its magnitude."""
        if not np.isfinite(scale):
            raise NoirLensError(f"scale={scale} will not do; use a finite number.")
        return replace(self._scaled(scale), relative_norm=abs(scale) * self.relative_norm)

    @abstractmethod
    def _scaled(self, scale: float) -> "Steering":
        """The same, with `relative_norm` left as it is."""

    @abstractmethod
    def _hook(self, net: Steerable, finder: AnswerFinder) -> Iterator[RemovableHandle]:
        """Put hooks on a model that do what `edit` describes."""

    @property
    def hook_name(self) -> str:
        return self._hook_name(self.layer)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.origin.format.classes

    @contextmanager
    def apply(
        self, model: Any, *, answer_positions: AnswerPositions = None, strict: bool = True
    ) -> Iterator[Any]:
        """Steer every call and `generate` of a model, TransformerLens or plain Hugging Face.

        The answer position is each prompt's last real token by the call's attention mask, unless
        `answer_positions` says otherwise. `strict=False` allows other weights of the same shape.
        """
        net = as_steerable(model)
        self.check_fits(net, strict)
        with AnswerFinder(answer_positions).following(net) as finder, ExitStack() as hooks:
            for handle in self._hook(net, finder):
                hooks.enter_context(handle)
            applied_to(model).append(self)
            hooks.callback(applied_to(model).remove, self)
            yield model

    def tokens(self, tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
        """The prompts for new texts, built as they were for the train examples."""
        return self._encode(tokenizer, texts).tokens

    def label_ids(self, tokenizer: Any) -> list[int]:
        """The token that scores each of `classes`."""
        return list(self._encode(tokenizer, ["text"]).label_ids)

    def formatted(self, task: Task) -> Task:
        """The task, in this steering's prompt format wherever it has left a choice open."""
        fitted = self.origin.format
        if not set(task.classes) <= set(fitted.classes):
            raise NoirLensError(
                f"The steering answers {listing(fitted.classes)}, but the data has "
                f"{listing(task.classes)}; rename the labels with a label map."
            )
        own = task.format.options() | {"classes": None}
        chosen = {name: value for name, value in own.items() if value is not None}
        if differing := [name for name, value in chosen.items() if value != getattr(fitted, name)]:
            notify(f"The task's {listing(differing)} is not what the steering was fitted with.")
        return task.in_format(replace(fitted, **chosen))

    def framed(self, prompts: Prompts) -> Prompts:
        """The prompts, divided into text and template as `apply` would divide them."""
        return prompts

    def check_fits(self, net: Steerable, strict: bool = True) -> None:
        if self in applied_to(net.model):
            raise NoirLensError(
                "This steering is applied already, and would count twice; leave its `with` block."
            )
        ours, theirs = self.origin.signature, signature_of(net)
        found = f"This steering was found on {self.origin.model}, and this model, {net.name},"
        if ours.shape != theirs.shape:
            raise NoirLensError(f"{found} has another shape; run discover on it.")
        if strict and not ours.same_weights(theirs):
            raise NoirLensError(
                f"{found} has other weights (another checkpoint, a fine-tune or a quantisation); "
                "run discover on it, or pass strict=False to transfer on purpose."
            )
        if strict and self.reads_heads and not ours.same_heads(theirs):
            raise NoirLensError(
                f"{found} has its weights processed or rounded differently, which shifts the "
                "hook_z that the relay reads; load it as before, or run discover on it."
            )

    def _encode(self, tokenizer: Any, texts: Sequence[str]) -> Prompts:
        tokenizer = tokenizer.tokenizer if hasattr(tokenizer, "cfg") else tokenizer  # or its model
        return self.origin.format.encode(tokenizer, checked_texts(texts))

    def _hook_name(self, layer: int) -> str:
        if layer == self.origin.signature.shape[0]:
            return f"blocks.{layer - 1}.hook_resid_post"
        return f"blocks.{layer}.hook_resid_pre"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ConstantSteering(Steering):
    """The same vectors for every input, at the answer position or at all positions."""

    vectors: dict[int, Float[Tensor, " d_model"]]
    """By the layer that each enters, one for each round, in the order that they were found."""
    positions: str = "answer"

    method = "deep-noir"

    @property
    def layer(self) -> int:
        return next(iter(self.vectors))

    @property
    def vector(self) -> Float[Tensor, " d_model"]:
        """What is added at `hook_name`. After several rounds, `vectors` has the others too."""
        return self.vectors[self.layer]

    @property
    def keep(self) -> Keep:
        return Keep(replay_from=min(self.vectors), everywhere=self.positions == "all")

    def edit(self, trace: Trace) -> Edit:
        return Edit(self.vectors, everywhere=self.positions == "all")

    def fwd_hooks(
        self, answer_positions: AnswerPositions = None
    ) -> list[tuple[str, Callable[..., Tensor]]]:
        """Hooks for `run_with_hooks`. They see no mask, so the answer is the last position."""
        finder = AnswerFinder(answer_positions)
        return [
            (self._hook_name(layer), partial(self._add, vector, finder))
            for layer, vector in self.vectors.items()
        ]

    def summary(self) -> str:
        if not self.relative_norm:
            return f"no change to {self.origin.model}."
        names = ", ".join(map(self._hook_name, self.vectors))
        where = "every position" if self.positions == "all" else "the answer position"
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

    def _hook(self, net: Steerable, finder: AnswerFinder) -> Iterator[RemovableHandle]:
        for layer, vector in self.vectors.items():
            yield net.on_stream(layer, partial(self._add, vector, finder))

    def _add(
        self, vector: Tensor, finder: AnswerFinder, stream: Tensor, hook: Any = None
    ) -> Tensor:
        if self.positions == "all":
            return stream + vector.to(stream)
        answer, _ = finder.locate(stream)
        return stream + answer[..., None] * vector.to(stream)


def steering_of(found: Any) -> Steering:
    """The steering itself, or that of what `discover` returned."""
    steering = getattr(found, "steering", found)
    if not isinstance(steering, Steering):
        raise NoirLensError(
            f"Expected a steering, not this {type(found).__name__}; give one that discover found."
        )
    return steering


def applied_to(model: Any) -> list[Steering]:
    """The steerings in whose `apply` the model now is."""
    return _applied.setdefault(model, [])


def constant_steering(
    recording: Recording, vectors: dict[int, Tensor], positions: str = "answer"
) -> ConstantSteering:
    """A steering that adds these vectors. With none, it changes nothing."""
    vectors = vectors or {recording.net.n_layers: torch.zeros(recording.net.d_model)}
    sizes = [float(v.norm()) / recording.stream_norm(layer) for layer, v in vectors.items()]
    return ConstantSteering(
        origin=Origin.of(recording),
        relative_norm=float(np.linalg.norm(sizes)),
        vectors=vectors,
        positions=positions,
    )
