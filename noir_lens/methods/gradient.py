"""The gradient method: constant vectors, one for each upper layer, fitted by gradient steps.

A constant vector moves every example's logits by its product with their gradient, so it can only
tell classes apart where their gradients differ. Taking the labels' mean off each batch's logits
leaves just that difference to descend along.

1. Take Adam steps on small batches, with a penalty on the KL divergence on neutral text.
2. Stop once the batches are answered well, and average the second half of the steps.
3. Scale the vectors down if they still change neutral text too much.
4. Take off the bias between the labels, with one more vector after the last block.
5. If the train examples are still answered badly, start again from a lower layer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, check_choice, check_whole, progress
from noir_lens.core.sampling import seeded
from noir_lens.engine import Edit, Keep, Trace
from noir_lens.engine.packing import Pack, batches
from noir_lens.engine.passes import check_finite
from noir_lens.engine.recording import POSITIONS, Recording
from noir_lens.engine.subsets import subset
from noir_lens.methods.discoveries import Discovery
from noir_lens.methods.interface import Method
from noir_lens.methods.neutral import Neutral
from noir_lens.model.memory import check_room
from noir_lens.plots import sized, theme
from noir_lens.plots.descent import descent
from noir_lens.steering.constant import ConstantSteering, constant_steering
from noir_lens.tasks.objectives import AmongLabels

_LOWEST_LAYER = 2  # llama.cpp can add no vector below it
_BATCH, _NEUTRAL_BATCH = 8, 4
_BETAS = (0.7, 0.95)
_TEMPERATURE, _SMOOTHING = 1.5, 0.05  # smoothed labels stop the margins from growing without end
_KL_WEIGHT = 0.6
_LOW_LOSS, _GOOD_ACCURACY = 0.1, 0.9
_DEFAULT_STEPS, _MOST_STEPS = 48, 1_000
_KEPT_PER_LAYER = 24  # what backpropagation keeps of a token, in widths of the stream


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GradientDiscovery(Discovery, tag="gradient-discovery"):
    """Vectors that were fitted by gradient steps. `trials` has a row for each descent."""

    steering: ConstantSteering
    history: pd.DataFrame
    """A row for each step: its batch's `log_loss` and the `neutral_kl`, both taken before it."""
    sizes: pd.DataFrame
    """A row for each vector: the `layer` that it enters, and its `relative_norm` there."""

    def describe(self) -> str:
        trial = self.chosen.iloc[0]
        return f"fitted by {trial['steps']} gradient steps, from layer {trial['first_layer']} on"

    @sized
    def plot(self) -> Any:
        """The loss at each step, and the size of each layer's vector."""
        return descent(self.history, self.sizes)


