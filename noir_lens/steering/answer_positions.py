"""Finding the answer position in whatever call the user makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import isgeneratorfunction
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.model import Steerable
from noir_lens.model.calls import on_call
from noir_lens.model.steerable import shadowed

AnswerPositions = int | Sequence[int] | Tensor | None

_GENERATORS = ("generate", "generate_stream", "hf_generate")


class AnswerFinder:
    """Follows a model's calls, and knows which token of the current one is the answer's.

    That is the prompt's last real token. During `generate` it stays where the first step had it,
    and any other call that continues from a cache is taken to be past it.
    """

    def __init__(self, given: AnswerPositions = None) -> None:
        self.cached = 0
        self._given = None if given is None else torch.as_tensor(given).reshape(-1)
        self._mask: Tensor | None = None
        self._padding: tuple[Tensor, str] | None = None
        self._generating = False
        self._fixed: Tensor | None = None

    def locate(
        self, activation: Tensor
    ) -> tuple[Bool[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """Which of an activation's tokens are the answer's, and which are the prompt's."""
        batch, length = len(activation), self.cached + activation.shape[1]
        columns = torch.arange(length, device=activation.device)
        real = self._real(columns).expand(batch, length)
        answers = self._fixed
        if answers is None:
            answers = self._answers(real, columns)
            self._fixed = answers if self._generating else None
        answers = answers.to(columns.device)[:, None]
        now = slice(self.cached, None)
        return (columns == answers)[:, now], (real & (columns <= answers))[:, now]

    @contextmanager
    def following(self, net: Steerable) -> Iterator["AnswerFinder"]:
        with ExitStack() as stack:
            stack.enter_context(on_call(net, self._begin_call))
            for owner in {net.model, getattr(net.model, "original_model", net.model)}:
                for name in (name for name in _GENERATORS if hasattr(type(owner), name)):
                    generate = self._on_one_prompt(getattr(owner, name))
                    stack.enter_context(shadowed(owner, name, generate))
            if hasattr(net.model, "to_tokens"):
                stack.enter_context(shadowed(net.model, "forward", self._noting_padding(net.model)))
            yield self

    def _begin_call(self, mask: Tensor | None, cached: int) -> None:
        self._mask, self.cached = mask, cached

    def _real(self, columns: Tensor) -> Tensor:
        if self._mask is not None and self._mask.shape[1] == len(columns):
            return self._mask.to(columns.device, torch.bool)
        if self._padding is not None:
            counts, side = self._padding
            return (columns if side == "left" else columns.flip(0)) >= counts.to(columns)[:, None]
        return columns[None] >= 0

    def _answers(self, real: Tensor, columns: Tensor) -> Tensor:
        batch, length = real.shape
        if self._given is not None:
            return absolute_positions(self._given, batch, length, later=self.cached > 0)
        if self.cached and not self._generating:
            return torch.full((batch,), -1)
        return (real * columns).amax(-1)

    @contextmanager
    def _generation(self) -> Iterator[None]:
        outer, self._generating = self._generating, True
        try:
            yield
        finally:
            self._generating, self._fixed = outer, None

    def _on_one_prompt(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._generation():
                yield from generate(*args, **kwargs)

        wrapper = stream if isgeneratorfunction(generate) else self._generation()(generate)
        return wraps(generate)(wrapper)

    def _noting_padding(self, model: Any) -> Callable[..., Any]:
        """Given a list of strings, TransformerLens pads them itself and may make no mask."""
        forward = model.forward

        @wraps(forward)
        def noting(input: Any, *args: Any, **kwargs: Any) -> Any:
            # A call with `start_at_layer` passes the hook that would otherwise say this.
            self._begin_call(kwargs.get("attention_mask"), 0)
            if isinstance(input, list) and input and isinstance(input[0], str):
                lengths = torch.tensor([model.to_tokens(text).shape[1] for text in input])
                side = kwargs.get("padding_side") or model.tokenizer.padding_side
                self._padding = (lengths.max() - lengths, side)
            try:
                return forward(input, *args, **kwargs)
            finally:
                self._padding = None

        return noting


def absolute_positions(given: Tensor, batch: int, length: int, later: bool = False) -> Tensor:
    """The user's answer positions, counted from the start. `later` calls may lie past them."""
    outside = ((given >= length) | (given < -length)).any()
    if len(given) not in (1, batch) or given.is_floating_point() or (outside and not later):
        raise NoirLensError(
            f"answer_positions={given.tolist()[:8]} does not fit {batch} prompt(s) of {length} "
            "tokens; give one token index, or one for each prompt."
        )
    return torch.where(given < 0, given + length, given).expand(batch)
