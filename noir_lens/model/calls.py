"""Following the calls that a user makes to a model, each thread's apart from the others'."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.model.hooked import Hooked
from noir_lens.model.padding import is_transformer_lens, padding_of
from noir_lens.model.scopes import Scope, lock_of, root_of, scoped, shared, uncompiled
from noir_lens.model.steerable import Steerable, shadowed

Arguments = dict[Any, Any]
"""A call's arguments by name, and by index for those that have no name."""

_GENERATORS = ("generate", "generate_stream")
_OTHER_ENTRANCES = ("hf_generate", "run_with_cache", "run_with_hooks")
_PROMPTS = ("input", "input_ids", "inputs", "inputs_embeds", 0)


@dataclass
class Call:
    """What is known of the prompts of one forward pass, or of all the passes of one `generate`."""

    mask: Any = None
    doubt: str | None = None
    """Why the ends of the prompts cannot be told, if they cannot."""
    cached: int = 0
    """How many tokens came before those of the present pass."""
    first_layer: int = 0
    generating: bool = False
    length: int | None = None
    """In `generate`, the length of the padded prompts, once it is known."""
    moved: Tensor | int = 0
    """In `generate`, how far each prompt was moved to the right, over its padding."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """For hooks to keep things in, until the call ends."""


class Calls(threading.local):
    """The latest call to one model, in the thread that asks."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.latest = Call()
        self._inside: list[Any] = []

    def forward(self, owner: Any, method: Any, given: Arguments) -> Any:
        """A call passes through several modules. The outermost one has the user's arguments."""
        before, inside = self.latest, self._inside
        begins = not inside or owner in inside
        if begins and (inside or not before.generating):
            self.latest = Call()
        call, mask = self.latest, given.get("attention_mask")
        call.cached = _cached(given)
        if begins:
            call.first_layer = given.get("start_at_layer") or 0
        if call.length is None and begins:
            call.mask = mask
            if mask is None and not (call.cached or call.generating):
                self._find_padding(call, method, given)
        elif call.length is None and is_plain_mask(mask):
            both = is_plain_mask(call.mask) and call.mask.shape == mask.shape
            call.mask = mask * call.mask.to(mask.device) if both else mask
        self._inside = [owner] if begins else [*inside, owner]
        try:
            return _invoke(method, given)
        finally:
            self._inside = inside
            if begins and inside:  # a hook has called the model, and the outer call goes on
                self.latest = before

    def generate(self, owner: Any, method: Any, given: Arguments) -> Any:
        call = self.latest if self.latest.generating else Call(generating=True)
        if call.length is None:  # otherwise the model is drafting tokens for itself
            self._prepare(call, owner, method, given)
        with self._during(call):
            output = _invoke(method, given)
        return self._steps(call, output) if inspect.isgenerator(output) else output

    def _find_padding(self, call: Call, method: Any, given: Arguments) -> None:
        prompts, positions = given.get(_prompt_name(given)), given.get("position_ids")
        call.mask, call.doubt = padding_of(self.model, prompts, given)
        if call.mask is None:
            if positions is not None and (positions.diff() < 0).any():
                call.doubt = "The position_ids put several prompts in one row"
        elif isinstance(prompts, Tensor) and not call.mask[:, 0].all():
            # The prompts would attend to padding on their left, and be at the wrong positions.
            given["attention_mask"] = call.mask.long()
            if positions is None and "position_ids" in inspect.signature(method).parameters:
                given["position_ids"] = (call.mask.cumsum(-1) - 1).clamp(min=0)

    def _prepare(self, call: Call, owner: Any, method: Any, given: Arguments) -> None:
        """Note the prompts of a `generate`, and put their padding where it needs it: first."""
        name, mask = _prompt_name(given), given.get("attention_mask")
        prompts = given.get(name)
        if not isinstance(prompts, Tensor) or prompts.ndim < 2:
            return
        if mask is None:
            mask, call.doubt = padding_of(self.model, prompts, given)
        if is_plain_mask(mask) and mask.shape == prompts.shape[:2] and not _cached(given):
            moved = (mask.flip(-1) == 0).cumprod(-1).sum(-1).cpu()
            call.moved, mask = call.moved + moved, _rolled(mask.long(), moved)
            for key, value in given.items():
                if isinstance(value, Tensor) and value.shape[:2] == mask.shape:
                    given[key] = _rolled(value, moved)
            takes_mask = "attention_mask" in inspect.signature(method).parameters
            if takes_mask or not is_transformer_lens(owner):
                given["attention_mask"] = mask
            elif hasattr(owner, "original_model"):
                raise NoirLensError(
                    "This bridge's generate_stream cannot mask padded tokens; "
                    "pass it a list of strings, or use generate."
                )
            else:  # it finds the padding again, and is told whether the last of it is a BOS
                starts = given[name][:, 0] == owner.tokenizer.pad_token_id
                given |= {"padding_side": "left", "prepend_bos": bool(starts.all())}
        if not is_transformer_lens(owner):
            # Its first pass may hold a part of the prompt, or drafted tokens after it.
            call.mask = mask if is_plain_mask(mask) else torch.ones(prompts.shape[:2])
            call.length = call.mask.shape[1]
            settings = vars(given.get("generation_config") or owner.generation_config) | given
            if settings.get("token_healing") or settings.get("guidance_scale") not in (None, 1):
                call.doubt = "Guidance and token healing run prompts of their own"

    def _steps(self, call: Call, steps: Iterator[Any]) -> Iterator[Any]:
        """The user may call the model between two steps, or go on in another thread."""
        while True:
            with lock_of(self.model), self._during(call):
                step = next(steps, None)
            if step is None:
                return
            yield step

    @contextmanager
    def _during(self, call: Call) -> Iterator[None]:
        before, self.latest = self.latest, call
        try:
            yield
        finally:
            self.latest = before


