"""A steering on a live model: the hooks that supply its reads and add its edit."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.engine import view_weights
from noir_lens.model import Steerable
from noir_lens.model.calls import Call, Calls, following
from noir_lens.model.scopes import in_own_pass, root_of, scoped
from noir_lens.steering.answer_positions import AnswerPositions, Answers
from noir_lens.tasks.veil import Veil

if TYPE_CHECKING:
    from noir_lens.steering.base import Steering

_open: list["Application"] = []
_entered: ContextVar[tuple["Application", ...]] = ContextVar("entered", default=())


@dataclass
class _Progress:
    """How far one steering has come with one call."""

    answers: Answers
    weights: Float[Tensor, "batch view pos"] | None = None
    views: dict[int, Float[Tensor, "batch view head_d_head"]] = field(default_factory=dict)
    tokens_read: dict[int, int] = field(default_factory=dict)


class Application:
    """One `with steering.apply(model)` block."""

    def __init__(self, steering: "Steering", net: Steerable, given: AnswerPositions) -> None:
        self.steering, self.net, self.given = steering, net, given
        self.root, self.reads = root_of(net.model), steering.reads
        self.outer, self.thread = entered_here(self.root), threading.current_thread()
        self._has_seen_a_prompt = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            calls = stack.enter_context(following(self.net, partial(_is_steered, self.root)))
            with scoped(lambda: self in in_force(self.root)):
                if veil := self.steering.veil:
                    for handle in self.net.on_tokens(partial(self._hide, calls, veil)):
                        stack.enter_context(handle)
                for layer in self.reads.layers if self.reads else ():
                    stack.enter_context(self.net.on_z(layer, partial(self._read, calls, layer)))
                for layer in self.steering.entry_layers:
                    write = partial(self._write, calls, layer)
                    stack.enter_context(self.net.on_stream(layer, write))
            _open.append(self)
            _entered.set((*_entered.get(), self))
            try:
                yield
            finally:
                _open.remove(self)
                _entered.set(tuple(one for one in _entered.get() if one in _open))

    def _progress(self, call: Call, activation: Tensor) -> _Progress:
        self._has_seen_a_prompt |= call.generating or not call.cached
        if self.given is None and not self._has_seen_a_prompt:
            raise NoirLensError(
                "This call continues from a cache that was filled outside `apply`, so the answer "
                "position is not known; give answer_positions, or pass the whole prompt."
            )
        key = (self, len(activation), call.generating or activation.shape[1])
        if key not in call.notes:
            call.notes[key] = _Progress(Answers.of(call, activation, self.given))
        return call.notes[key]

    def _hide(self, calls: Calls, veil: Veil, tokens: Tensor) -> Tensor:
        calls.latest.notes[veil] = True
        rows = tokens.reshape(-1, tokens.shape[-1]).tolist()
        return tokens.new_tensor([veil.over(row) for row in rows]).view(tokens.shape)

    def _read(self, calls: Calls, layer: int, z: Tensor) -> None:
        """Add this pass's tokens to the averages of a layer's heads."""
        call, start = calls.latest, calls.latest.cached
        progress = self._progress(call, z)
        follows_on = start in (0, progress.tokens_read.get(layer))
        prompts = progress.answers.prompts[:, start : start + z.shape[1]]
        if not (follows_on and prompts.shape[1] and layer >= call.first_layer):
            return
        if self.steering.veil and (start or self.steering.veil not in call.notes):
            raise NoirLensError(
                "A hardened relay hides the labels' names in a text, and cannot find them in "
                "embeddings or in part of a prompt; pass the prompt's tokens, in one piece."
            )
        if progress.weights is None:
            assert self.reads
            progress.weights = view_weights(progress.answers.prompts, self.reads.frame)
        end = start + prompts.shape[1]
        heads = z[:, : end - start].flatten(2).float()
        if not prompts.all():  # padding may hold NaNs
            heads = heads.masked_fill(~prompts[..., None].to(z.device), 0)
        views = progress.weights[..., start:end].to(z.device) @ heads
        progress.views[layer] = views + progress.views[layer] if start else views
        progress.tokens_read[layer] = end

    def _write(self, calls: Calls, layer: int, stream: Tensor) -> Tensor | None:
        if self.steering.everywhere:
            return stream + self.steering.additions(None)[layer].to(stream)
        call = calls.latest
        progress = self._progress(call, stream)
        if not len(progress.answers.among(call.cached, stream.shape[1])):
            return None
        addition = self.steering.additions(self._views(progress))[layer]
        return progress.answers.add(stream, addition.to(stream), call.cached)

    def _views(self, progress: _Progress) -> Float[Tensor, "batch view layer head d_head"] | None:
        if not self.reads:
            return None
        if len(progress.views) < len(self.reads.layers):
            raise NoirLensError(
                "This steering reads the whole prompt at many layers, and this call skips tokens "
                "or layers; pass the prompt in one piece, from the first layer."
            )
        read = {layer: views.to("cpu", torch.float32) for layer, views in progress.views.items()}
        unread = torch.zeros_like(read[self.reads.layers[0]])
        every = [read.get(layer, unread) for layer in range(self.net.n_layers)]
        return torch.stack(every, 2).unflatten(-1, (self.net.n_heads, -1))


def entered_here(root: Any) -> list[Application]:
    """The open blocks of this model that this thread, or asyncio task, is inside."""
    return [one for one in _entered.get() if one.root is root and one in _open]


def in_force(root: Any) -> list[Application]:
    """The blocks that steer a call made here.

    A thread that has entered none may be working for one that has. That is the main thread if it
    can be. Otherwise only a plain call is steered, since one may stream from a thread of its own.
    """
    if own := entered_here(root):
        return own
    main, others = threading.main_thread(), [one for one in _open[:] if one.root is root]
    found = [one for one in others if one.thread is main]
    if not (found or in_own_pass() or threading.current_thread() is main):
        found = others
    if any(one not in found[-1].outer for one in found[:-1]):
        raise NoirLensError(
            "Several other threads or tasks are steering this model, and this one is not; "
            "enter `apply` in the one that calls the model."
        )
    return found


def _is_steered(root: Any) -> bool:
    return bool(in_force(root))
