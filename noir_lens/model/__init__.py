"""The one place that knows how HookedTransformer, the bridge and Hugging Face models differ."""

from typing import Any

from noir_lens.core.messages import NoirLensError
from noir_lens.model.bridged import Bridged
from noir_lens.model.hooked import Hooked
from noir_lens.model.huggingface import HuggingFace
from noir_lens.model.network import Network
from noir_lens.model.steerable import Steerable

__all__ = ["Network", "Steerable", "as_network", "as_steerable"]


def as_network(model: Any) -> Network:
    """A TransformerLens model, ready to be looked into."""
    # Classes are matched by name, since TransformerLens is slow to import and 4.0 lacks one.
    ancestry = {kind.__name__ for kind in type(model).__mro__}
    if "HookedTransformer" in ancestry and model.cfg.attention_dir == "causal":
        return Hooked(model)
    if "TransformerBridge" in ancestry and _is_decoder(model.original_model):
        return Bridged(model)
    raise NoirLensError(
        f"This {type(model).__name__} is not a decoder-only HookedTransformer or "
        "TransformerBridge; get one from noir_lens.load_model, such as load_model('gpt2')."
    )


def as_steerable(model: Any) -> Steerable:
    """Any model that a steering can be applied to, a plain Hugging Face one included."""
    is_plain = not hasattr(model, "cfg") and _is_decoder(model)
    return HuggingFace(model) if is_plain else as_network(model)


def _is_decoder(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return bool(generates and not model.config.is_encoder_decoder)
