"""Chronometry: the lens at every layer, on a task or on one prompt."""

from collections.abc import Sequence
from typing import Any

from noir_lens.core.messages import NoirLensError
from noir_lens.engine.recording import Recording
from noir_lens.instruments.prompt_lens import read_prompt
from noir_lens.instruments.task_reading import TaskReading
from noir_lens.instruments.tuned import TunedLens
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.tasks.examples import Examples


def chronometry(
    model: Any,
    task: Examples | str,
    steering: Steering | HoldsSteering | None = None,
    *,
    lens: TunedLens | None = None,
    commitment: bool = True,
    labels: Sequence[str] | None = None,
    recording: Recording | None = None,
) -> Any:
    """Read the answer after every layer, and find where the model's decision crystallizes.

    It returns a `Chronometry`, a `CompletionChronometry` or a `PromptLens`, to suit the `task`.

    Args:
        model: A TransformerLens model.
        task: A `Task`, some `Completions`, or one prompt, which is used as typed.
        steering: Read the model under this steering.
        lens: A tuned lens from `fit_lens`, in place of the logit lens.
        commitment: Whether to make the causal check too. It needs a task and no steering.
        labels: For one prompt, the words to compare. By default, its three likeliest tokens.
        recording: What `record` gave for this task, which saves the pass over it.
    """
    applied = None if steering is None else steering_of(steering)
    if isinstance(task, Examples) and labels is None:
        return TaskReading(model, task, applied, lens, recording).finish(commitment)
    if isinstance(task, str) and recording is None:
        own = applied.classes or None if applied else None
        return read_prompt(model, task, own if labels is None else labels, applied, lens)
    raise NoirLensError(
        "Cannot read this; give either a task and no labels, or one prompt and no recording."
    )
