"""Telling prompts from their padding, in a call that has no attention mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor


class Padding(NamedTuple):
    real: Bool[Tensor, "batch pos"] | None = None
    """`None` if the prompts show no padding."""
    doubt: str | None = None
    """Why the ends of the prompts cannot be told, if they cannot."""


def is_transformer_lens(model: Any) -> bool:
    return hasattr(type(model), "to_tokens")


def padding_of(model: Any, prompts: Any, options: Mapping[Any, Any]) -> Padding:
    """The padding of a call's list of strings or batch of tokens. Embeddings show none."""
    tokenizer = getattr(model, "tokenizer", None)
    side = options.get("padding_side") or getattr(tokenizer, "padding_side", None)
    if isinstance(prompts, list) and len(prompts) > 1 and isinstance(prompts[0], str):
        lengths = torch.tensor([model.to_tokens(text).shape[1] for text in prompts])
        return Padding(_unpadded(lengths.max() - lengths, int(lengths.max()), side))
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or prompts.is_floating_point():
        return Padding()
    sources = [tokenizer] if is_transformer_lens(model) else [model.generation_config, model.config]
    pads, ends, starts = (_ids(sources, f"{name}_token_id") for name in ("pad", "eos", "bos"))
    if options.get("pad_token_id") is not None:
        pads = [options["pad_token_id"]]
    for pad in pads or ends:  # a model that has no pad token is padded with an end token
        found = _of_tokens(prompts == pad, side, pad in starts, pad in ends)
        if found.real is not None or found.doubt:
            return found
    return Padding()


def _ids(sources: list[Any], name: str) -> list[int]:
    values = [getattr(source, name, None) for source in sources]
    lists = [one if isinstance(one, list) else [one] for one in values if one is not None]
    return list(dict.fromkeys(one for some in lists for one in some))


def _of_tokens(
    is_pad: Bool[Tensor, "batch pos"], side: str | None, is_bos: bool, is_eos: bool
) -> Padding:
    """The longest prompt has no padding, so one pad token at the end of every row is a real one."""
    if not (is_pad[:, :1].any() or is_pad[:, -1:].any()):
        return Padding()
    left, right = (x.cumprod(-1).sum(-1) for x in (is_pad, is_pad.flip(-1)))
    ambiguous, common = is_bos or is_eos, int(right.min())
    signs = {
        "right": int(right.max()) - common,
        "left": int(left.max() - left.min() * ambiguous),
    }
    if not signs.get(side or ""):
        side = max(signs, key=signs.__getitem__)
    if side == "left":
        return Padding(_unpadded(left - int(is_bos and left.min() > 0), is_pad.shape[1], side))
    if common > 1 and ambiguous:
        return Padding(doubt="Every prompt ends in tokens that may or may not be padding")
    return Padding(_unpadded(right - int(common == 1), is_pad.shape[1], side))


def _unpadded(
    counts: Int[Tensor, " batch"], width: int, side: str | None
) -> Bool[Tensor, "batch pos"] | None:
    real = torch.arange(width, device=counts.device) >= counts[:, None]
    return None if real.all() else real if side == "left" else real.flip(-1)
