"""What heads write to the stream, and how much of that reaches the logits by the direct path."""

from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from noir_lens.model import Network
from noir_lens.tasks.objectives import Objective


@dataclass(frozen=True)
class Writes:
    """How a layer's heads reach the stream: `z @ weights`, times each example's `scale`."""

    weights: Float[Tensor, "head d_head d_model"]
    bias: Float[Tensor, " d_model"]
    scale: Float[Tensor, "example 1"]

    @classmethod
    def of(cls, net: Network, layer: int, z: Float[Tensor, "example head d_head"]) -> "Writes":
        scale = torch.ones(len(z), 1)
        if not net.has_heads(layer):
            return cls(torch.zeros(*z.shape[1:], net.d_model), torch.zeros(net.d_model), scale)
        weights, bias = net.output_weights(layer), net.output_bias(layer)
        if (norm := net.norm_after_attention(layer)) is not None:
            frozen = FrozenNorm.at(net, norm, z.flatten(1) @ weights.flatten(0, 1) + bias)
            weights, bias, scale = frozen.apply(weights), frozen.apply(bias), frozen.scale
        return cls(weights, bias, scale * net.attention_multiplier(layer))


@dataclass(frozen=True)
class FrozenNorm:
    """A norm with its scale held as it was for each example, which leaves a linear map."""

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    centres: bool
    scale: Float[Tensor, "example 1"]

    @classmethod
    def at(cls, net: Network, norm: nn.Module | None, inputs: Tensor) -> "FrozenNorm":
        # Norms differ in where they keep their gain, and what they add to it. So ask the module.
        ones = torch.ones(net.d_model)
        signs = ones * (-1) ** torch.arange(net.d_model)
        bias, flat, striped = net.normalise(norm, 64 * torch.stack([0 * ones, ones, signs]))
        gain = (striped - bias) * signs
        unscaled = cls(gain, bias, bool((flat - bias).norm() < gain.norm() / 2), torch.ones(1, 1))
        linear, actual = unscaled.apply(inputs), net.normalise(norm, inputs) - bias
        scale = (actual * linear).sum(-1) / linear.square().sum(-1).clamp(min=1e-30)
        return cls(gain, bias, unscaled.centres, scale[:, None])

    def apply(self, vectors: Tensor) -> Tensor:
        """The map, without the scale."""
        return self.centred(vectors) * self.gain

    def pull_back(self, directions: Float[Tensor, "example d_model"]) -> Tensor:
        """The directions before the norm that read what these read after it."""
        return self.centred(directions * self.gain) * self.scale

    def centred(self, vectors: Tensor) -> Tensor:
        return vectors - vectors.mean(-1, keepdim=True) if self.centres else vectors


def direct_effects(
    net: Network,
    objective: Objective,
    final: Float[Tensor, "example d_model"],
    z: Float[Tensor, "example layer head d_head"],
) -> Float[Tensor, "example layer head"]:
    """What each head's output at the answer position adds to the margin, in logits."""
    tokens, weights = objective.contrast(net.logits, final)
    reads = FrozenNorm.at(net, net.final_norm, final).pull_back(weights @ net.unembedding(tokens))
    effects = []
    for layer in range(net.n_layers):
        writes = Writes.of(net, layer, z[:, layer])
        along = einsum(reads * writes.scale, writes.weights, "b m, h d m -> b h d")
        effects.append((along * z[:, layer]).sum(-1))
    return torch.stack(effects, 1)
