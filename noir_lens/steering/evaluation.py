"""Scoring a model's own answers, steered or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import notify
from noir_lens.core.result import Result
from noir_lens.model import as_network
from noir_lens.steering.base import HoldsSteering, Steering, applied_to, steering_of
from noir_lens.steering.shared_pass import Observer, measure_answers, unrelated_kl
from noir_lens.tasks.task import Task, check_task


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation(Result, tag="evaluation"):
    """Answers to a task, and how good they are. Shares run from 0 to 1."""

    classes: tuple[str, ...]
    targets: Int[np.ndarray, " example"]
    logits: Float[np.ndarray, "example label"]
    class_shares: Float[np.ndarray, " label"]
    """As in the data before it was split or sampled."""
    n_seen: int = 0
    """How many of the examples the steering was fitted on."""
    n_cut: int = 0
    answer_mass: float = np.nan
    """The labels' mean share of the whole vocabulary's probability."""
    top_is_label: float = np.nan
    """How often the likeliest token of the whole vocabulary is a label."""
    kl: float = np.nan
    """Mean KL(unsteered || steered) over the tokens that are not labels, in nats."""
    unrelated_kl: float = np.nan
    """Mean KL(unsteered || steered) for the next token of text unrelated to the task."""

    @property
    def held_out(self) -> bool:
        return not self.n_seen

    @property
    def predictions(self) -> list[str]:
        return [self.classes[i] for i in self.logits.argmax(-1)]

    @property
    def correct(self) -> Bool[np.ndarray, " example"]:
        return self.logits.argmax(-1) == self.targets

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def balanced_accuracy(self) -> float:
        return float(stats.balanced_accuracy(self.logits, self.targets))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the balanced accuracy."""
        return stats.wilson(self.balanced_accuracy, stats.effective_size(self.targets))

    @property
    def auroc(self) -> float:
        return float(stats.auroc(self.logits, self.targets))

    @property
    def confusion(self) -> pd.DataFrame:
        """Counts, with a row for each true label and a column for each answer."""
        one_hot = np.eye(len(self.classes), dtype=int)
        counts = one_hot[self.targets].T @ one_hot[self.logits.argmax(-1)]
        labels, answers = (pd.Index(self.classes, name=name) for name in ("label", "answer"))
        return pd.DataFrame(counts, labels, answers)

    def overview(self) -> pd.DataFrame:
        """Each class's recall, and its precision at `class_shares`."""
        counts = self.confusion
        rates = counts.div(counts.sum(axis=1), axis=0)
        expected = rates.mul(self.class_shares, axis=0)
        columns = {"label": self.classes, "examples": counts.sum(axis=1), "recall": np.diag(rates)}
        columns["precision"] = np.diag(expected) / expected.sum(axis=0, skipna=False)
        return pd.DataFrame({name: np.asarray(column) for name, column in columns.items()})

    @property
    def precision(self) -> dict[str, float]:
        """Each class's precision on data with `class_shares`; NaN if it is never the answer."""
        return dict(zip(self.classes, self.overview()["precision"], strict=True))

    def measures(self) -> dict[str, float]:
        """Every measure that is one number."""
        low, high = self.interval
        names = ("accuracy", "auroc", "answer_mass", "top_is_label", "kl", "unrelated_kl")
        headline = {"balanced_accuracy": self.balanced_accuracy, "low": low, "high": high}
        return headline | {name: getattr(self, name) for name in names}

    def summary(self) -> str:
        n, (low, high) = len(self.targets), self.interval
        rows = f"{n} examples, {self.n_seen} of them train examples" if self.n_seen else None
        return (
            f"balanced accuracy {self.balanced_accuracy:.1%} (95% interval {low:.1%} to "
            f"{high:.1%}) and AUROC {self.auroc:.3f} on {rows or f'{n} held-out examples'}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per example."""
        labels = [self.classes[i] for i in self.targets]
        logits = {f"logit_{label}": x for label, x in zip(self.classes, self.logits.T, strict=True)}
        answers = {"label": labels, "prediction": self.predictions, "correct": self.correct}
        return pd.DataFrame(answers | logits)

    def plot(self) -> Any:
        return plots.confusion(self.confusion)


def evaluate(
    model: Any, task: Task, steering: Steering | HoldsSteering | None = None, *, strict: bool = True
) -> Evaluation:
    """Score the model's answers to a task. What it leaves open of its prompt is the steering's."""
    steerings = [None if steering is None else steering_of(steering)]
    return evaluate_each(model, task, steerings, strict=strict)[0]


def evaluate_each(
    model: Any,
    task: Task,
    steerings: Sequence[Steering | None],
    *,
    strict: bool = True,
    side_effects: bool = True,
    observer: Observer | None = None,
) -> list[Evaluation]:
    """An evaluation per steering (`None` is unsteered), all from one pass over the task.

    Without `side_effects`, the measures that need the whole vocabulary are skipped.
    """
    check_task(task)
    net, given = as_network(model), [steering for steering in steerings if steering]
    for steering in given:
        steering.check_fits(net, strict)
        task = steering.origin.formatted(task)
    prompts = task.prompts(model)
    answers = measure_answers(
        net, prompts, steerings, prompts.label_ids if side_effects else None, observer
    )
    unrelated = np.zeros(len(steerings)) if side_effects else np.full(len(steerings), np.nan)
    if side_effects and given:
        unrelated = unrelated_kl(net, prompts, steerings)
    seen = [_count_seen(task, [steering, *applied_to(model)]) for steering in steerings]
    if any(seen):
        notify(f"{max(seen)} of these {len(task)} texts were train examples: this is not held-out.")
    logits = answers.pop("logits")
    return [
        Evaluation(
            classes=task.classes,
            targets=task.targets,
            logits=logits[i],
            class_shares=task.class_shares,
            n_seen=seen[i],
            n_cut=prompts.n_cut,
            unrelated_kl=float(unrelated[i]),
            **{name: float(values[i].mean()) for name, values in answers.items()},
        )
        for i in range(len(steerings))
    ]


def _count_seen(task: Task, steerings: Sequence[Steering | None]) -> int:
    seen = [steering.origin.seen(task) for steering in steerings if steering]
    return int(np.any(seen, axis=0).sum())
