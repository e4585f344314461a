"""What every kind of task can do: be sliced, sampled, and divided without a leak."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from noir_lens.core.messages import NoirLensError, check_whole, notify
from noir_lens.core.sampling import seeded
from noir_lens.tasks import copies
from noir_lens.tasks.prompts import PromptFormat, Prompts

Some = TypeVar("Some", bound="Examples")


class Examples(ABC):
    """Base of `Task` and `Completions`. Each row has a text, and a target among `classes`."""

    name: str
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    format: PromptFormat
    class_shares: np.ndarray

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def targets(self) -> Int[np.ndarray, " example"]: ...

    @abstractmethod
    def tokenized(self, model: Any) -> Prompts:
        """The rows' tokens for a model, with what is asked of it on each."""

    @abstractmethod
    def _take(self: Some, rows: Sequence[int]) -> Some: ...

    @cached_property
    def cores(self) -> Int[np.ndarray, "example core"]:
        """The hashes by which near-copies of each text are known."""
        return copies.cores(self.texts, self.format.text_limit)

    @cached_property
    def telltale(self) -> copies.Hashes:
        """The cores by which a copy of one of these examples is known, once they are trained on."""
        return copies.telltale(self.cores, self._label_numbers)

    @cached_property
    def groups(self) -> copies.Groups:
        """A number for each row, from 0 in order of appearance, that its copies share."""
        return copies.groups(self.cores, self._label_numbers)

    def groups_given(self, prompts: Prompts, across_labels: bool = False) -> copies.Groups:
        """`groups`, joined where texts reach the model as one prompt."""
        same = copies.prompt_digests(prompts.tokens)
        if across_labels:
            return copies.merged(copies.groups(self.cores, self._label_numbers, True), same)
        return copies.merged(self.groups, same + self._label_numbers)

    def swap_groups(self, prompts: Prompts) -> copies.Groups:
        """`groups_given`, divided where copies have other corrupted prompts."""
        groups = self.groups_given(prompts)
        return groups + copies.prompt_digests(prompts.corrupted) if prompts.corrupted else groups

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self: Some, rows: Any) -> Some:
        """The rows picked by an index, a slice, indices or a mask, with the same classes."""
        rows = rows if isinstance(rows, slice) or np.size(rows) else slice(0)
        return self._take(np.atleast_1d(np.arange(len(self))[rows]).tolist())

    def split(self: Some, n: int, seed: int = 0) -> tuple[Some, Some]:
        """`n` class-balanced examples, and the rest. No text, nor a copy, is on both sides."""
        (train,), rest = self.folds(n, 1, seed)
        return train, rest

    def folds(self: Some, n: int, count: int, seed: int = 0) -> tuple[list[Some], Some]:
        """`count` disjoint, class-balanced sets of `n` examples, and the rest."""
        check_whole("folds", count, 1)
        self.check_every_class_occurs()
        check_whole("n", n, k := max(len(set(self.targets)), 1))
        task = self.distinct()
        task.check_every_class_occurs()
        groups = task._shuffled_classes(seed)
        # Where `n` does not divide evenly, the largest classes give the extra examples.
        groups.sort(key=lambda group: -len(group[1]))
        shares = [n // k + (i < n % k) for i in range(k)]
        for (label, rows), share in reversed(list(zip(groups, shares, strict=True))):
            if len(rows) <= share * count:
                most = (len(groups[-1][1]) - 1) // count * k
                fewer = f"train on at most {most}, " if most >= 2 * k else ""
                raise NoirLensError(
                    f"Too few examples: {label!r} has {len(rows)} distinct texts, and "
                    f"{share * count} are needed to train on and more to hold out; "
                    f"{fewer}cross-validate, or add examples."
                )
        picks = np.hstack(
            [
                rows[: share * count].reshape(count, share)
                for (_, rows), share in zip(groups, shares, strict=True)
            ]
        )
        known = [copies.telltale(task.cores[pick], task._label_numbers[pick]) for pick in picks]
        alike = copies.among(task.cores, np.concatenate(known))
        if others := alike.sum() - picks.size:
            notify(f"Set aside {others} near-copies of train texts that have other labels.")
        if alike.all():
            raise NoirLensError("Every other text is a copy of a train text; add other examples.")
        return [task[np.sort(pick)] for pick in picks], task[~alike]

    def balanced(self: Some, at_most: int, seed: int = 0) -> Some:
        """The largest sample of at most `at_most` rows with as many of each class."""
        groups = [rows for _, rows in self._shuffled_classes(seed)]
        if not groups or at_most < len(groups):
            raise NoirLensError(f"{at_most} examples cannot hold every class; ask for more.")
        share = min(at_most // len(groups), *map(len, groups))
        return self[np.sort(np.concatenate([rows[:share] for rows in groups]))]

    def distinct(self: Some) -> Some:
        """One row for each text and its copies, without the texts that have several labels."""
        conflicting = self._conflicting()
        repeated = pd.Series(self.groups).mask(conflicting).duplicated().to_numpy() & ~conflicting
        if repeated.any():
            notify(f"Set aside {repeated.sum()} repeated text(s), near-copies included.")
        if conflicting.any():
            notify(f"Set aside {conflicting.sum()} repeats of texts with conflicting labels.")
        return self[~repeated & ~conflicting] if (repeated | conflicting).any() else self

    def check_every_class_occurs(self) -> None:
        if not len(self):
            raise NoirLensError("There are no examples; give some.")

    def _conflicting(self) -> Bool[np.ndarray, " example"]:
        labels = pd.Series(self.labels).groupby(copies.digests(self.texts))
        return labels.transform("nunique").to_numpy() > 1

    @cached_property
    def _label_numbers(self) -> Int[np.ndarray, " example"]:
        return pd.factorize(np.array(self.labels, dtype=object))[0].astype(np.int64)

    def _shuffled_classes(self, seed: int) -> list[tuple[str, np.ndarray]]:
        order = seeded(seed).permutation(len(self))
        targets = self.targets[order]
        return [(self.classes[i], order[targets == i]) for i in np.unique(targets)]


def check_examples(task: object) -> None:
    if not isinstance(task, Examples):
        hint = "unpack it: train, held_out = task.split(n)" if isinstance(task, tuple) else ""
        raise NoirLensError(
            f"Expected a task, not this {type(task).__name__}; "
            f"{hint or 'make one with noir_lens.load_task'}."
        )
