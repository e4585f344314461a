"""Steerings: edits to the residual stream, and putting them on a model."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.hooks import RemovableHandle

from noir_lens.core.messages import NoirLensError
from noir_lens.core.result import Result
from noir_lens.engine import Edit, Keep, Trace
from noir_lens.model import Steerable, as_steerable
from noir_lens.model.signature import signature_of
from noir_lens.steering.answer_positions import AnswerFinder, AnswerPositions
from noir_lens.steering.origin import Origin
from noir_lens.tasks.prompts import Prompts
from noir_lens.tasks.task import checked_texts

_applied: WeakKeyDictionary[Any, list["Steering"]] = WeakKeyDictionary()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Steering(Result):
    """What Deep Noir's constant vectors and the relay have in common."""

    origin: Origin
    relative_norm: float
    """The edit's norm over the stream's, at the train examples' answer position (medians)."""
    temperature: float = 1.0
    """Divides the steered label logits so that their softmax is calibrated."""
    method: str
    """The name of the method that made it."""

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
        """This steering with its whole edit multiplied, so that scale 0 changes nothing."""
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

    def tokens(self, tokenizer: Any, texts: Iterable[Any]) -> list[list[int]]:
        """The prompts for new texts, built as they were for the train examples."""
        return self._encode(tokenizer, texts).tokens

    def label_ids(self, tokenizer: Any) -> list[int]:
        """The token that scores each of `classes`."""
        return list(self._encode(tokenizer, ["text"]).label_ids)

    def framed(self, prompts: Prompts) -> Prompts:
        """The prompts, divided into text and template as `apply` would divide them."""
        return prompts

    def check_fits(self, net: Steerable, strict: bool = True) -> None:
        if self in applied_to(net.model):
            raise NoirLensError(
                "This steering is applied already, and would count twice; leave its `with` block."
            )
        theirs = signature_of(net, (ours := self.origin.signature).labels)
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

    def _encode(self, tokenizer: Any, texts: Iterable[Any]) -> Prompts:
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
    """The steerings in whose `apply` the model now is."""
    return _applied.setdefault(model, [])
