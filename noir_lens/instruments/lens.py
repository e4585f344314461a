"""Chronometry: the logit lens at every layer, on a task or on one prompt."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from noir_lens.core import limits, stats
from noir_lens.core.messages import NoirLensError
from noir_lens.core.ridge import Standardiser, fit_ridge
from noir_lens.core.sampling import round_robin, seeded
from noir_lens.engine import Keep, Trace, traces
from noir_lens.engine.recording import Recording
from noir_lens.instruments.completion_lens import CompletionChronometry
from noir_lens.instruments.label_lens import Chronometry
from noir_lens.instruments.prompt_lens import (
    PromptLens,
    read_prompt,
)
from noir_lens.instruments.readings import read_layers
from noir_lens.model import Network, as_network
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.tasks.completions import Completions
from noir_lens.tasks.examples import Examples
from noir_lens.tasks.prompts import Prompts
from noir_lens.tasks.task import Task

_PROBE_EXAMPLES = 500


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
    task: Completions,
    steering: Steering | HoldsSteering | None = None,
    *,
    recording: Recording | None = None,
) -> CompletionChronometry: ...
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
    task: Examples | str,
    steering: Steering | HoldsSteering | None = None,
    *,
    labels: Sequence[str] | None = None,
    recording: Recording | None = None,
) -> Chronometry | CompletionChronometry | PromptLens:
    """Read the answer at every layer, of the model as it is or under a steering.

    A `recording` from `record` saves the pass over the task, if there is no steering. In place
    of a task, give one prompt, which is used as typed, and any `labels` that could follow it.
    """
    applied = None if steering is None else steering_of(steering)
    if isinstance(task, Examples) and labels is None:
        return _read_task(model, task, applied, recording)
    if isinstance(task, str) and recording is None:
        own = applied.classes or None if applied else None
        return read_prompt(model, task, own if labels is None else labels, applied)
    raise NoirLensError(
        "Cannot read this; give either a task and no labels, or one prompt and no recording."
    )


def _read_task(
    model: Any, task: Examples, applied: Steering | None, recording: Recording | None
) -> Chronometry | CompletionChronometry:
    net = as_network(model)
    if recording:
        recording.check_fits(model, task)
    if applied:
        applied.check_fits(net)
        task = applied.origin.formatted(task)
    prompts = recording.prompts if recording and not applied else task.tokenized(model)
    groups = task.groups_given(prompts)
    distinct = stats.firsts(groups)  # a repeat would vouch for itself
    counts = np.bincount(task.targets[distinct], minlength=len(task.classes))
    at_most = _PROBE_EXAMPLES if counts.min() >= limits.MIN_TRAIN_PER_CLASS else 0
    probed = distinct[round_robin(task.targets[distinct], at_most, seeded(0))]

    with net.evaluating():
        scores = torch.empty(len(task), net.n_layers, len(task.classes))
        mass = torch.empty(len(task), net.n_layers)
        ranks = torch.empty(len(task), net.n_layers, dtype=torch.long)
        streams = torch.empty(len(probed), net.n_layers, net.d_model)
        for rows, trace in _traces(net, prompts, applied, recording):
            objective = prompts.objective.take(rows)
            scores[rows], mass[rows], ranks[rows] = read_layers(net, trace.resid, objective)
            _, here, there = np.intersect1d(rows, probed, return_indices=True)
            streams[there] = trace.resid[here]
    facts: dict[str, Any] = {"model": net.name, "task": task.name, "steered": applied is not None}
    if isinstance(task, Completions):
        margins = prompts.objective.margins(scores.transpose(0, 1)).T.numpy()
        return CompletionChronometry(
            margins=margins,
            probabilities=mass.numpy(),
            ranks=ranks.numpy(),
            counted=distinct,
            **facts,
        )
    return Chronometry(
        classes=task.classes,
        targets=task.targets,
        logits=scores.numpy(),
        answer_mass=mass.numpy(),
        ranks=ranks.numpy(),
        probe_scores=_probe_scores(streams, task.targets[probed], len(task.classes)),
        probe_targets=task.targets[probed],
        groups=groups,
        **facts,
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
            if min(steering.entry_layers) >= net.n_layers - 1:  # only the final stream changes
                final = trace.what_if([edit]).transpose(0, 1)
                yield rows, Trace(torch.cat([trace.resid[:, :-1], final], 1))
            else:
                yield (
                    rows,
                    Trace.join(traces(net, prompts.take(rows), Keep(), edit=edit), len(rows)),
                )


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
