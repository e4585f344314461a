"""What steering needs of a model: a few places to hook, and ways to leave it as it was."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from threading import get_ident
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from noir_lens.model.scopes import Scoped, confined, nothing, own_pass, uncompiled

Hook = Callable[[Tensor], Tensor | None]
"""Given an activation, returns its replacement, or `None` to leave it."""

# Hooks from these modules are plumbing. Any other hook is the user's.
_PLUMBING = ("transformer_lens.model_bridge.", "transformers.", "accelerate.", "torch.")


class Stop(Exception):
    """Raised by a hook to end a forward pass once all that is wanted has been seen."""


class Steerable(ABC):
    """A decoder-only model. Layer `n_layers` stands for the stream after the last block."""

    model: Any
    name: str
    blocks: Sequence[Any]
    n_heads: int

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    @abstractmethod
    def embedding(self) -> Float[Tensor, "vocab d_embed"]: ...

    @property
    @abstractmethod
    def embedder(self) -> nn.Module:
        """The module that is called with the token ids."""

    @abstractmethod
    def on_resid_pre(self, layer: int, hook: Hook) -> RemovableHandle: ...

    @abstractmethod
    def on_resid_post(self, layer: int, hook: Hook) -> RemovableHandle: ...

    @abstractmethod
    def on_z(self, layer: int, hook: Hook) -> RemovableHandle:
        """Hook the heads' outputs. Their head axes may or may not be flattened into one."""

    @abstractmethod
    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        """An ordinary call on unpadded prompts."""

    def on_stream(self, layer: int, hook: Hook) -> RemovableHandle:
        """Hook the stream as it enters a layer."""
        if layer == self.n_layers:
            return self.on_resid_post(layer - 1, hook)
        return self.on_resid_pre(layer, hook)

    def on_tokens(self, hook: Hook) -> Iterator[RemovableHandle]:
        """Hook the token ids wherever they are embedded. Some models do so again for each layer."""
        again = {getattr(module, "embed_tokens_per_layer", None) for module in self.modules()}
        return (on_input(table, hook) for table in (self.embedder, *again) if table is not None)

    def run_blocks(self, tokens: Sequence[int]) -> None:
        """An ordinary call on one prompt, for its hooks' sake: nothing is unembedded."""
        with self.on_stream(self.n_layers, _stop), suppress(Stop):
            self.forward(torch.tensor([tokens], device=self.device))

    def modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    def user_hooks(self) -> list[int]:
        """The ids of the hooks that the user, or an `apply` of theirs, has put on the model."""
        with own_pass(self.model):
            return [key for table in _hook_tables(self.modules()) for key in _user_hooks(table)]

    @contextmanager
    def without_user_hooks(self, within: nn.Module | None = None) -> Iterator[None]:
        """Have this thread's calls skip the user's hooks for now, on one module or all."""
        modules, thread = self.modules() if within is None else list(within.modules()), get_ident()
        with own_pass(self.model), ExitStack() as stack:
            for table in _hook_tables(modules):
                for key, hook in _user_hooks(table).items():
                    stack.callback(_replace, table, key, hook)
                    _replace(table, key, Scoped(hook, lambda: get_ident() != thread))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout, gradients, inference mode or compiling for now, and one thread at a time."""
        with own_pass(self.model), uncompiled():
            training = [module for module in self.modules() if module.training]
            try:
                for module in training:
                    vars(module)["training"] = False
                with torch.inference_mode(False), torch.no_grad():
                    yield
            finally:
                for module in training:
                    vars(module)["training"] = True


def on_input(module: nn.Module, hook: Hook) -> RemovableHandle:
    """Hook a module's first input."""

    def call(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replacement = hook(args[0] if args else kwargs["hidden_states"])
        if replacement is None:
            return None
        if args:
            return (replacement, *args[1:]), kwargs
        return args, kwargs | {"hidden_states": replacement}

    return module.register_forward_pre_hook(confined(call), with_kwargs=True)


def on_output(module: nn.Module, hook: Hook) -> RemovableHandle:
    """Hook a module's output, or the first of them. The handle is a context manager."""

    def call(_module: nn.Module, _args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return hook(output)
        replacement = hook(output[0])
        return None if replacement is None else (replacement, *output[1:])

    return module.register_forward_hook(confined(call))


@contextmanager
def shadowed(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Give one object, and not its class, another method for now."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    try:
        own[name] = confined(replacement, getattr(owner, name))
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def _stop(_: Tensor) -> None:
    raise Stop


def _hook_tables(modules: list[nn.Module]) -> list[dict[int, Any]]:
    return [table for m in modules for table in (m._forward_hooks, m._forward_pre_hooks) if table]


def _user_hooks(table: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in list(table.items()) if _is_users(hook)}


def _is_users(hook: Any) -> bool:
    if isinstance(hook, Scoped):
        return hook.scope()
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return hook is not nothing and not home.startswith(_PLUMBING)


def _replace(table: dict[int, Any], key: int, hook: Any) -> None:
    if key in table:  # it may have been removed meanwhile
        table[key] = hook
