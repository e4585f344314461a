"""Gathering a task's chronometry, from a pass of its own or from passes that others run."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from noir_lens.core import limits, stats
from noir_lens.core.ridge import Standardiser, fit_ridge
from noir_lens.core.sampling import round_robin, seeded
from noir_lens.engine import Keep, Trace, traces
from noir_lens.engine.recording import Recording
from noir_lens.instruments.commitment import Swap, rows_to_swap
from noir_lens.instruments.completion_lens import CompletionChronometry
from noir_lens.instruments.label_lens import Chronometry
from noir_lens.instruments.readings import read_layers
from noir_lens.instruments.tuned import TunedLens, reader_for
from noir_lens.model import Network, as_network
from noir_lens.steering.base import Steering
from noir_lens.tasks.completions import Completions
from noir_lens.tasks.examples import Examples
from noir_lens.tasks.prompts import Prompts

_PROBE_EXAMPLES = 500


class TaskReading:
    """Takes the streams of a task's rows as they come. `finish` runs the rows that never came."""

    def __init__(
        self,
        model: Any,
        task: Examples,
        steering: Steering | None = None,
        lens: TunedLens | None = None,
        recording: Recording | None = None,
    ) -> None:
        self.net = net = as_network(model)
        self.steering, self.tuned, self.lens = steering, lens is not None, reader_for(net, lens)
        if recording:
            recording.check_fits(model, task)
        if steering:
            steering.check_fits(net)
            task, recording = steering.origin.formatted(task), None
        self.task, self.prompts = task, recording.prompts if recording else task.tokenized(model)
        self.groups = task.groups_given(self.prompts)
        self.distinct = distinct = stats.firsts(self.groups)  # a repeat would vouch for itself
        counts = np.bincount(task.targets[distinct], minlength=len(task.classes))
        at_most = _PROBE_EXAMPLES if counts.min() >= limits.MIN_TRAIN_PER_CLASS else 0
        self.probed = distinct[round_robin(task.targets[distinct], at_most, seeded(0))]

        self.scores = np.empty((len(task), net.n_layers, len(task.classes)), np.float32)
        self.mass, self.leads = np.empty((2, len(task), net.n_layers), np.float32)
        self.ranks = np.empty((len(task), net.n_layers), np.int64)
        self.streams = np.empty((len(self.probed), net.n_layers, net.d_model), np.float32)
        self.unread = set(range(len(task)))
        self._row_of = {text: row for row, text in enumerate(task.texts)}
        self._replayable: tuple[Prompts, Trace] | None = None
        if recording:
            self.add_recording(recording)

    def add(self, rows: Sequence[int], trace: Trace) -> None:
        """Read these rows' streams."""
        rows, objective = list(rows), self.prompts.objective.take(rows)
        with self.net.evaluating():
            readings = read_layers(self.lens, trace.resid, objective)
        tables: list[np.ndarray] = [self.scores, self.mass, self.ranks, self.leads]
        for table, values in zip(tables, readings, strict=True):
            table[rows] = values.numpy()
        _, here, there = np.intersect1d(rows, self.probed, return_indices=True)
        self.streams[there] = trace.resid.numpy()[here]
        self.unread -= set(rows)

    def add_texts(self, texts: Sequence[str], trace: Trace) -> None:
        """Read the streams of some of the task's texts."""
        self.add([self._row_of[text] for text in texts], trace)

    def add_recording(self, recording: Recording) -> None:
        """Read a recording of the task's first rows."""
        self.add(range(len(recording.task)), recording.trace)
        if recording.keep.replay_from == 0:
            self._replayable = recording.prompts.take(recording.sample_rows), recording.sample

    def finish(self, commitment: bool = True) -> Any:
        """The chronometry, with its commitment if that is wanted and there is no steering."""
        net, swapped = self.net, None
        with net.evaluating():
            if commitment and not self.steering:
                swapped = Swap.of(net, *self._replayable or self._sample()).commitment()
            if unread := sorted(self.unread):
                for rows, trace in _traces(net, self.prompts.take(unread), self.steering):
                    self.add([unread[row] for row in rows], trace)
        facts: dict[str, Any] = {"model": net.name, "task": self.task.name, "commitment": swapped}
        facts |= {"steered": bool(self.steering), "tuned": self.tuned, "ranks": self.ranks}
        if isinstance(self.task, Completions):
            margins = self.prompts.objective.margins(
                torch.from_numpy(self.scores).transpose(0, 1)
            ).T.numpy()
            return CompletionChronometry(
                margins=margins,
                probabilities=self.mass,
                counted=self.distinct,
                top_leads=None if self.task.rivals else self.leads,
                **facts,
            )
        probe_targets = self.task.targets[self.probed]
        return Chronometry(
            classes=self.task.classes,
            targets=self.task.targets,
            logits=self.scores,
            answer_mass=self.mass,
            probe_scores=probe_scores(
                torch.from_numpy(self.streams), probe_targets, len(self.task.classes)
            ),
            probe_targets=probe_targets,
            groups=self.groups,
            **facts,
        )

    def _sample(self) -> tuple[Prompts, Trace]:
        """Run the examples whose streams will be swapped, and read them on the way."""
        rows = rows_to_swap(self.net, self.prompts, self.distinct)
        prompts = self.prompts.take(rows)
        ((_, trace),) = traces(self.net, prompts, Keep(replay_from=0), together=range(len(rows)))
        self.add(rows, trace)
        return prompts, trace


def probe_scores(
    streams: Float[Tensor, "example layer d_model"], targets: np.ndarray, n_labels: int
) -> Float[np.ndarray, "example layer label"]:
    """A linear probe's scores at each layer, each from a fit without that example."""
    if not len(targets):
        return np.empty((0, streams.shape[1], n_labels))
    features = rearrange(streams, "example layer d -> layer example d")
    scores = fit_ridge(Standardiser.of(features)(features), targets, n_labels).left_out
    # Leaving an example out makes its class the rarer one, which tilts its score the wrong way:
    # on noise, the AUROC would be 0.4. So the other examples' mean label is taken off.
    shares, codes = stats.class_weights(targets)[:, None], np.eye(n_labels)[targets] - 1 / n_labels
    others = (shares.T @ codes - shares * codes) / (1 - shares)
    return rearrange(scores, "layer example label -> example layer label").numpy() - others[:, None]


def _traces(
    net: Network, prompts: Prompts, steering: Steering | None
) -> Iterator[tuple[list[int], Trace]]:
    """Row numbers and their streams, under a steering if there is one."""
    if not (steering and steering.reads):
        edit = steering.edit(Trace(torch.empty(0, 0, 0))) if steering else None
        yield from traces(net, prompts, Keep(), edit=edit)
        return
    prompts = steering.shown(prompts)
    for rows, trace in traces(net, prompts, steering.keep):
        edit = steering.edit(trace)  # which depends on the unsteered pass
        if min(steering.entry_layers) >= net.n_layers - 1:  # only the final stream changes
            final = trace.what_if([edit]).transpose(0, 1)
            yield rows, Trace(torch.cat([trace.resid[:, :-1], final], 1))
        else:
            steered = traces(net, prompts.take(rows), Keep(), edit=edit)
            yield rows, Trace.join(steered, len(rows))
