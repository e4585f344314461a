"""Labelled texts, the prompt that they go into, and leak-free ways to divide them."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, check_whole, listing, notify
from noir_lens.core.sampling import seeded
from noir_lens.tasks import copies
from noir_lens.tasks.prompts import SLOT, PromptFormat, Prompts
from noir_lens.tasks.templates import Template, checked_template, field_names
from noir_lens.tasks.texts import checked_labels, fields_of, text_of
from noir_lens.tasks.texts import checked_texts as checked_texts


class Task:
    """Texts, and the word that the model should answer to each.

    `{text}` marks the text's place in `template`, which is used as typed unless `chat=True`, or is
    a list of chat messages. If it names other fields, `texts` are mappings or a DataFrame.
    Without a template, one is built from the label words, in the model's chat format if it has
    one. Texts are cut at `max_text_tokens`: by default 512, or as a steering was fitted. `classes`
    orders every label axis, and is the sorted labels unless given. A subset keeps the
    `class_shares` of the data that it came from.
    """

    def __init__(
        self,
        texts: Iterable[Any],
        labels: Iterable[Any],
        *,
        template: Template | None = None,
        chat: bool | None = None,
        prepend_bos: bool | None = None,
        max_text_tokens: int | None = None,
        classes: Iterable[str] | None = None,
        name: str = "task",
    ) -> None:
        template = None if template is None else checked_template(template)
        if not (names := field_names(template)):
            raise NoirLensError(
                f"The template has no {SLOT}; put it where the text goes, "
                f"as in 'Review: {SLOT}\\nAnswer:'."
            )
        self.texts, self.labels = checked_texts(texts, names), checked_labels(labels)
        self.name = name
        order = tuple(sorted(set(self.labels)) if classes is None else classes)
        self.format = PromptFormat(
            order, template, chat, prepend_bos, max_text_tokens, format_1=False
        )
        self._check()
        self.class_shares = np.bincount(self.targets, minlength=len(order)) / max(len(self), 1)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.format.classes

    @property
    def template(self) -> Template | None:
        return self.format.template

    @property
    def targets(self) -> Int[np.ndarray, " example"]:
        """Each row's label, as an index into `classes`."""
        index = {label: i for i, label in enumerate(self.classes)}
        return np.array([index[label] for label in self.labels], dtype=np.int64)

    @cached_property
    def groups(self) -> Int[np.ndarray, " example"]:
        """A number for each row, from 0 in order of appearance, that its copies share."""
        return copies.groups(self.cores, self.targets)

    @cached_property
    def cores(self) -> Int[np.ndarray, "example core"]:
        """The hashes by which near-copies of each text are known."""
        return copies.cores(self.texts, self.format.text_limit)

    @cached_property
    def telltale(self) -> copies.Hashes:
        """The cores by which a copy of one of these examples is known, once they are trained on."""
        return copies.telltale(self.cores, self.targets)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: Any) -> "Task":
        """The rows picked by an index, a slice, indices or a mask, with the same classes."""
        rows = rows if isinstance(rows, slice) or np.size(rows) else slice(0)
        picked = np.atleast_1d(np.arange(len(self))[rows])
        return self.replace(
            texts=[self.texts[i] for i in picked], labels=[self.labels[i] for i in picked]
        )

    def __repr__(self) -> str:
        counts = Counter(self.labels)
        shares = ", ".join(f"{counts[label]} {label}" for label in self.classes)
        return f"Task({self.name!r}: {len(self)} examples; {shares})"

    def replace(self, **changes: Any) -> "Task":
        """A copy with some of the constructor's arguments changed."""
        current: dict[str, Any] = {"texts": self.texts, "labels": self.labels, "name": self.name}
        copy = Task(**current | self.format.options() | changes)
        copy.format = self.format.changed(**copy.format.options())
        if set(copy.classes) >= set(self.classes):
            shares = dict(zip(self.classes, self.class_shares, strict=True))
            copy.class_shares = np.array([shares.get(label, 0.0) for label in copy.classes])
        return copy

    def in_format(self, prompt_format: PromptFormat) -> "Task":
        """A copy in this very format, with its page if it has been rendered."""
        names = prompt_format.fields
        texts = [fields_of(text, names) for text in self.texts]
        copy = self.replace(texts=texts, **prompt_format.options())
        copy.format = prompt_format
        return copy

    def to_frame(self) -> pd.DataFrame:
        """A column for each field, and the labels."""
        rows = pd.DataFrame(map(fields_of, self.texts), columns=list(self.format.fields))
        return rows.assign(label=self.labels)

    def scored_tokens(self, model: Any) -> dict[str, str]:
        """The token whose logit scores each label: one of its own, or a stand-in."""
        blank = [text_of(dict.fromkeys(self.format.fields, "text"))]
        ids = self.format.for_model(model).encode(model.tokenizer, blank).label_ids
        return {x: model.tokenizer.decode([i]) for x, i in zip(self.classes, ids, strict=True)}

    def tokens(self, model: Any) -> list[list[int]]:
        """One list of token ids per row: exactly the prompt that the model is given."""
        return self.format.for_model(model).encode(model.tokenizer, self.texts).tokens

    def prompts(self, model: Any) -> Prompts:
        """`tokens` with the labels' tokens. Says how many texts had to be cut."""
        return prompts_for(model, self.format, self.texts)

    def split(self, n: int, seed: int = 0) -> tuple["Task", "Task"]:
        """`n` class-balanced examples, and the rest. No text, nor a copy, is on both sides."""
        (train,), rest = self.folds(n, 1, seed)
        return train, rest

    def folds(self, n: int, count: int, seed: int = 0) -> tuple[list["Task"], "Task"]:
        """`count` disjoint, class-balanced sets of `n` examples, and the rest."""
        k = len(self.classes)
        check_whole("n", n, k)
        check_whole("folds", count, 1)
        self.check_every_class_occurs()
        task = self.distinct()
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
        known = [copies.telltale(task.cores[pick], task.targets[pick]) for pick in picks]
        alike = copies.among(task.cores, np.concatenate(known))
        if others := alike.sum() - picks.size:
            notify(f"Set aside {others} near-copies of train texts that have other labels.")
        return [task[np.sort(pick)] for pick in picks], task[~alike]

    def balanced(self, at_most: int, seed: int = 0) -> "Task":
        """The largest sample of at most `at_most` rows with as many of each class."""
        groups = [rows for _, rows in self._shuffled_classes(seed) if len(rows)]
        if not groups or at_most < len(groups):
            raise NoirLensError(f"{at_most} examples cannot hold every class; ask for more.")
        share = min(at_most // len(groups), *map(len, groups))
        return self[np.sort(np.concatenate([rows[:share] for rows in groups]))]

    def distinct(self) -> "Task":
        """One row for each text and its copies, without the texts that have several labels."""
        labels = pd.Series(self.labels).groupby(copies.digests(self.texts))
        conflicting = labels.transform("nunique").to_numpy() > 1
        repeated = pd.Series(self.groups).mask(conflicting).duplicated().to_numpy() & ~conflicting
        if repeated.any():
            notify(f"Set aside {repeated.sum()} repeated text(s), near-copies included.")
        if conflicting.any():
            notify(f"Set aside {conflicting.sum()} repeats of texts with conflicting labels.")
        return self[~repeated & ~conflicting] if (repeated | conflicting).any() else self

    def check_every_class_occurs(self) -> None:
        if absent := [label for label in self.classes if label not in set(self.labels)]:
            raise NoirLensError(
                f"There are no examples of {listing(absent)}; add some, or drop the class with "
                "task.replace(classes=None)."
            )

    def _shuffled_classes(self, seed: int) -> list[tuple[str, np.ndarray]]:
        order = seeded(seed).permutation(len(self))
        targets = self.targets[order]
        return [(label, order[targets == i]) for i, label in enumerate(self.classes)]

    def _check(self) -> None:
        classes, template = self.classes, self.template
        if len(self.texts) != len(self.labels):
            raise NoirLensError(
                f"There are {len(self.texts)} texts and {len(self.labels)} labels; "
                "give one label per text."
            )
        if len(classes) < 2:
            found = f"only one class, {classes[0]!r}" if classes else "no examples"
            raise NoirLensError(f"The data has {found}; give examples of two or more labels.")
        if len(classes) > limits.MAX_LABELS:
            raise NoirLensError(
                f"The data has {len(classes)} labels ({listing(classes, 3)}), over the limit of "
                f"{limits.MAX_LABELS}; check that the label column is the right one."
            )
        if len(set(classes)) < len(classes) or not all(label.strip() for label in classes):
            raise NoirLensError(f"A label is empty or repeated in {listing(classes)}; name each.")
        if unknown := set(self.labels) - set(classes):
            raise NoirLensError(
                f"The labels {listing(sorted(unknown))} are not among {listing(classes)}; "
                "rename them with a label map."
            )
        if self.format.chat is False and isinstance(template, tuple):
            raise NoirLensError("A template of chat messages is a chat; leave the chat option out.")
        check_whole("max_text_tokens", self.format.text_limit, 1)


def check_task(task: object) -> None:
    if not isinstance(task, Task):
        hint = "unpack it: train, held_out = task.split(n)" if isinstance(task, tuple) else ""
        raise NoirLensError(
            f"Expected a Task, not this {type(task).__name__}; "
            f"{hint or 'make one with noir_lens.load_task'}."
        )


def prompts_for(model: Any, prompt_format: PromptFormat, texts: Iterable[Any]) -> Prompts:
    """The prompts for some texts. Says how many had to be cut, and if stand-ins are scored."""
    fitted, texts = prompt_format.for_model(model), checked_texts(texts)
    prompts = fitted.encode(model.tokenizer, texts)
    if fitted.codes and not prompt_format.codes:
        notify(fitted.stand_in_notice())
    if prompts.n_cut:
        notify(
            f"Cut {prompts.n_cut} of {len(texts)} texts to fit max_text_tokens="
            f"{prompt_format.text_limit} and the model's context."
        )
    return prompts
