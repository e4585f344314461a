"""What each attention head does to the answer: its direct push, and attribution patching."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor, nn

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.result import Result
from noir_lens.engine import Edit, Keep, Trace, traces
from noir_lens.engine.recording import check_trainable
from noir_lens.model import Network, as_network
from noir_lens.tasks.task import Task

PerHead = Float[np.ndarray, "example layer head"]


@dataclass(frozen=True, repr=False, eq=False)
class HeadScores(Result, tag="head-scores"):
    """Each head's effect on each example's margin (its label over its best rival), in logits."""

    direct: PerHead
    """What the head adds to the margin by the direct path. Negative opposes the right answer."""
    attribution: PerHead
    """How the margin would change, to first order, given the rival class's mean `hook_z`."""
    targets: Int[np.ndarray, " example"]

    @property
    def adversarial_strength(self) -> Float[np.ndarray, "layer head"]:
        """The mean of the part of `direct` that opposes the right answer."""
        return self._mean(np.maximum(-self.direct, 0))

    @property
    def mean_attribution(self) -> Float[np.ndarray, "layer head"]:
        return self._mean(self.attribution)

    def top_heads(self, layer: int, count: int) -> tuple[int, ...]:
        """A layer's heads of largest absolute mean attribution, largest first."""
        order = np.argsort(-np.abs(self.mean_attribution[layer]), kind="stable")
        return tuple(order[:count].tolist())

    def summary(self) -> str:
        top = self.overview().iloc[0]
        return (
            f"head {top['head']:.0f} of layer {top['layer']:.0f} has the largest attribution, "
            f"{top['attribution']:.3g} logits."
        )

    def to_frame(self) -> pd.DataFrame:
        layer, head = np.indices(self.direct.shape[1:])
        columns: dict[str, Any] = {
            "layer": layer,
            "head": head,
            "attribution": self.mean_attribution,
        }
        columns["adversarial_strength"] = self.adversarial_strength
        return pd.DataFrame({name: np.ravel(column) for name, column in columns.items()})

    def overview(self) -> pd.DataFrame:
        return self.to_frame().sort_values("attribution", key=abs, ascending=False).head(8)

    def plot(self, chosen: Sequence[tuple[int, int]] = ()) -> Any:
        """Layer-by-head maps, with the `chosen` (layer, head) pairs outlined."""
        return plots.head_maps(self.mean_attribution, self.adversarial_strength, chosen)

    def _mean(self, scores: PerHead) -> Float[np.ndarray, "layer head"]:
        return np.tensordot(stats.class_weights(self.targets), scores, 1)


def head_scores(model: Any, task: Task) -> HeadScores:
    """Both scores of every head, for every example of a task."""
    check_trainable(task)
    net, prompts = as_network(model), task.prompts(model)
    with net.evaluating():
        parts = traces(net, prompts, Keep(heads=True, replay_from=0))
        effects = [
            (rows, *_effects(net, trace, prompts.label_ids, task.targets[rows]))
            for rows, trace in parts
        ]
    rows, *columns = zip(*effects, strict=True)
    order = np.concatenate(rows).argsort()
    return _scores(task.targets, *(torch.cat(column)[order] for column in columns))


def score_heads(
    net: Network, trace: Trace, label_ids: Sequence[int], targets: np.ndarray
) -> HeadScores:
    """Both scores of every head, from a trace that can be replayed from layer 0."""
    with net.evaluating():
        return _scores(targets, *_effects(net, trace, label_ids, targets))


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
            frozen = _FrozenNorm.at(net, norm, z.flatten(1) @ weights.flatten(0, 1) + bias)
            weights, bias, scale = frozen.apply(weights), frozen.apply(bias), frozen.scale
        return cls(weights, bias, scale * net.attention_multiplier(layer))


@dataclass(frozen=True)
class _FrozenNorm:
    """A norm with its scale held as it was for each example, which leaves a linear map."""

    gain: Float[Tensor, " d_model"]
    centres: bool
    scale: Float[Tensor, "example 1"]

    @classmethod
    def at(cls, net: Network, norm: nn.Module | None, inputs: Tensor) -> "_FrozenNorm":
        # Norms differ in where they keep their gain, and what they add to it. So ask the module.
        ones = torch.ones(net.d_model)
        signs = ones * (-1) ** torch.arange(net.d_model)
        bias, flat, striped = net.normalise(norm, 64 * torch.stack([0 * ones, ones, signs]))
        gain = (striped - bias) * signs
        unscaled = cls(gain, bool((flat - bias).norm() < gain.norm() / 2), torch.ones(1, 1))
        linear, actual = unscaled.apply(inputs), net.normalise(norm, inputs) - bias
        scale = (actual * linear).sum(-1) / linear.square().sum(-1).clamp(min=1e-30)
        return cls(gain, unscaled.centres, scale[:, None])

    def apply(self, vectors: Tensor) -> Tensor:
        """The map, without the scale."""
        return self._centred(vectors) * self.gain

    def pull_back(self, directions: Float[Tensor, "example d_model"]) -> Tensor:
        """The directions before the norm that read what these read after it."""
        return self._centred(directions * self.gain) * self.scale

    def _centred(self, vectors: Tensor) -> Tensor:
        return vectors - vectors.mean(-1, keepdim=True) if self.centres else vectors


def _effects(
    net: Network, trace: Trace, label_ids: Sequence[int], targets: np.ndarray
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each example: its counter, its `z`, each head's direct push, the margin's gradient."""
    net.check_differentiable()
    final, z = trace.resid[:, -1], trace.z
    counters = torch.from_numpy(stats.counters(net.logits(final, label_ids).numpy(), targets))
    one_hot = torch.eye(len(label_ids))
    contrast = one_hot[targets] - one_hot[counters]
    reads = _FrozenNorm.at(net, net.final_norm, final).pull_back(
        contrast @ net.unembedding(label_ids)
    )
    direct = []
    for layer in range(net.n_layers):
        writes = Writes.of(net, layer, z[:, layer])
        along = einsum(reads * writes.scale, writes.weights, "b m, h d m -> b h d")
        direct.append((along * z[:, layer]).sum(-1))

    def margin(rows: list[int], stream: Tensor) -> Tensor:
        return (net.logits(stream, label_ids) * contrast[rows]).sum()

    nudges = Edit(z={layer: torch.zeros_like(z[:, layer]) for layer in range(net.n_layers)})
    slopes = torch.stack(trace.gradients(nudges, margin), 1)
    return counters, z.clone(), torch.stack(direct, 1), slopes


def _scores(
    targets: np.ndarray, counters: Tensor, z: Tensor, direct: Tensor, slopes: Tensor
) -> HeadScores:
    means = torch.stack([z[targets == label].mean(0) for label in range(targets.max() + 1)])
    attribution = ((means[counters] - z) * slopes).sum(-1)
    return HeadScores(direct.numpy(), attribution.numpy(), targets)
