"""What each attention head does to the answer: its direct push, and attribution patching."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, progress
from noir_lens.core.result import Result
from noir_lens.engine import Edit, Keep, Trace, traces
from noir_lens.engine.recording import Recording, check_trainable
from noir_lens.instruments.direct import direct_effects
from noir_lens.instruments.swaps import swap_batches
from noir_lens.model import Network, as_network
from noir_lens.tasks.examples import Examples, check_examples
from noir_lens.tasks.objectives import Objective
from noir_lens.tasks.prompts import Prompts
from noir_lens.tasks.task import Task

PerHead = Float[np.ndarray, "example layer head"]


@dataclass(frozen=True, repr=False, eq=False)
class HeadScores(Result, tag="head-scores"):
    """Each head's effect on each example's margin (its answer over its best rival), in logits."""

    direct: PerHead
    """What the head adds to the margin by the direct path. Negative opposes the right answer."""
    attribution: PerHead
    """How the margin would change, to first order, were its `hook_z` taken from `donor`."""
    targets: Int[np.ndarray, " example"]
    donor: str = "the rival class's mean, at the answer position"
    groups: Int[np.ndarray, " example"] | None = None
    """Rows with the same number are copies, which means count once."""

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
            f"head {top['head']:.0f} of layer {top['layer']:.0f} has the largest attribution: with "
            f"its output from {self.donor}, the margin changes by about "
            f"{top['attribution']:+.3g} logits."
        )

    def to_frame(self) -> pd.DataFrame:
        layer, head = np.indices(self.direct.shape[1:])
        columns: dict[str, Any] = {
            "layer": layer,
            "head": head,
            "attribution": self.mean_attribution,
        }
        columns["adversarial_strength"] = self.adversarial_strength
        columns["direct"] = self._mean(self.direct)
        return pd.DataFrame({name: np.ravel(column) for name, column in columns.items()})

    def overview(self) -> pd.DataFrame:
        return self.to_frame().sort_values("attribution", key=abs, ascending=False).head(8)

    @plots.sized
    def plot(self, chosen: Sequence[tuple[int, int]] = ()) -> Any:
        """Layer-by-head maps, with the `chosen` (layer, head) pairs outlined."""
        helps = (-self.mean_attribution, self._mean(self.direct), -self.adversarial_strength)
        return plots.head_maps(*helps, self.donor, chosen)

    def _mean(self, scores: PerHead) -> Float[np.ndarray, "layer head"]:
        return np.tensordot(stats.counted_weights(self.targets, self.groups), scores, 1)


def head_scores(model: Any, task: Examples) -> HeadScores:
    """Each head's direct effect and its attribution, for every example of a task.

    On completions, attribution covers every position, and takes the heads' outputs from the
    corrupted prompts, or else from their mean. On a labelled task it covers the answer position,
    and takes them from the rival class's mean.

    Args:
        model: A TransformerLens model.
        task: A `Task`, or some `Completions`.
    """
    check_examples(task)
    if isinstance(task, Task):
        check_trainable(task)
    net, prompts = as_network(model), task.tokenized(model)
    groups = task.swap_groups(prompts)
    with net.evaluating():
        if not isinstance(task, Task):
            return _at_every_position(net, prompts, groups)
        parts = traces(net, prompts, Keep(heads=True, replay_from=0))
        effects = [
            (rows, *_effects(net, trace, prompts.objective.take(rows))) for rows, trace in parts
        ]
    rows, *columns = zip(*effects, strict=True)
    order = np.concatenate(rows).argsort()
    scores = _scores(task.targets, *(torch.cat(column)[order] for column in columns))
    return replace(scores, groups=groups)


def score_heads(recording: Recording) -> HeadScores:
    """Both scores of every head at the answer position, for a recording's sample."""
    with recording.net.evaluating():
        effects = _effects(recording.net, recording.sample, recording.objective)
    return _scores(recording.sample_targets, *effects)


def head_name(layer: Any, head: Any) -> str:
    return f"L{layer}H{head}"


def checked_heads(heads: Any, n_layers: int, n_heads: int) -> tuple[tuple[int, int], ...]:
    """Some (layer, head) pairs, each once and as plain numbers."""
    pairs = (
        [tuple(x) if isinstance(x, Iterable) else (x,) for x in heads]
        if isinstance(heads, Iterable)
        else []
    )
    if not pairs or not all(
        len(pair) == 2
        and all(isinstance(x, Integral) for x in pair)
        and 0 <= pair[0] < n_layers
        and 0 <= pair[1] < n_heads
        for pair in pairs
    ):
        raise NoirLensError(
            f"heads={heads!r:.60} will not do; give a list of (layer, head) pairs, from (0, 0) "
            f"to ({n_layers - 1}, {n_heads - 1})."
        )
    return tuple(dict.fromkeys((int(layer), int(head)) for layer, head in pairs))


def _at_every_position(net: Network, prompts: Prompts, groups: np.ndarray) -> HeadScores:
    weights = stats.counted_weights(prompts.objective.targets, groups)
    direct, attribution = torch.empty(2, len(prompts.tokens), net.n_layers, net.n_heads)
    with progress("Reading", len(prompts.tokens), "example") as bar:
        for batch in swap_batches(net, prompts, weights, "z"):
            ends = (batch.reruns.whole.example, batch.reruns.lengths - 1)
            z = torch.stack([layer[ends].float().cpu() for layer in batch.own.values()], 1)
            direct[batch.rows] = direct_effects(net, batch.objective, batch.final, z)
            attribution[batch.rows] = batch.attribution.sum(-1)
            bar.update(len(batch.rows))
            del batch  # or two would be in memory at once
    donor = "the corrupted prompts" if prompts.corrupted else "its mean over the prompts"
    return HeadScores(direct.numpy(), attribution.numpy(), prompts.objective.targets, donor, groups)


def _effects(
    net: Network, trace: Trace, objective: Objective
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each example: its counter, its `z`, each head's direct push, the margin's gradient."""
    net.check_differentiable()
    final, z = trace.resid[:, -1], trace.z
    counters = stats.counters(objective.read(net.logits, final).numpy(), objective.targets)

    def margin(rows: list[int], stream: Tensor) -> Tensor:
        own = objective.take(rows)
        return own.margins(own.read(net.logits, stream)).sum()

    nudges = Edit(z={layer: torch.zeros_like(z[:, layer]) for layer in range(net.n_layers)})
    slopes = torch.stack(trace.gradients(nudges, margin), 1)
    return torch.from_numpy(counters), z.clone(), direct_effects(net, objective, final, z), slopes


def _scores(
    targets: np.ndarray, counters: Tensor, z: Tensor, direct: Tensor, slopes: Tensor
) -> HeadScores:
    """A rival with no examples of its own, as in completions, gets the mean of all."""
    rivals = range(int(counters.max()) + 1)
    means = torch.stack([(z[targets == x] if x in targets else z).mean(0) for x in rivals])
    attribution = ((means[counters] - z) * slopes).sum(-1)
    scores = HeadScores(direct.numpy(), attribution.numpy(), targets)
    return (
        scores
        if len(set(targets)) > 1
        else replace(scores, donor="its mean, at the answer position")
    )
