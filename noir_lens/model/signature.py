"""Telling whether two models have the same weights, whichever library holds them."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.model.steerable import Steerable
from noir_lens.storage import Saved

_TOKENS = 12
_SAMPLES = 64
# The relative difference that rounding explains, in full precision and in less.
_EXACT, _ROUNDED = 2e-3, 0.15


@dataclass(frozen=True, eq=False)
class Signature(Saved):
    """What a model computes on a fixed string of tokens. Any change of weights shows in it."""

    shape: tuple[int, ...]
    """Layers, heads, and the embedding's width."""
    logits: Float[np.ndarray, "pos sample"]
    """Centred, so that folding and centring the weights leave them alone."""
    heads: Float[np.ndarray, "layer sample"]
    """Samples of `hook_z`, which folding does change."""
    full_precision: bool

    def same_weights(self, other: "Signature") -> bool:
        return self.shape == other.shape and self._close(other, self.logits, other.logits)

    def same_heads(self, other: "Signature") -> bool:
        return self._close(other, self.heads, other.heads)

    def _close(self, other: "Signature", ours: np.ndarray, theirs: np.ndarray) -> bool:
        tolerance = _EXACT if self.full_precision and other.full_precision else _ROUNDED
        return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours))


def signature_of(net: Steerable) -> Signature:
    notes = notes_on(net)
    if "signature" not in notes:
        notes["signature"] = _measure(net)
    return notes["signature"]


_notes: WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = WeakKeyDictionary()


def notes_on(net: Steerable) -> dict[str, Any]:
    """A place for facts about a model, emptied whenever its weights change."""
    weights = [w for m in net.modules() for w in m._parameters.values() if w is not None]
    # Writing through `.data` leaves no trace but the values, so a few of them are compared too.
    stamp = [(w.data_ptr(), w.is_inference() or w._version, _glimpse(w)) for w in weights]
    if net.model not in _notes or _notes[net.model][0] != stamp:
        _notes[net.model] = (stamp, {})
    return _notes[net.model][1]


def _glimpse(weight: Tensor) -> list[float]:
    if weight.is_meta:
        return []
    steps = tuple(slice(None, None, size // 2 + 1) for size in weight.shape)
    return weight.detach()[steps].flatten().tolist()


def _measure(net: Steerable) -> Signature:
    vocabulary, width = net.embedding.shape
    # Early ids are common tokens, and are there however a vocabulary has been padded.
    common = min(vocabulary, 2000)
    tokens = (torch.arange(1, _TOKENS + 1) * 7919 % common)[None].to(net.device)
    heads: list[Tensor] = []
    with net.evaluating(), net.without_user_hooks(), ExitStack() as hooks:
        for layer in range(net.n_layers):
            hooks.enter_context(net.on_z(layer, lambda z: heads.append(_sample(z[0, -1].ravel()))))
        logits = _sample(net.forward(tokens)[0, :, :common])
    quantised = any(hasattr(w, "quant_state") for w in net.model.parameters())
    return Signature(
        shape=(net.n_layers, net.n_heads, width),
        logits=(logits - logits.mean(-1, keepdim=True)).numpy(),
        heads=torch.stack(heads).numpy(),
        full_precision=net.embedding.element_size() >= 4 and not quantised,
    )


def _sample(values: Tensor) -> Tensor:
    return values[..., torch.linspace(0, values.shape[-1] - 1, _SAMPLES).long()].float().cpu()
