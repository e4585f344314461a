"""Chronometry: the logit lens at every layer, and the layer at which the decision crystallizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from scipy.special import softmax
from torch import Tensor

from noir_lens import plots
from noir_lens.core import limits, stats
from noir_lens.core.messages import NoirLensError
from noir_lens.core.result import Result
from noir_lens.core.ridge import Standardiser, fit_ridge
from noir_lens.core.sampling import resamples, round_robin, seeded
from noir_lens.engine import Keep, Trace, traces
from noir_lens.engine.recording import Recording
from noir_lens.instruments.prompt_lens import (
    PromptLens,
    answer_mass,
    first_of_last_run,
    read_prompt,
)
from noir_lens.model import Network, as_network
from noir_lens.plots.curves import when
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.tasks import copies
from noir_lens.tasks.prompts import Prompts
from noir_lens.tasks.task import Task

_SHARE_OF_RISE = 0.9
_Z_ABOVE_CHANCE = 1.645  # one-sided, 5%
_RESAMPLES = 200
_FEWEST_TO_RESAMPLE = 5  # of a class: a bootstrap of fewer barely varies, and shows no doubt
_PROBE_EXAMPLES = 500

PerLayer = Float[np.ndarray, " layer"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Chronometry(Result, tag="chronometry"):
    """What the model would answer after each block, and what a linear probe can decode there."""

    model: str
    task: str
    classes: tuple[str, ...]
    targets: Int[np.ndarray, " example"]
    logits: Float[np.ndarray, "example layer label"]
    """Read at each block's `hook_resid_post`, at the answer position."""
    answer_mass: Float[np.ndarray, "example layer"]
    """The labels' share of the whole vocabulary's probability."""
    probe_scores: Float[np.ndarray, "probed layer label"]
    """Leave-one-out scores of a linear probe on the stream, for up to 500 of the examples."""
    probe_targets: Int[np.ndarray, " probed"]
    steered: bool = False
    groups: Int[np.ndarray, " example"] | None = None
    """Rows with the same number are copies, which statistics count once."""

    @property
    def probabilities(self) -> Float[np.ndarray, "example layer label"]:
        """The softmax over the labels."""
        return softmax(self.logits, axis=-1)

    @property
    def centred_logits(self) -> Float[np.ndarray, "example layer label"]:
        """Less each layer's mean logits: a layer that always says "yes" knows nothing."""
        rows = self._counted
        return self.logits - stats.mean_logits(self.logits[rows].swapaxes(0, 1), self.targets[rows])

    @property
    def auroc(self) -> PerLayer:
        rows = self._counted
        return np.asarray(stats.auroc(self.logits[rows].swapaxes(0, 1), self.targets[rows]))

    @property
    def probe_auroc(self) -> PerLayer:
        if not len(self.probe_targets):
            return np.full(self.logits.shape[1], np.nan)
        return np.asarray(stats.auroc(self.probe_scores.swapaxes(0, 1), self.probe_targets))

    @property
    def crystallization_layer(self) -> int | None:
        """The first layer from which the lens's AUROC stays above chance and within 90% of its
        best rise. `None` means never. With one class, from which the final answer stays ahead."""
        return self._crystallization(self._counted)

    @cached_property
    def crystallization_interval(self) -> tuple[int | None, int | None]:
        """The 95% bootstrap interval of that layer, over examples. `None` means never.

        With under five examples of a class it is (0, `None`): any layer, or none.
        """
        never, draws = self.logits.shape[1], self._counted[_draws(self.targets[self._counted])]
        if not len(draws):
            return 0, None
        found = map(self._crystallization, draws)
        layers = [never if layer is None else layer for layer in found]
        low, high = np.quantile(layers, [0.025, 0.975], method="nearest").tolist()
        return (None if low == never else low), (None if high == never else high)

    def summary(self) -> str:
        layer, auroc, probe = self.crystallization_layer, self.auroc, self.probe_auroc
        low, high = ("never" if end is None else end for end in self.crystallization_interval)
        said = f"on {self.model}, the decision {when(layer)} (95% interval: {low} to {high})."
        if np.isnan(auroc).all():
            return said
        said += f" The lens's AUROC is {auroc[-1]:.2f} at the last layer"
        if np.isnan(probe).all():
            return f"{said}."
        return f"{said}; a linear probe's peaks at {probe.max():.2f}, at layer {probe.argmax()}."

    def to_frame(self) -> pd.DataFrame:
        """A row per layer. Probabilities are of the right label; classes count equally."""
        weights = np.zeros(len(self.targets))
        weights[self._counted] = stats.class_weights(self.targets[self._counted])
        columns: dict[str, Any] = {"layer": np.arange(self.logits.shape[1])}
        columns |= {measure: weights @ values for measure, values in self._per_example().items()}
        columns |= {"auroc": self.auroc, "probe_auroc": self.probe_auroc}
        return pd.DataFrame(columns | {"answer_mass": weights @ self.answer_mass})

    def curves(self) -> pd.DataFrame:
        """What `plot` draws: a row per measure, label and layer, with a 95% bootstrap interval.

        The label "" stands for all classes together.
        """
        lines: dict[tuple[str, str], np.ndarray] = {}
        counted, targets = self._counted, self.targets[self._counted]
        groups = {self.classes[i]: targets == i for i in np.unique(targets)}
        draws = [counted, *counted[_draws(targets)]]
        for measure, values in self._per_example().items():
            means = {
                label: np.stack([values[rows[inside]].mean(0) for rows in draws])
                for label, inside in groups.items()
            }
            means[""] = np.mean(list(means.values()), 0)
            lines |= {(measure, label): mean for label, mean in means.items()}
        lines["auroc", ""] = _resampled_auroc(self.logits[counted], targets)
        if len(self.probe_targets):
            lines["probe_auroc", ""] = _resampled_auroc(self.probe_scores, self.probe_targets)
        tables = [_line(*key, values) for key, values in lines.items()]
        return pd.concat(tables, ignore_index=True)

    def plot(self, *others: "Chronometry") -> Any:
        """The crystallization curve: by class if alone, else beside the `others` on one axis."""
        if not all(isinstance(other, Chronometry) for other in others):
            raise NoirLensError("Only chronometries of tasks can share a figure; plot each alone.")
        every = (self, *others)
        shared, names = _names(every)
        several = [
            plots.Curves(
                name, one.curves(), one.crystallization_layer, one.crystallization_interval
            )
            for name, one in zip(names if others else [shared], every, strict=True)
        ]
        if others:
            return plots.crystallization_side_by_side(several, shared)
        return plots.crystallization(several[0])

    @cached_property
    def _counted(self) -> Int[np.ndarray, " row"]:
        return np.arange(len(self.targets)) if self.groups is None else stats.firsts(self.groups)

    def _per_example(self) -> dict[str, Float[np.ndarray, "example layer"]]:
        """The right label's probability, and whether it leads, both raw and centred."""
        examples, measures = np.arange(len(self.targets)), {}
        for prefix, logits in (("", self.logits), ("centred_", self.centred_logits)):
            measures[f"{prefix}probability"] = softmax(logits, axis=-1)[examples, :, self.targets]
            measures[f"{prefix}accuracy"] = 1.0 * (logits.argmax(-1) == self.targets[:, None])
        return measures

    def _crystallization(self, rows: np.ndarray) -> int | None:
        logits, targets = self.logits[rows].swapaxes(0, 1), self.targets[rows]
        if len(set(targets)) == 1:
            leaders = logits.mean(1).argmax(-1)
            return first_of_last_run(leaders == leaders[-1])
        rise = np.asarray(stats.auroc(logits, targets)) - 0.5
        above_chance = rise > _Z_ABOVE_CHANCE * stats.auroc_noise(targets)
        return first_of_last_run(above_chance & (rise >= _SHARE_OF_RISE * rise.max()))