@contextmanager
def following(net: Steerable, wanted: Scope) -> Iterator[Calls]:
    """Follow the calls for which `wanted`, which is the same for all who follow one model."""
    root = root_of(net.model)
    innermost = net.blocks[0] if isinstance(net, Hooked) else root.get_decoder()
    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        calls = stack.enter_context(shared((root, Calls), lambda: nullcontext(Calls(net.model))))
        for owner in {net.model, root, innermost}:
            stack.enter_context(shared(owner, partial(_wrapped, owner, calls, wanted)))
        yield calls


def call_around_hook() -> Call:
    """TransformerLens tells a hook nothing of its call, so this looks up the stack for it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        given = frame.f_locals if frame.f_code.co_name == "forward" else {}
        if is_transformer_lens(given.get("self")):
            if (mask := given.get("attention_mask")) is None:
                return Call(*padding_of(given["self"], given.get("input"), given))
            return Call(mask)
    return Call()


def is_plain_mask(mask: Any) -> TypeGuard[Tensor]:
    return getattr(mask, "ndim", None) == 2


@contextmanager
def _wrapped(owner: Any, calls: Calls, wanted: Scope) -> Iterator[None]:
    # TransformerLens keeps parts of a call's state on the model, so its calls take turns.
    turn = lock_of(owner) if is_transformer_lens(owner) else nullcontext()

    def wrapper(name: str) -> Callable[..., Any]:
        method = getattr(owner, name)
        parameters = inspect.signature(method).parameters.values()
        names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
        follow = calls.generate if name in _GENERATORS else calls.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            with turn:
                if name in _OTHER_ENTRANCES:
                    return method(*args, **kwargs)
                given: Arguments = dict(zip(names, args, strict=False))
                return follow(owner, method, given | dict(enumerate(args[len(names) :])) | kwargs)

        return call

    with ExitStack() as stack:
        with scoped(wanted):
            for name in ("forward", *_GENERATORS, *_OTHER_ENTRANCES):
                if hasattr(type(owner), name):
                    stack.enter_context(shadowed(owner, name, wrapper(name)))
        yield


def _invoke(method: Any, given: Arguments) -> Any:
    named = {key: value for key, value in given.items() if isinstance(key, str)}
    return method(*(value for key, value in given.items() if key not in named), **named)


def _prompt_name(given: Arguments) -> Any:
    return next((name for name in _PROMPTS if given.get(name) is not None), None)


def _cached(given: Arguments) -> int:
    if (cache := given.get("past_key_values")) is not None:
        return int(cache.get_seq_length())
    cache = given.get("past_kv_cache")
    entry = given.get("past_kv_cache_entry") if cache is None else cache[-1]
    return 0 if entry is None else entry.past_keys.shape[1]


def _rolled(rows: Tensor, shifts: Tensor) -> Tensor:
    return torch.stack([row.roll(n, 0) for row, n in zip(rows, shifts.tolist(), strict=True)])
