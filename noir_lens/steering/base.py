"""Steerings: edits to the residual stream, and putting them on a model."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.core.result import Result
from noir_lens.engine import Edit, Keep, Trace
from noir_lens.model import Steerable, as_steerable
from noir_lens.model.scopes import own_pass, root_of
from noir_lens.model.signature import signature_of
from noir_lens.steering.answer_positions import AnswerPositions
from noir_lens.steering.application import Application, entered_here, in_force
from noir_lens.steering.origin import Origin
from noir_lens.tasks.prompts import Prompts
from noir_lens.tasks.task import checked_texts
from noir_lens.tasks.veil import Veil

Views = Float[Tensor, "example view layer head d_head"]


class Reads(NamedTuple):
    """The heads that a steering reads, each averaged over a prompt in the ways of `VIEWS`."""

    layers: tuple[int, ...]
    """All are below the layers that it edits."""
    frame: tuple[int, int]
    """How many tokens of the template come before the text, and how many after."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Result):
    """An edit to the residual stream, written as what it adds given what it reads.

    A subclass gives `entry_layers`, `additions` and `_scaled`, and `reads` if it has any. `edit`,
    for replay, and `apply`, for a live model, supply the reads.
    """

    origin: Origin
    relative_norm: float
    """The edit's norm over the stream's, at the train examples' answer position (medians)."""
    temperature: float = 1.0
    """Divides the steered label logits so that their softmax is calibrated."""
    method: str
    """The name of the method that made it."""

    @staticmethod
    def from_vector(
        model: Any, vector: Any, *, layer: int | None = None, positions: str = "all"
    ) -> "Steering":
        """A steering that adds a vector of your own. No score of it is called held-out, since the
        texts behind the vector are not known.

        Args:
            model: A TransformerLens or Hugging Face model.
            vector: A tensor, array or list as wide as the residual stream, which is added as it
                is. For several layers, give `{layer: vector}` and no `layer`.
            layer: The vector enters at `blocks.{layer}.hook_resid_pre`. The number of layers
                means the stream after the last block.
            positions: "all", or "answer" for each prompt's last token alone.
        """
        from noir_lens.steering.constant import given_steering  # which subclasses this

        if isinstance(vector, Mapping) == (layer is not None):
            raise NoirLensError("Give one vector and its layer=, or {layer: vector} and no layer=.")
        vectors = vector if layer is None else {layer: vector}
        return given_steering(as_steerable(model), vectors, positions)

    @property
    @abstractmethod
    def entry_layers(self) -> tuple[int, ...]:
        """The layers whose input is edited; the number of layers means the final stream."""

    @property
    def reads(self) -> Reads | None:
        return None

    @property
    def veil(self) -> Veil | None:
        """What hides words of a prompt from the model. Only a steering that reads can have one."""
        return None

    @property
    def everywhere(self) -> bool:
        """Whether every position is edited. Only a steering that reads nothing can do so."""
        return False

    @abstractmethod
    def additions(self, views: Views | None) -> dict[int, Tensor]:
        """What is added at each of `entry_layers`: one vector, or one for each example.

        `views` is in float32 on the CPU. It holds the layers of `reads`; the others may be zero.
        """

    @property
    def entry_layer(self) -> int:
        return self.entry_layers[0]

    @property
    def keep(self) -> Keep:
        """What a trace must have kept for `edit` to be replayed on it."""
        return Keep(
            heads=bool(self.reads), replay_from=min(self.entry_layers), everywhere=self.everywhere
        )

    def edit(self, trace: Trace) -> Edit:
        """What this steering does to the prompts of an unsteered trace."""
        return Edit(self.additions(trace.views if self.reads else None), everywhere=self.everywhere)

    def scaled(self, scale: float) -> "Steering":
        """This steering with its whole edit multiplied, so that scale 0 changes nothing."""
        if not np.isfinite(scale):
            raise NoirLensError(f"scale={scale} will not do; use a finite number.")
        return replace(self._scaled(scale), relative_norm=abs(scale) * self.relative_norm)

    @abstractmethod
    def _scaled(self, scale: float) -> "Steering":
        """The same, with `relative_norm` left as it is."""

    @property
    def hook_name(self) -> str:
        return self._hook_name(self.entry_layer)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.origin.format.classes

    @contextmanager
    def apply(
        self, model: Any, *, answer_positions: AnswerPositions = None, strict: bool = True
    ) -> Iterator[Any]:
        """Steer every call and `generate` of a model, TransformerLens or plain Hugging Face.

        Args:
            model: The model that the steering was found on.
            answer_positions: The token to edit: one index, or one for each prompt. By default it
                is each prompt's last real token.
            strict: False allows other weights of the same shape.
        """
        inner = getattr(model, "_orig_mod", model)  # of what torch.compile returns
        self._check_not_among([one.steering for one in entered_here(root_of(inner))])
        net = as_steerable(inner)
        self._check_model(net, strict)
        with Application(self, net, answer_positions).running():
            yield model

    def tokens(self, tokenizer: Any, texts: Iterable[Any]) -> list[list[int]]:
        """The prompts for new texts, built as they were for the train examples."""
        return self._encode(tokenizer, texts).tokens

    def label_ids(self, tokenizer: Any) -> list[int]:
        """The token that scores each of `classes`."""
        blank = dict.fromkeys(self.origin.format.fields, "text")
        return list(self._encode(tokenizer, [blank]).objective.candidates)

    def framed(self, prompts: Prompts) -> Prompts:
        """The prompts, divided into text and template as `apply` would divide them."""
        return replace(prompts, frame=self.reads.frame) if self.reads else prompts

    def shown(self, prompts: Prompts) -> Prompts:
        """The prompts as the model gets them under `apply`: framed, and veiled if hardened."""
        return self.framed(self.veil.over_all(prompts) if self.veil else prompts)

    def check_fits(self, net: Steerable, strict: bool = True) -> None:
        self._check_not_among(applied_to(net.model))
        self._check_model(net, strict)

    def check_has_labels(self) -> None:
        if not (self.classes or self.origin.knows_train):
            raise NoirLensError(
                "A steering that was made from a vector has no labels or template; use it with "
                "apply, or with evaluate on a task."
            )

    def _check_not_among(self, applied: Sequence["Steering"]) -> None:
        if any(_same(self, other) for other in applied):
            raise NoirLensError(
                "This steering is applied already, and would count twice; leave its `with` block."
            )

    def _check_model(self, net: Steerable, strict: bool) -> None:
        theirs = signature_of(net, (ours := self.origin.signature).labels)
        found = f"This steering was found on {self.origin.model}, and this model, {net.name},"
        if ours.shape != theirs.shape:
            raise NoirLensError(f"{found} has another shape; run discover on it.")
        if strict and not ours.same_weights(theirs):
            raise NoirLensError(
                f"{found} has other weights (another checkpoint, a fine-tune or a quantisation); "
                "run discover on it, or pass strict=False to transfer on purpose."
            )
        if strict and self.reads and not ours.same_heads(theirs):
            raise NoirLensError(
                f"{found} has its weights processed or rounded differently, which shifts the "
                "hook_z that the relay reads; load it as before, or run discover on it."
            )

    def _encode(self, tokenizer: Any, texts: Iterable[Any]) -> Prompts:
        self.check_has_labels()
        tokenizer = tokenizer.tokenizer if hasattr(tokenizer, "cfg") else tokenizer  # or its model
        return self.origin.format.encode(tokenizer, checked_texts(texts))

    def _hook_name(self, layer: int) -> str:
        if layer == self.origin.signature.shape[0]:
            return f"blocks.{layer - 1}.hook_resid_post"
        return f"blocks.{layer}.hook_resid_pre"


@runtime_checkable
class HoldsSteering(Protocol):
    """A result, such as a discovery, that will do wherever a steering is expected."""

    @property
    def steering(self) -> Steering: ...


def steering_of(found: Any) -> Steering:
    """The steering itself, or that of what `discover` returned."""
    steering = getattr(found, "steering", found)
    if not isinstance(steering, Steering):
        raise NoirLensError(
            f"Expected a steering, not this {type(found).__name__}; give one that discover found."
        )
    return steering


def applied_to(model: Any) -> list[Steering]:
    """The steerings whose `apply` steers the passes that noir-lens would run here."""
    with own_pass(model):
        return [one.steering for one in in_force(root_of(model))]


def _same(ours: Any, theirs: Any) -> bool:
    """Whether two steerings, or parts of them, hold the same values, wherever they were found."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if is_dataclass(ours) and type(ours) is type(theirs):
        names = [field.name for field in fields(ours) if field.name != "origin"]
        return all(_same(getattr(ours, name), getattr(theirs, name)) for name in names)
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return torch.equal(ours.cpu(), theirs.cpu())
    return np.array_equal(ours, theirs)
