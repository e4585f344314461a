"""Telling whether two models have the same weights, whichever library holds them."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from noir_lens.core.storage import Saved
from noir_lens.model.network import Network
from noir_lens.model.notes import notes_on
from noir_lens.model.precision import in_full_precision
from noir_lens.model.steerable import Steerable

_TOKENS = 12
_SAMPLES = 64
_PIECE = 2**17  # values that stay in a CPU's cache
# HookedTransformer's biases have two axes, and a bridge keeps a joint qkv beside its three parts.
_NOT_A_MATRIX = re.compile(r"(^|\.)(_?b_\w+$|qkv\.)")

# What rounding explains, in float32 and in 16 bits. benchmarks/tolerances.md has the measurements.
_LOGIT_GAP = (1e-5, 2e-2)  # as a share of the largest logit
_SAME_MATRICES_GAP = 2e-2  # in logits
_HEAD_GAP = (2e-2, 1e-1)  # as a share of the heads' norm


@dataclass(frozen=True, eq=False)
class Signature(Saved, tag="signature"):
    """Checksums of a model's matrices, and what it computes on a fixed string of tokens.

    The checksums survive a change of precision, and the logits survive folding and centring.
    """

    shape: tuple[int, ...]
    """Layers, heads, and the embedding's width."""
    checksums: Int[np.ndarray, "layer 2"]
    """Of each block's matrices in any layout, once rounded to bfloat16 and once to float16."""
    logits: Float[np.ndarray, "pos sample"]
    heads: Float[np.ndarray, "layer sample"]
    """Samples of `hook_z`, which folding does change."""
    full_precision: bool
    labels: tuple[int, ...] = ()
    """The tokens whose unembedding is covered too."""
    label_checksums: Int[np.ndarray, "label 2"] | None = None
    label_logits: Float[np.ndarray, "pos label"] | None = None
    """Less the mean of `logits`, so that they survive centring."""

    def same_weights(self, other: "Signature") -> bool:
        if self.shape != other.shape:
            return False
        gap = (self.logits - other.logits).std(-1).mean()
        largest = float(np.abs([self.logits, other.logits]).max())
        same_matrices = (self.checksums == other.checksums).all(0).any()
        if not self._same_labels(other, _LOGIT_GAP[0] * largest):
            return False
        if self.full_precision and other.full_precision:
            return bool(gap <= max(_LOGIT_GAP[0] * largest, same_matrices * _SAME_MATRICES_GAP))
        # Rounding to 16 bits moves the logits further than a light fine-tune does.
        return bool(same_matrices and gap <= _LOGIT_GAP[1] * largest)

    def _same_labels(self, other: "Signature", tolerance: float) -> bool:
        if self.label_logits is None or other.label_logits is None:
            return True
        if np.all(self.label_checksums == other.label_checksums, 0).any():
            return True
        gaps = np.abs(self.label_logits - other.label_logits).mean(0)
        return bool(self.full_precision and other.full_precision and gaps.max() <= tolerance)

    def same_heads(self, other: "Signature") -> bool:
        tolerance = _HEAD_GAP[0 if self.full_precision and other.full_precision else 1]
        gap = np.linalg.norm(self.heads - other.heads)
        return bool(gap <= tolerance * np.linalg.norm(self.heads))


def signature_of(net: Steerable, labels: Sequence[int] = ()) -> Signature:
    """The model's signature, which also covers the unembedding of these tokens."""
    notes = notes_on(net)
    if "signature" not in notes:
        notes["signature"] = _measure(net)
    signature, logits = notes["signature"]
    if not labels:
        return signature
    ids = [label % logits.shape[-1] for label in labels]  # another model may have fewer tokens
    return replace(
        signature,
        labels=tuple(labels),
        label_checksums=np.stack([_checksums(_unembedding(net, token)) for token in ids]),
        label_logits=logits[:, ids] - signature.logits.mean(-1, keepdims=True),
    )


def _measure(net: Steerable) -> tuple[Signature, Float[np.ndarray, "pos vocab"]]:
    vocabulary, width = net.embedding.shape
    # Early ids are there however a vocabulary has been padded. The very first are special tokens
    # and bytes, some never seen in training, whose logits can be far from all others.
    common = range(300, 2000) if vocabulary >= 2000 else range(vocabulary)
    tokens = [common[step * 7919 % len(common)] for step in range(1, _TOKENS + 1)]
    heads: list[Tensor] = []
    with net.evaluating(), net.without_user_hooks(), ExitStack() as hooks:
        hooks.enter_context(torch.autocast(net.device.type, enabled=False))
        for layer in range(net.n_layers):
            hooks.enter_context(net.on_z(layer, lambda z: heads.append(_sample(z[0, -1].ravel()))))
        logits = net.forward(torch.tensor([tokens], device=net.device))[0]
        full_precision = in_full_precision(net)
    signature = Signature(
        shape=(net.n_layers, net.n_heads, width),
        checksums=np.stack([_checksums(_matrices(block)) for block in net.blocks]),
        logits=_sample(logits[:, common.start : common.stop]).numpy(),
        heads=torch.stack(heads).numpy(),
        full_precision=full_precision,
    )
    return signature, logits.float().cpu().numpy()


def _matrices(block: nn.Module) -> list[Tensor]:
    named = block.named_parameters()
    return [weight for name, weight in named if weight.ndim > 1 and not _NOT_A_MATRIX.search(name)]


def _unembedding(net: Steerable, token: int) -> list[Tensor]:
    """The weights and the bias that give one token's logit."""
    if isinstance(net, Network):
        parts = [net.model.unembed.W_U.T, net.model.unembed.b_U]
    else:
        parts = list(net.model.get_output_embeddings().parameters())
    return [part.data[token] + 0 for part in parts]  # which makes -0 the same as no bias


def _checksums(weights: Sequence[Tensor]) -> Int[np.ndarray, " 2"]:
    """Sums of bit patterns, which are exact in any order."""
    sums = [
        torch.stack([bits.sum(dtype=torch.int32) for bits in _bit_patterns(piece)])
        for weight in weights
        if not weight.is_meta
        for piece in weight.data.flatten().split(_PIECE if weight.is_cpu else weight.numel())
    ]
    return sum((part.cpu().numpy() for part in sums), np.zeros(2, np.int32))


def _bit_patterns(values: Tensor) -> list[Tensor]:
    if values.dtype == torch.uint8:  # two 4-bit weights, paired as the device's kernel likes
        return [(values >> 4) + (values & 15)] * 2
    return [values.to(half).view(torch.int16) for half in (torch.bfloat16, torch.float16)]


def _sample(values: Tensor) -> Tensor:
    return values[..., torch.linspace(0, values.shape[-1] - 1, _SAMPLES).long()].float().cpu()
