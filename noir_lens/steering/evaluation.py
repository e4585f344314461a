"""Scoring a model's own answers, steered or not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import notify
from noir_lens.core.result import Result
from noir_lens.model import as_network
from noir_lens.steering.base import HoldsSteering, Steering, applied_to, steering_of
from noir_lens.steering.shared_pass import (
    Observer,
    measure_answers,
    say_how_many_are_veiled,
    unrelated_kl,
)
from noir_lens.tasks.completions import Completions
from noir_lens.tasks.examples import Examples, check_examples

MAY_BE_TRAIN = "which the steering may have been fitted on"
_FEW_LABEL_ANSWERS = 0.8


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation(Result, tag="evaluation"):
    """Answers to a task, and how good they are. Shares run from 0 to 1.

    `logits`, `predictions` and `correct` have an entry for each row. Every statistic counts a text
    and its copies once.
    """

    classes: tuple[str, ...]
    targets: Int[np.ndarray, " example"]
    logits: Float[np.ndarray, "example label"]
    class_shares: Float[np.ndarray, " label"]
    """As in the data before it was split or sampled."""
    groups: Int[np.ndarray, " example"] | None = None
    """Rows with the same number are copies of one another. `None` if all are distinct."""
    folds: Int[np.ndarray, " example"] | None = None
    """After cross-validation, the fold of each row. Each fold was scored by a fit of its own."""
    n_seen: int = 0
    """How many of the examples the steering was fitted on."""
    knows_train: bool = True
    """Whether the steering's train texts are known. Those of a vector from elsewhere are not."""
    n_cut: int = 0
    answer_mass: float = np.nan
    """The labels' mean share of the whole vocabulary's probability."""
    top_is_label: float = np.nan
    """How often the likeliest token of the whole vocabulary is a label."""
    kl: float = np.nan
    """Mean KL(unsteered || steered) over the tokens that are not labels, in nats."""
    unrelated_kl: float = np.nan
    """Mean KL(unsteered || steered) for the next token of text unrelated to the task."""

    OVER_VOCABULARY: ClassVar = ("answer_mass", "top_is_label", "kl", "unrelated_kl")

    @property
    def held_out(self) -> bool:
        return self.knows_train and not self.n_seen

    @property
    def predictions(self) -> list[str]:
        return [self.classes[i] for i in self.logits.argmax(-1)]

    @property
    def correct(self) -> Bool[np.ndarray, " example"]:
        return self.logits.argmax(-1) == self.targets

    @property
    def margins(self) -> Float[np.ndarray, " example"]:
        """The right answer's logit, less its best rival's."""
        return stats.margins(self.logits, self.targets, stats.counters(self.logits, self.targets))

    @cached_property
    def counted(self) -> Int[np.ndarray, " row"]:
        """The rows that statistics count: the first of each text and its copies."""
        return np.arange(len(self.targets)) if self.groups is None else stats.firsts(self.groups)

    @property
    def accuracy(self) -> float:
        return float(self.correct[self.counted].mean())

    @property
    def balanced_accuracy(self) -> float:
        return float(stats.balanced_accuracy(self.logits[self.counted], self.targets[self.counted]))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the balanced accuracy."""
        return stats.accuracy_interval(self.correct[self.counted], self.targets[self.counted])

    @property
    def auroc(self) -> float:
        rows = self.counted
        folds = np.zeros_like(rows) if self.folds is None else self.folds[rows]
        return float(stats.auroc_within(self.logits[rows], self.targets[rows], folds))

    @property
    def confusion(self) -> pd.DataFrame:
        """Counts, with a row for each true label and a column for each answer."""
        one_hot, rows = np.eye(len(self.classes), dtype=int), self.counted
        counts = one_hot[self.targets[rows]].T @ one_hot[self.logits[rows].argmax(-1)]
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
        return dict(zip(self.classes, Evaluation.overview(self)["precision"], strict=True))

    def measures(self) -> dict[str, float]:
        """Every measure that is one number."""
        low, high = self.interval
        names = ("accuracy", "auroc", *self.OVER_VOCABULARY)
        headline = {"balanced_accuracy": self.balanced_accuracy, "low": low, "high": high}
        return headline | {name: getattr(self, name) for name in names}

    def summary(self) -> str:
        low, high = self.interval
        return (
            f"balanced accuracy {self.balanced_accuracy:.1%} (95% interval {low:.1%} to "
            f"{high:.1%}) and AUROC {self.auroc:.3f} on {self._scope()}."
            f"{label_caveat({'': self.top_is_label})}"
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per example."""
        labels = [self.classes[i] for i in self.targets]
        logits = {f"logit_{label}": x for label, x in zip(self.classes, self.logits.T, strict=True)}
        answers = {"label": labels, "prediction": self.predictions, "correct": self.correct}
        return pd.DataFrame(answers | logits)

    @plots.sized
    def plot(self) -> Any:
        return plots.confusion(self.confusion)

    def _scope(self) -> str:
        n = len(self.counted)
        rows = "held-out examples" if self.knows_train else f"examples, {MAY_BE_TRAIN}"
        rows = f"examples, {self.n_seen} of them train examples" if self.n_seen else rows
        repeats = f" ({len(self.targets)} rows, with their copies)" if n < len(self.targets) else ""
        return f"{n} {rows}{repeats}"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class CompletionScores(Evaluation, tag="completion-scores"):
    """How a model completes some prompts. It is `correct` where the answer beats its rival.

    `answer_mass` is the answer's mean probability, and `top_is_label` how often it comes first.
    """

    def summary(self) -> str:
        low, high = self.interval
        return (
            f"the answer beats its rival in {self.accuracy:.1%} (95% interval {low:.1%} to "
            f"{high:.1%}) of {self._scope()}, by {self.margins[self.counted].mean():.2f} logits on "
            f"average, and is the likeliest token in {self.top_is_label:.1%}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per prompt."""
        return pd.DataFrame({"margin": self.margins, "correct": self.correct})

    def overview(self) -> pd.DataFrame:
        return self.to_frame()[["margin"]].describe().T

    @plots.sized
    def plot(self) -> Any:
        return plots.margin_spread(self.margins[self.counted])


def label_caveat(shares: Mapping[str, float]) -> str:
    """What an accuracy needs said after it if the model, left to itself, seldom answers a label.

    `shares` holds `top_is_label` by the name of each row whose accuracy is shown.
    """
    low = {name: share for name, share in shares.items() if share < _FEW_LABEL_ANSWERS}
    if not low:
        return ""
    named = ", ".join(
        f"{share:.0%} ({name})" if name else f"{share:.0%}" for name, share in low.items()
    )
    return (
        " Only the choice among the labels is scored. Left to itself, the model answers with a "
        f"label for {named} of the texts."
    )


def evaluate(
    model: Any,
    task: Examples,
    steering: Steering | HoldsSteering | None = None,
    *,
    strict: bool = True,
) -> Evaluation:
    """Score the model's answers to a task.

    Args:
        model: A TransformerLens model.
        task: A `Task` or some `Completions`. If it sets no template, the steering's is used.
        steering: A steering or a discovery. Without one, the model is scored as it is.
        strict: False allows a steering that was found on other weights of the same shape.
    """
    steerings = [None if steering is None else steering_of(steering)]
    return evaluate_each(model, task, steerings, strict=strict)[0]


def evaluate_each(
    model: Any,
    task: Examples,
    steerings: Sequence[Steering | None],
    *,
    strict: bool = True,
    in_full: int | None = None,
    observer: Observer | None = None,
) -> list[Evaluation]:
    """An evaluation per steering (`None` is unsteered), all from one pass over the task.

    Only the first `in_full` of them, by default all, get the measures that need the whole
    vocabulary, which cost more than the rest.
    """
    check_examples(task)
    net, given = as_network(model), [steering for steering in steerings if steering]
    for steering in given:
        steering.check_fits(net, strict)
        task = steering.origin.formatted(task)
    prompts = task.tokenized(model)
    say_how_many_are_veiled(prompts, given)
    in_full = len(steerings) if in_full is None else in_full
    answers = measure_answers(net, prompts, steerings, in_full, observer)
    groups = task.groups_given(prompts)
    rows, logits = stats.firsts(groups), answers.pop("logits")
    means = {name: values[:, rows].mean(1) for name, values in answers.items()}
    means["unrelated_kl"] = np.zeros(in_full)
    if any(steerings[:in_full]):
        means["unrelated_kl"] = unrelated_kl(net, prompts, steerings[:in_full])
    measures: list[Any] = pd.DataFrame(means).to_dict("records")

    origins = [{one.origin for one in (each, *applied_to(model)) if one} for each in steerings]
    seen = {origin: origin.seen(task, prompts.tokens)[rows] for origin in set().union(*origins)}
    counts = [int(np.any([seen[origin] for origin in some], 0).sum()) for some in origins]
    if any(counts):
        notify(
            f"{max(counts)} of these {len(rows)} texts were train examples: this is not held-out."
        )
    kind = CompletionScores if isinstance(task, Completions) else Evaluation
    return [
        kind(
            classes=task.classes,
            targets=task.targets,
            logits=logits[i],
            class_shares=task.class_shares,
            groups=groups if len(rows) < len(task) else None,
            n_seen=counts[i],
            knows_train=all(origin.knows_train for origin in origins[i]),
            n_cut=prompts.n_cut,
            **(measures[i] if i < in_full else {}),
        )
        for i in range(len(steerings))
    ]
