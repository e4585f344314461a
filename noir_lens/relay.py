"""The relay: a linear probe, wired from the heads that hold the answer to the model's output.

1. Rank every head below the last block, in each of `VIEWS`, by a probe's leave-one-out error.
2. Fit one probe on the best of them, weighted by rank. Its output is the score.
3. Find the directions into the last block that move each label's logit and no other label's.
4. Write `magnitude * score` along them, less the model's bias between the labels.
5. Choose the magnitude on out-of-fold scores, with steps 1 and 2 repeated inside each fold.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from noir_lens import plots, stats
from noir_lens.answers import AnswerFinder
from noir_lens.engine import VIEWS, Edit, Trace, view_weights
from noir_lens.findings import Discovery
from noir_lens.heads import gradients
from noir_lens.messages import NoirLensError
from noir_lens.model import Steerable
from noir_lens.recording import Recording
from noir_lens.ridge import Standardiser, fit_ridge
from noir_lens.steering import Origin, Steering
from noir_lens.storage import Saved

_READS = 64
_RANK_DECAY = 24.0  # a read's weight falls by a factor of e over this many ranks
_STRENGTH = 0.7
_HALF_SCORE = 0.2  # the length of the probe's output at which the score's is a half
_MAGNITUDES = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0)
_SMALL_SHARE = 0.2  # once the model's own margin has less say than this, the edit is large enough
_EVIDENCE = 4.0  # nats over all examples that the model's own margin must earn for a full share


@dataclass(frozen=True, eq=False)
class Reader(Saved):
    """A probe on some heads' `hook_z`. Its score is a vector over the labels, shorter than 1."""

    places: Int[Tensor, "read 3"]
    """The view, layer and head of each read, best first."""
    weights: Float[Tensor, "read d_head label"]
    intercept: Float[Tensor, " label"]
    errors: Float[Tensor, " read"]

    def score(
        self, views: Float[Tensor, "example view layer head d_head"]
    ) -> Float[Tensor, "example label"]:
        view, layer, head = self.places.T
        return self.finish(einsum(views[:, view, layer, head], self.weights, "b r d, r d k -> b k"))

    def finish(self, total: Float[Tensor, "example label"]) -> Float[Tensor, "example label"]:
        """From the sum of the reads to the score: steep near a tie, so that a small edit decides
        close cases, and bounded, so that no input gets a large one."""
        raw = total + self.intercept.to(total)
        return raw / (_HALF_SCORE + raw.norm(dim=-1, keepdim=True))

    def by_layer(self, n_heads: int) -> dict[int, Float[Tensor, "head_d_head view_label"]]:
        """The weights as one matrix for each layer that is read."""
        view, layer, head = self.places.T
        layers, index = layer.unique(return_inverse=True)
        dense = torch.zeros(len(layers), len(VIEWS), n_heads, *self.weights.shape[1:])
        dense[index, view, head] = self.weights
        return dict(
            zip(layers.tolist(), rearrange(dense, "l v h d k -> l (h d) (v k)"), strict=True)
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RelaySteering(Steering):
    """Adds `(magnitude * score - bias) @ directions` at the answer position, in the same pass."""

    reader: Reader
    frame: tuple[int, int]
    directions: Float[Tensor, "label d_model"]
    bias: Float[Tensor, " label"]
    magnitude: float
    """In logits."""

    reads_heads = True

    @property
    def layer(self) -> int:
        return self.origin.signature.shape[0] - 1

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read, best first."""
        return list(dict.fromkeys(map(tuple, self.reader.places[:, 1:].tolist())))

    def edit(self, trace: Trace) -> Edit:
        return Edit({self.layer: self._write(self.reader.score(trace.views))})

    def summary(self) -> str:
        if not self.relative_norm:
            return f"no change to {self.origin.model}."
        return (
            f"reads {len(self.heads)} heads of {self.origin.model} and "
            f"writes at {self.hook_name}; its norm is {self.relative_norm:.2f} of the stream's."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per read, best first: where it is, its weight, and its own leave-one-out error."""
        view, layer, head = self.reader.places.T.numpy()
        columns = {"layer": layer, "head": head, "view": [VIEWS[i] for i in view]}
        weights = _rank_weights(len(view)).numpy()
        return pd.DataFrame(columns | {"weight": weights, "error": self.reader.errors.numpy()})

    def plot(self) -> Any:
        return plots.relay_reads(self.to_frame(), *self.origin.signature.shape[:2])

    def _write(self, score: Float[Tensor, "example label"]) -> Float[Tensor, "example d_model"]:
        return (self.magnitude * score - self.bias.to(score)) @ self.directions.to(score)

    def _hook(self, net: Steerable, finder: AnswerFinder) -> Iterator[RemovableHandle]:
        reads: dict[int, Tensor] = {}
        matrices = self.reader.by_layer(net.n_heads)

        def read(layer: int, z: Tensor) -> None:
            matrices[layer] = matrices[layer].to(z.device)
            reads[layer] = z.flatten(2).float() @ matrices[layer]

        def write(stream: Tensor) -> Tensor | None:
            answer, prompt = finder.locate(stream)
            if finder.cached and not answer.any():
                return None
            if finder.cached:
                raise NoirLensError(
                    "The relay reads the whole prompt, and part of this one came from a cache; "
                    "pass the prompt in one piece."
                )
            total = torch.stack([x.to(stream.device) for x in reads.values()]).sum(0)
            total = total.unflatten(-1, (len(VIEWS), -1)).masked_fill(~prompt[..., None, None], 0)
            pooled = (view_weights(prompt, self.frame).mT[..., None] * total).sum((1, 2))
            addition = self._write(self.reader.finish(pooled)).to(stream)
            return torch.addcmul(stream, answer[..., None].to(stream), addition[:, None])

        for layer in matrices:
            yield net.on_z(layer, partial(read, layer))
        yield net.on_stream(self.layer, write)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RelayDiscovery(Discovery):
    steering: RelaySteering

    method = "relay"

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read, best first."""
        return self.steering.heads

    def describe(self) -> str:
        best = ", ".join(f"{layer}.{head}" for layer, head in self.heads[:3])
        return f"reads {len(self.heads)} heads (first {best}), magnitude {self.magnitude:g}"

    def plot(self) -> Any:
        """The heads that are read."""
        return self.steering.plot()


def relay(recording: Recording) -> RelayDiscovery:
    last, rows, targets = (
        recording.net.n_layers - 1,
        recording.sample_rows,
        recording.sample_targets,
    )
    if not last:
        raise NoirLensError(
            "The relay reads below the last block; use a model of 2 layers or more."
        )
    reader, unseen_scores = cross_validated_reader(recording)
    scores, directions = unseen_scores[rows], _label_directions(recording)
    unsteered = recording.label_logits(recording.sample.resid[:, -1])

    def replay(biases: Tensor) -> np.ndarray:
        return recording.what_if([Edit({last: write}) for write in (wanted - biases) @ directions])

    def bias_of(logits: np.ndarray) -> Tensor:
        return torch.from_numpy(stats.mean_logits(logits, targets)).float()[..., None, :]

    magnitudes = torch.tensor(_MAGNITUDES)[:, None, None]
    wanted = magnitudes * scores
    # The last block is not linear, so measure the bias that is left, and take that off too.
    biases = bias_of(unsteered) + bias_of(replay(bias_of(unsteered)) - wanted.numpy())
    logits = np.concatenate([unsteered[None], replay(biases)])
    fitted = magnitudes * reader.score(recording.sample.views)
    sizes = ((fitted - biases) @ directions).norm(dim=-1).quantile(0.5, dim=-1)

    own, written = (_spread(x) for x in (unsteered, scores.numpy()))
    temperatures = np.array([stats.fit_temperature(trial, targets) for trial in logits])
    trials = pd.DataFrame(
        {
            "stage": ["unsteered"] + ["cross-validated"] * len(_MAGNITUDES),
            "magnitude": [0.0, *_MAGNITUDES],
            "relative_norm": [0.0, *(sizes / recording.stream_norm(last)).tolist()],
            "own_share": [own / (own + m * written + 1e-12) for m in (0.0, *_MAGNITUDES)],
            "balanced_accuracy": stats.balanced_accuracy(logits, targets),
            "log_loss": stats.log_loss(logits / temperatures[:, None, None], targets),
        }
    )
    best = _smallest_good_trial(trials, targets)
    steering = RelaySteering(
        origin=Origin.of(recording),
        relative_norm=float(trials["relative_norm"][best]),
        temperature=float(temperatures[best]),
        reader=reader,
        frame=recording.prompts.frame,
        directions=directions,
        bias=biases[best - 1, 0] * bool(best),
        magnitude=float(trials["magnitude"][best]),
    )
    return RelayDiscovery(
        steering=steering,
        trials=trials.assign(chosen=trials.index == best),
        train_accuracy=float(trials["balanced_accuracy"][best]),
        unsteered_train_accuracy=float(trials["balanced_accuracy"][0]),
        n_searched=len(rows),
    )


def cross_validated_reader(recording: Recording) -> tuple[Reader, Float[Tensor, "example label"]]:
    """A reader fitted on all examples, and each one's score from a reader fitted without it.

    Leave-one-out after the heads are chosen would score highly on pure noise.
    """
    views, targets, folds = (
        recording.trace.views[:, :, :-1],
        recording.task.targets,
        recording.folds,
    )
    n_labels = len(recording.task.classes)
    places = torch.ones(views.shape[1:4]).nonzero()
    features = rearrange(views, "example view layer head d -> (view layer head) example d")
    standardise = Standardiser.of(features)  # it never sees a label, so the folds can share it
    features = standardise(features)

    def fit(rows: np.ndarray) -> Reader:
        parts = features.split(128)
        errors = torch.cat([fit_ridge(x[:, rows], targets[rows], n_labels).error for x in parts])
        best = errors.argsort(stable=True)[:_READS]
        emphasis = _rank_weights(len(best)).sqrt()[:, None, None]
        joined = rearrange(features[best][:, rows] * emphasis, "read example d -> example (read d)")
        ridge = fit_ridge(joined, targets[rows], n_labels, _STRENGTH)
        weights = (
            ridge.weights.unflatten(0, (len(best), -1)) * emphasis * standardise.scale[best].mT
        )
        intercept = ridge.intercept[0] - (standardise.mean[best] @ weights).sum((0, 1))
        return Reader(places[best], weights, intercept, errors[best])

    unseen = torch.empty(len(targets), n_labels)
    for fold in np.unique(folds):
        unseen[folds == fold] = fit(np.flatnonzero(folds != fold)).score(views[folds == fold])
    return fit(np.arange(len(targets))), unseen


def _rank_weights(count: int) -> Float[Tensor, " read"]:
    return torch.softmax(-torch.arange(count) / _RANK_DECAY, 0)


def _label_directions(recording: Recording) -> Float[Tensor, "label d_model"]:
    """The shortest edits that, to first order, add 1 to one label's centred logit."""
    net, label_ids = recording.net, recording.prompts.label_ids
    net.check_differentiable()
    centring = torch.eye(len(label_ids)) - 1 / len(label_ids)

    def mean_gradient(contrast: Tensor) -> Tensor:
        def total(_rows: list[int], final: Tensor) -> Tensor:
            return (net.logits(final, label_ids) @ contrast).sum()

        nudge = Edit({net.n_layers - 1: torch.zeros(net.d_model)})
        return gradients(recording.sample, nudge, total)[0] / len(recording.sample_rows)

    with net.evaluating():
        slopes = torch.stack([mean_gradient(contrast) for contrast in centring[:-1]]).double()
    slopes = torch.cat([slopes, -slopes.sum(0, keepdim=True)])
    return torch.linalg.pinv(slopes, 1e-6).T.float().contiguous()


def _spread(logits: Float[np.ndarray, "example label"]) -> float:
    """How much the differences between the labels vary over the examples."""
    return float((logits - logits.mean(1, keepdims=True)).var(0).mean() ** 0.5)


def _smallest_good_trial(trials: pd.DataFrame, targets: np.ndarray) -> int:
    """The row of the magnitude to use, or row 0 if steering does not help.

    A small edit leaves the model's own margin a say. That is a gain where the margin is good, but
    on 50 examples it often looks good by luck, so its share has a price. Once that share is
    small, a larger edit only disturbs the other tokens.
    """
    size, steered = stats.effective_size(targets), trials[1:]
    needed = steered[steered["own_share"].shift(fill_value=1.0) > _SMALL_SHARE]
    best = int((needed["log_loss"] + _EVIDENCE / size * needed["own_share"]).idxmin())
    accuracy, loss = trials["balanced_accuracy"], trials["log_loss"]
    beats_unsteered = (accuracy[best], -loss[best]) > (accuracy[0], -loss[0])
    beats_chance = stats.wilson(accuracy[best], size, z=1.0)[0] > stats.chance(targets)
    return best if beats_unsteered and beats_chance else 0