@overload
def chronometry(
    model: Any,
    task: Task,
    steering: Steering | HoldsSteering | None = None,
    *,
    recording: Recording | None = None,
) -> Chronometry: ...
@overload
def chronometry(
    model: Any,
    task: str,
    steering: Steering | HoldsSteering | None = None,
    *,
    labels: Sequence[str] | None = None,
) -> PromptLens: ...
def chronometry(
    model: Any,
    task: Task | str,
    steering: Steering | HoldsSteering | None = None,
    *,
    labels: Sequence[str] | None = None,
    recording: Recording | None = None,
) -> Chronometry | PromptLens:
    """Read the answer at every layer, of the model as it is or under a steering.

    A `recording` from `record` saves the pass over the task, if there is no steering. In place
    of a task, give one prompt, which is used as typed, and the `labels` that could follow it.
    """
    applied = None if steering is None else steering_of(steering)
    if isinstance(task, Task) and labels is None:
        return _read_task(model, task, applied, recording)
    if isinstance(task, str) and recording is None:
        own = applied.classes if applied else ()
        return read_prompt(model, task, own if labels is None else labels, applied)
    raise NoirLensError(
        'Cannot read this; give either a Task, or one prompt with labels=["yes", "no"] and no '
        "recording."
    )


def _read_task(
    model: Any, task: Task, applied: Steering | None, recording: Recording | None
) -> Chronometry:
    net = as_network(model)
    if applied:
        applied.check_fits(net)
        task = applied.origin.formatted(task)
    if recording:
        recording.check_fits(model, task)
    prompts = recording.prompts if recording else task.prompts(model)
    groups = copies.same_examples(task.groups, prompts.tokens, task.targets)
    distinct = stats.firsts(groups)  # a repeat would vouch for itself
    counts = np.bincount(task.targets[distinct], minlength=len(task.classes))
    at_most = _PROBE_EXAMPLES if counts.min() >= limits.MIN_TRAIN_PER_CLASS else 0
    probed = distinct[round_robin(task.targets[distinct], at_most, seeded(0))]

    with net.evaluating():
        logits = torch.empty(len(task), net.n_layers, len(task.classes))
        mass = torch.empty(len(task), net.n_layers)
        streams = torch.empty(len(probed), net.n_layers, net.d_model)
        for rows, trace in _traces(net, prompts, applied, recording):
            logits[rows] = net.logits(trace.resid, prompts.label_ids)
            mass[rows] = answer_mass(net, trace.resid, prompts.label_ids)
            _, here, there = np.intersect1d(rows, probed, return_indices=True)
            streams[there] = trace.resid[here]
    return Chronometry(
        model=net.name,
        task=task.name,
        classes=task.classes,
        targets=task.targets,
        logits=logits.numpy(),
        answer_mass=mass.numpy(),
        probe_scores=_probe_scores(streams, task.targets[probed], len(task.classes)),
        probe_targets=task.targets[probed],
        steered=applied is not None,
        groups=groups,
    )


