"""Keeping what is put on a shared model away from other threads, and from copies of the model."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import update_wrapper
from threading import RLock, get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

Scope = Callable[[], bool]
"""Whether something that was put on a model is meant for the call that is running."""


def nothing(*_args: Any, **_kwargs: Any) -> None:
    """A hook that leaves everything as it is."""


class Scoped:
    """Calls `function` within a scope and `otherwise` outside it. A copy is just `otherwise`."""

    def __init__(self, function: Any, scope: Scope, otherwise: Any = nothing) -> None:
        self.function, self.scope, self.otherwise = function, scope, otherwise
        update_wrapper(self, otherwise, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.function if self.scope() else self.otherwise)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.otherwise,)


@dataclass
class _Share:
    value: Any
    exits: ExitStack
    users: int = 0


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_locks: WeakKeyDictionary[nn.Module, AbstractContextManager[Any]] = WeakKeyDictionary()
_shares: dict[Hashable, _Share] = {}
_sharing = RLock()


@contextmanager
def scoped(scope: Scope) -> Iterator[None]:
    """Give this scope to the hooks and the shadows that are made for now."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def confined(function: Any, otherwise: Any = nothing) -> Any:
    """The function, kept to the present scope if there is one."""
    scope = _scope.get()
    return Scoped(function, scope, otherwise) if scope else function


@contextmanager
def own_pass(model: nn.Module) -> Iterator[None]:
    """Take this thread's turn at the model. Other threads' calls skip the hooks made meanwhile."""
    thread = get_ident()
    with lock_of(model), scoped(lambda: get_ident() == thread):
        yield


def in_own_pass() -> bool:
    return _scope.get() is not None


def root_of(model: Any) -> Any:
    """What a bridge and the Hugging Face model inside it have in common."""
    return getattr(model, "original_model", model)


def lock_of(model: nn.Module) -> AbstractContextManager[Any]:
    return _locks.setdefault(root_of(model), RLock())


@contextmanager
def shared(key: Hashable, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
    """One context for all who ask by this key: the first enters it, and the last leaves it."""
    with _sharing:
        if key not in _shares:
            exits = ExitStack()
            _shares[key] = _Share(exits.enter_context(context()), exits)
        share = _shares[key]
        share.users += 1
    try:
        yield share.value
    finally:
        with _sharing:
            share.users -= 1
            if not share.users:
                _shares.pop(key).exits.close()


def uncompiled() -> AbstractContextManager[Any]:
    """Set `torch.compile` aside for now, since compiled code skips hooks that came after it."""
    return shared("uncompiled", lambda: torch.compiler.set_stance("force_eager"))


def _itself(value: Any) -> Any:
    return value
