"""Following the calls that a user makes to a model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from noir_lens.core.messages import NoirLensError
from noir_lens.model.hooked import Hooked
from noir_lens.model.steerable import Steerable

CallHook = Callable[[Tensor | None, int], None]
"""Given a forward call's attention mask, if any, and the number of tokens already cached."""


def on_call(net: Steerable, hook: CallHook) -> RemovableHandle:
    """Hook the start of every forward pass, however it was asked for."""
    if not isinstance(net, Hooked):
        return _on_decoder_call(getattr(net.model, "original_model", net.model), hook)

    def call(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        cache = kwargs.get("past_kv_cache_entry")
        hook(kwargs.get("attention_mask"), 0 if cache is None else cache.past_keys.shape[1])

    return net.blocks[0].register_forward_pre_hook(call, with_kwargs=True)


def _on_decoder_call(model: Any, hook: CallHook) -> RemovableHandle:
    def call(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        mask, cache = kwargs.get("attention_mask"), kwargs.get("past_key_values")
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise NoirLensError(
                "Steering finds the answer position from a [batch, position] attention mask; "
                "pass one, and leave the cache implementation at its default."
            )
        hook(mask, 0 if cache is None else int(cache.get_seq_length()))

    return model.get_decoder().register_forward_pre_hook(call, with_kwargs=True)