def _traces(
    net: Network, prompts: Prompts, steering: Steering | None, recording: Recording | None
) -> Iterator[tuple[list[int], Trace]]:
    """Row numbers and their streams, under a steering if there is one."""
    everyone = list(range(len(prompts.tokens)))
    if steering is None:
        yield from [(everyone, recording.trace)] if recording else traces(net, prompts, Keep())
    elif not steering.reads:
        yield from traces(net, prompts, Keep(), edit=steering.edit(Trace(torch.empty(0, 0, 0))))
    else:  # its edit depends on the unsteered pass
        for rows, trace in traces(net, steering.framed(prompts), steering.keep):
            edit = steering.edit(trace)
            if min(steering.layers) >= net.n_layers - 1:  # only the final stream changes
                final = trace.what_if([edit]).transpose(0, 1)
                yield rows, Trace(torch.cat([trace.resid[:, :-1], final], 1))
            else:
                yield (
                    rows,
                    Trace.join(traces(net, prompts.take(rows), Keep(), edit=edit), len(rows)),
                )


def _draws(targets: np.ndarray) -> Int[np.ndarray, "draw example"]:
    enough = np.unique(targets, return_counts=True)[1].min() >= _FEWEST_TO_RESAMPLE
    return resamples(targets, _RESAMPLES if enough else 0, seeded(0))


def _resampled_auroc(
    scores: Float[np.ndarray, "example layer label"], targets: np.ndarray
) -> Float[np.ndarray, "draw layer"]:
    """The AUROC of the examples themselves, then that of each bootstrap draw."""
    draws = [np.arange(len(targets)), *_draws(targets)]
    return np.stack([stats.auroc(scores[rows].swapaxes(0, 1), targets) for rows in draws])


def _line(measure: str, label: str, values: Float[np.ndarray, "draw layer"]) -> pd.DataFrame:
    low, high = np.quantile(values[1:], [0.025, 0.975], 0) if len(values) > 1 else (np.nan, np.nan)
    keys = {"measure": measure, "label": label, "layer": np.arange(values.shape[1])}
    return pd.DataFrame(keys | {"value": values[0], "low": low, "high": high})


def _names(every: Sequence[Chronometry]) -> tuple[str, list[str]]:
    """What some chronometries have in common, and a name for each from what they have not."""
    facts = pd.DataFrame({"model": [one.model for one in every]})
    facts["task"] = [one.task for one in every]
    if any(one.steered for one in every):
        facts["steered"] = ["steered" if one.steered else "unsteered" for one in every]
    differs = facts.nunique() > 1
    names = [", ".join(row) for row in facts.loc[:, differs].to_numpy()]
    if len(set(names)) < len(names):
        names = [f"{name} #{i}".strip() for i, name in enumerate(names, 1)]
    return ", ".join(facts.loc[0, ~differs]), names


def _probe_scores(
    streams: Float[Tensor, "example layer d_model"], targets: np.ndarray, n_labels: int
) -> Float[np.ndarray, "example layer label"]:
    if not len(targets):
        return np.empty((0, streams.shape[1], n_labels))
    features = rearrange(streams, "example layer d -> layer example d")
    scores = fit_ridge(Standardiser.of(features)(features), targets, n_labels).left_out
    # Leaving an example out makes its class the rarer one, which tilts its score the wrong way:
    # on noise, the AUROC would be 0.4. So the other examples' mean label is taken off.
    shares, codes = stats.class_weights(targets)[:, None], np.eye(n_labels)[targets] - 1 / n_labels
    others = (shares.T @ codes - shares * codes) / (1 - shares)
    return rearrange(scores, "layer example label -> example layer label").numpy() - others[:, None]
