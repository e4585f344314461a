"""How the decision flows through a model, from one recorded pass and one replayed gradient.

These measures repeat across seeds because none uses a label, and none is a difference between two
accuracies. None changes when TransformerLens folds or centres the weights.
"""

from dataclasses import dataclass

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity

from noir_lens.engine import Edit
from noir_lens.engine.recording import Recording
from noir_lens.instruments.commitment import Swap
from noir_lens.instruments.direct import Writes
from noir_lens.methods.discoveries import UNIT
from noir_lens.model import Network

PerHead = Float[np.ndarray, "layer head"]


@dataclass(frozen=True)
class Flow:
    """The answer position of a recording's sample, and the margin's gradients there."""

    net: Network
    streams: Float[Tensor, "example layer d_model"]
    stream_slopes: Float[Tensor, "example layer d_model"]
    z: Float[Tensor, "example layer head d_head"]
    z_slopes: Float[Tensor, "example layer head d_head"]
    partners: Tensor

    @classmethod
    def of(cls, recording: Recording) -> "Flow":
        net, trace, layers = recording.net, recording.sample, range(recording.net.n_layers)
        net.check_differentiable()
        with net.evaluating():
            swap = Swap.of(net, recording.prompts.take(recording.sample_rows), trace)
            nudges = Edit(
                {layer + 1: torch.zeros_like(trace.resid[:, layer]) for layer in layers},
                {layer: torch.zeros_like(trace.z[:, layer]) for layer in layers},
            )
            slopes = trace.gradients(nudges, lambda rows, final: swap.margins(rows, final).sum())
        of_stream, of_z = slopes[: len(layers)], slopes[len(layers) :]
        streams, stream_slopes = _centred(trace.resid), _centred(torch.stack(of_stream, 1))
        assert swap.partners is not None
        return cls(net, streams, stream_slopes, trace.z, torch.stack(of_z, 1), swap.partners)

    def profiles(self) -> dict[str, Float[np.ndarray, " layer"]]:
        """By layer, each set against the last: the margin's sensitivity to the stream, the
        direction in which the stream moves the margin, and the direction of the stream itself."""
        reach = (self.streams.norm(dim=-1) * self.stream_slopes.norm(dim=-1)).mean(0) + 1e-12
        mean_slopes = self.stream_slopes.mean(0)
        profiles = {
            "sensitivity": (reach / reach[-1]).log(),
            "alignment": cosine_similarity(mean_slopes, mean_slopes[-1:], -1),
            "convergence": cosine_similarity(self.streams, self.streams[:, -1:], -1).mean(0),
        }
        return {name: values.double().numpy() for name, values in profiles.items()}

    def influence(self) -> PerHead:
        """The root mean square change of the margin, to first order, were a head's output that of
        an example which the model answers differently."""
        changes = ((self.z[self.partners] - self.z) * self.z_slopes).sum(-1)
        return changes.square().mean(0).sqrt().double().numpy()

    def leverage(self) -> PerHead:
        """How unevenly the examples' margins move when a head writes a tenth of the stream's norm.

        A vector that moves all examples alike only shifts the bias. This is the standard deviation
        of the move across examples, added in quadrature over all that the head can write.
        """
        sizes, layers = UNIT * self.streams.norm(dim=-1).quantile(0.5, dim=0), []
        for layer, slopes in enumerate((self.z_slopes - self.z_slopes.mean(0)).unbind(1)):
            with self.net.evaluating():
                writes = Writes.of(self.net, layer, self.z[:, layer])
            weights = _centred(writes.weights) * writes.scale.mean()
            per_unit = torch.linalg.pinv(weights @ weights.mT, hermitian=True)
            variances = einsum(slopes, per_unit, slopes, "b h i, h i j, b h j -> h") / len(slopes)
            layers.append(sizes[layer] * variances.clamp(min=0).sqrt())
        return torch.stack(layers).double().numpy()


def _centred(vectors: Tensor) -> Tensor:
    return vectors - vectors.mean(-1, keepdim=True)