@dataclass(frozen=True)
class Gradient(Method):
    """Constant vectors that are fitted by gradient steps on the train examples. The model's
    weights stay as they are, but this is training, and no part of the Deep Noir paper.

    Args:
        positions: Whether the vectors are added at "all" positions, or only at the "answer".
        first_layer: The lowest layer that gets a vector. By default it is a third of the way up,
            or layer 2 if the layers from there on cannot fit the train examples.
        max_steps: The most steps in a descent. By default there is one for each train example
            that is searched, and at least 48.
        rate: The size of a step over all layers, as a share of the residual stream's norm.
        max_kl: The vectors are scaled down if their KL divergence is above this, on neutral text
            that they were not fitted on.
    """

    name = "gradient"
    title = "the gradient method"
    colour = theme.COLOURS[3]
    needs_labels = False

    positions: str = "all"
    first_layer: int | None = None
    max_steps: int | None = None
    rate: float = 0.02
    max_kl: float = 0.12

    def __post_init__(self) -> None:
        check_choice("positions", self.positions, POSITIONS)
        if self.first_layer is not None:
            check_whole("first_layer", self.first_layer, 0)
        if self.max_steps is not None:
            check_whole("max_steps", self.max_steps, 1)
            if self.max_steps > _MOST_STEPS:
                raise NoirLensError(f"max_steps is out of range; use 1 to {_MOST_STEPS:,}.")
        if not (isinstance(self.rate, Real) and 0 < self.rate <= 1):
            raise NoirLensError(f"rate={self.rate!r} is out of range; use above 0 and up to 1.")
        if not (isinstance(self.max_kl, Real) and self.max_kl > 0):
            raise NoirLensError(f"max_kl={self.max_kl!r} is out of range; use a number above 0.")

    def needs(self, n_layers: int) -> Keep:
        return Keep(True, self._first_layers(n_layers)[-1], everywhere=self.positions == "all")

    def fit(self, recording: Recording) -> GradientDiscovery:
        net, targets = recording.net, recording.sample_targets
        net.check_differentiable()
        most = self.max_steps or max(_DEFAULT_STEPS, len(targets))
        neutral = Neutral(net, self.needs(net.n_layers), most * _NEUTRAL_BATCH)

        def trial(logits: np.ndarray, **settings: float) -> dict[str, Any]:
            accuracy = stats.balanced_accuracy(logits, targets)
            return settings | {
                "balanced_accuracy": accuracy,
                "log_loss": stats.log_loss(logits, targets),
            }

        rows = [trial(recording.unsteered, first_layer=-1, steps=0, scale=0.0, neutral_kl=0.0)]
        fits: list[dict[int, Tensor]] = [{}]
        histories = []
        for first in self._first_layers(net.n_layers):
            vectors, history = self._descend(recording, neutral, first, most)
            scale, kl = 1.0, neutral.kl_under(self._edit(vectors))
            while kl > self.max_kl and scale > 0.01:
                scale *= 0.95 * (self.max_kl / kl) ** 0.5  # the KL grows about as its square
                kl = neutral.kl_under(self._edit({n: scale * v for n, v in vectors.items()}))
            vectors = {layer: scale * vector for layer, vector in vectors.items()}
            (final,) = recording.sample.what_if([self._edit(vectors)])
            if _has_labels(recording):
                vectors[net.n_layers] = _unbiasing(recording, final, neutral)
                kl = neutral.kl_under(self._edit(vectors))
            logits = recording.scores(final + vectors.get(net.n_layers, 0))
            rows.append(
                trial(logits, first_layer=first, steps=len(history), scale=scale, neutral_kl=kl)
            )
            fits.append(vectors)
            histories.append(history.assign(first_layer=first))
            if rows[-1]["balanced_accuracy"] >= _GOOD_ACCURACY:
                break
        trials = pd.DataFrame(rows).assign(stage=["unsteered"] + ["descent"] * len(histories))
        best = int(trials["balanced_accuracy"].argmax())  # a tie goes to the one with fewer layers
        sizes = [(n, float(v.norm()) / recording.stream_norm(n)) for n, v in fits[best].items()]
        steering = constant_steering(recording, fits[best], self.positions)
        return GradientDiscovery.of(
            recording,
            replace(steering, temperature=_TEMPERATURE if best else 1.0),
            trials.assign(chosen=trials.index == best),
            history=pd.concat(histories, ignore_index=True),
            sizes=pd.DataFrame(sizes, columns=["layer", "relative_norm"]),
        )

    def _first_layers(self, n_layers: int) -> list[int]:
        """Where the descents start, in the order that they are tried."""
        if self.first_layer is None:
            lowest = min(_LOWEST_LAYER, n_layers - 1)
            return sorted({max(n_layers // 3, lowest), lowest}, reverse=True)
        if self.first_layer >= n_layers:
            raise NoirLensError(
                f"first_layer={self.first_layer} is out of range; use 0 to {n_layers - 1}."
            )
        return [int(self.first_layer)]

    def _edit(self, vectors: dict[int, Tensor]) -> Edit:
        return Edit(vectors, everywhere=self.positions == "all")

    def _descend(
        self, recording: Recording, neutral: Neutral, first: int, most: int
    ) -> tuple[dict[int, Tensor], pd.DataFrame]:
        """The vectors from a layer on, averaged over the later steps, and a row for each step."""
        net, targets, rng = recording.net, recording.sample_targets, seeded(recording.seed)
        layers = range(first, net.n_layers)
        if self.positions == "all":
            _check_memory(recording, len(layers))
        norms = torch.tensor([[recording.stream_norm(layer)] for layer in layers])
        shares = torch.zeros(len(layers), net.d_model)
        adam = torch.optim.Adam([shares], self.rate / shares.numel() ** 0.5, _BETAS, 1e-12)

        def by_layer(shares: Tensor) -> dict[int, Tensor]:
            return {n: row.clone() for n, row in zip(layers, shares * norms, strict=True)}

        def slopes(trace: Trace, rows: list[int], loss: Callable[..., Tensor]) -> list[Tensor]:
            edit = self._edit(by_layer(shares))
            final, parts = subset(trace, rows).joint_gradients(edit, partial(loss, rows))
            return [final, torch.stack(parts) * norms]

        path, steps, epoch = [], [], -(-len(targets) // _BATCH)
        sentences = _endless(neutral.to_fit, rng)
        smoothed = partial(_loss, recording, _SMOOTHING * _has_labels(recording))
        with progress("Fitting", most, "step") as bar:
            for rows in islice(_balanced_batches(targets, rng), most):
                others = sorted(set(islice(sentences, _NEUTRAL_BATCH)))
                final, on_task = slopes(recording.sample, rows, smoothed)
                elsewhere, on_neutral = slopes(neutral.trace, others, neutral.kl)
                shares.grad = on_task + _KL_WEIGHT * on_neutral
                check_finite(net, shares.grad)
                adam.step()
                path.append(shares.clone())
                loss, kl = _loss(recording, 0.0, rows, final), neutral.kl(others, elsewhere)
                steps.append({"step": len(path), "log_loss": float(loss), "neutral_kl": float(kl)})
                bar.update(1)
                recent = [step["log_loss"] for step in steps[-epoch:]]
                if len(steps) >= epoch and np.mean(recent) < _LOW_LOSS:
                    break
        return by_layer(torch.stack(path[len(path) // 2 :]).mean(0)), pd.DataFrame(steps)


def _has_labels(recording: Recording) -> bool:
    """Completions have no bias to take off: moving all their margins up is the very aim."""
    return isinstance(recording.objective, AmongLabels)


def _endless(rows: list[int], rng: np.random.Generator) -> Iterator[int]:
    while True:
        yield from rng.permutation(rows).tolist()


def _balanced_batches(targets: stats.Targets, rng: np.random.Generator) -> Iterator[list[int]]:
    classes = [_endless(np.flatnonzero(targets == k).tolist(), rng) for k in np.unique(targets)]
    in_turn = chain.from_iterable(zip(*classes, strict=True))
    while True:
        yield sorted(set(islice(in_turn, _BATCH)))


def _loss(recording: Recording, smoothing: float, rows: list[int], final: Tensor) -> Tensor:
    objective = recording.objective.take(rows)
    weights = torch.from_numpy(stats.class_weights(objective.targets)).float()
    logits = objective.read(recording.net.logits, final) / _TEMPERATURE
    logits = logits - weights @ logits if _has_labels(recording) else logits
    targets = torch.tensor(objective.targets)
    return weights @ cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


def _unbiasing(
    recording: Recording, final: Float[Tensor, "example d_model"], neutral: Neutral
) -> Float[Tensor, " d_model"]:
    """The vector that evens the labels' mean logits, with the least change to other tokens."""
    weights = torch.from_numpy(stats.class_weights(recording.sample_targets)).float()

    def bias(vector: Tensor) -> Tensor:
        means = weights @ recording.objective.read(recording.net.logits, final + vector)
        return means[1:] - means[0]

    freedom = torch.linalg.inv(neutral.sensitivity() + 0.3 * torch.eye(final.shape[1]))
    tried = [torch.zeros(final.shape[1])]
    for _ in range(6):  # Newton's method, since the final norm is not linear
        slopes = torch.autograd.functional.jacobian(bias, tried[-1])
        ways = freedom @ slopes.T
        tried.append(tried[-1] - ways @ torch.linalg.pinv(slopes @ ways) @ bias(tried[-1]))
    return min(tried, key=lambda vector: float(bias(vector).norm()))


def _check_memory(recording: Recording, n_layers: int) -> None:
    """A backward pass holds one pack of a batch, however many long texts there are."""
    net = recording.net
    longest = sorted(recording.prompts.take(recording.sample_rows).tokens, key=len)[-_BATCH:]
    pack = Pack.of([longest[row] for row in next(batches(longest, net.device))], net.device)
    per_token = _KEPT_PER_LAYER * net.d_model * n_layers * net.embedding.element_size()
    way_out = "lower max_text_tokens, raise first_layer, or use positions='answer'"
    check_room(len(pack.tokens) * per_token, net.device, way_out)
