"""What a task asks of a model: a few scores for each example, and the margin between them.

Nothing that reads or steers a model needs to know whether those come from labels or completions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Lens = Callable[[Tensor, Sequence[int] | None], Tensor]
"""From streams to the logits of some tokens, or of all."""
Logits = Float[Tensor, "*batch example token"]
Scores = Float[Tensor, "*batch example choice"]
Margins = Float[Tensor, "*batch example"]


class Objective(ABC):
    """Each example has a score for each *choice*, in logits, and one choice is its target."""

    @property
    @abstractmethod
    def targets(self) -> Int[np.ndarray, " example"]: ...

    @property
    @abstractmethod
    def candidates(self) -> tuple[int, ...]:
        """The tokens that the task names."""

    @property
    def needed(self) -> tuple[int, ...] | None:
        """The tokens whose logits `scores` takes. `None` is the whole vocabulary."""
        return self.candidates

    @abstractmethod
    def scores(self, logits: Logits) -> Scores: ...

    @abstractmethod
    def answers(self) -> Int[Tensor, "#example token"]:
        """The tokens that count as an answer to each example. A row may repeat a token."""

    @abstractmethod
    def right_answers(self) -> Int[Tensor, "example token"]:
        """The tokens that make up each example's target."""

    @abstractmethod
    def take(self, rows: Sequence[int]) -> "Objective": ...

    def read(self, lens: Lens, stream: Float[Tensor, "*batch example d_model"]) -> Scores:
        return self.scores(lens(stream, self.needed))

    def margins(self, scores: Scores) -> Margins:
        """The target's score, less the best of the others."""
        is_target = torch.eye(scores.shape[-1], dtype=torch.bool)[self.targets]
        own = scores.masked_fill(~is_target, -torch.inf).amax(-1)
        return own - scores.masked_fill(is_target, -torch.inf).amax(-1)

    def contrast(
        self, lens: Lens, stream: Float[Tensor, "example d_model"]
    ) -> tuple[list[int], Tensor]:
        """The tokens whose logits make up the margins here, and each example's weights on them."""
        logits = lens(stream, self.needed).detach().requires_grad_()
        with torch.enable_grad():
            (weights,) = torch.autograd.grad(self.margins(self.scores(logits)).sum(), logits)
        used = weights.any(0).nonzero()[:, 0].tolist()
        return [self.needed[i] for i in used] if self.needed else used, weights[:, used]


@dataclass(frozen=True, eq=False)
class AmongLabels(Objective):
    """Every example has the same choices, each scored by one token."""

    label_ids: tuple[int, ...]
    labels: Int[np.ndarray, " example"] | None = None
    """Each example's own, unless the texts are unlabelled."""

    @property
    def targets(self) -> Int[np.ndarray, " example"]:
        assert self.labels is not None, "unlabelled texts have no margin"
        return self.labels

    @property
    def candidates(self) -> tuple[int, ...]:
        return self.label_ids

    def scores(self, logits: Logits) -> Scores:
        return logits

    def answers(self) -> Int[Tensor, "#example token"]:
        return torch.tensor([self.label_ids], dtype=torch.long)

    def right_answers(self) -> Int[Tensor, "example token"]:
        return torch.tensor(self.label_ids)[self.targets, None]

    def take(self, rows: Sequence[int]) -> "AmongLabels":
        return self if self.labels is None else replace(self, labels=self.labels[list(rows)])


@dataclass(frozen=True, eq=False)
class AnswerOrRival(Objective):
    """Each example has two choices of its own: its rival, then its answer.

    Either may be several tokens, whose probabilities add. With no rivals, an example's rival is
    whichever token that is no answer has the highest logit.
    """

    answer_ids: Sequence[tuple[int, ...]]
    rival_ids: Sequence[tuple[int, ...]] | None

    @property
    def targets(self) -> Int[np.ndarray, " example"]:
        return np.ones(len(self.answer_ids), np.int64)

    @cached_property
    def candidates(self) -> tuple[int, ...]:
        return tuple(sorted(set().union(*self.answer_ids, *self.rival_ids or ())))

    @property
    def needed(self) -> tuple[int, ...] | None:
        return None if self.rival_ids is None else self.candidates

    def scores(self, logits: Logits) -> Scores:
        answers = self._padded(self.answer_ids)
        if self.rival_ids is None:
            rivals = logits.scatter(-1, _for_each(answers, logits), -torch.inf).amax(-1)
        else:
            rivals = pooled(logits, self._columns(self._padded(self.rival_ids)))
        return torch.stack([rivals, pooled(logits, self._columns(answers))], -1)

    def answers(self) -> Int[Tensor, "#example token"]:
        return self._padded(self.answer_ids)

    def right_answers(self) -> Int[Tensor, "example token"]:
        return self.answers()

    def take(self, rows: Sequence[int]) -> "AnswerOrRival":
        rivals = None if self.rival_ids is None else [self.rival_ids[row] for row in rows]
        return AnswerOrRival([self.answer_ids[row] for row in rows], rivals)

    def _columns(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(torch.tensor(self.needed), tokens) if self.needed else tokens

    @staticmethod
    def _padded(rows: Sequence[tuple[int, ...]]) -> Int[Tensor, "example token"]:
        width = max(map(len, rows))
        return torch.tensor([row + row[:1] * (width - len(row)) for row in rows])


def picked(logits: Logits, columns: Int[Tensor, "#example column"]) -> Tensor:
    """Each example's logits at its own columns."""
    return logits.gather(-1, _for_each(columns, logits))


def pooled(logits: Logits, columns: Int[Tensor, "#example column"]) -> Margins:
    """The logit of each example's columns together. Repeats of its first column are padding."""
    padding = (columns == columns[:, :1]) & (torch.arange(columns.shape[1]) > 0)
    return picked(logits, columns).masked_fill(padding, -torch.inf).logsumexp(-1)


def is_on_top(
    logits: Logits, columns: Int[Tensor, "#example column"]
) -> Bool[Tensor, "*batch example"]:
    """Whether one of each example's columns has its highest logit."""
    return (picked(logits, columns) >= logits.amax(-1, keepdim=True)).any(-1)


def _for_each(columns: Tensor, logits: Tensor) -> Tensor:
    return columns.expand(*logits.shape[:-1], -1)
