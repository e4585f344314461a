"""Labelled texts, and the prompt that they go into."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, check_whole, listing, notify
from noir_lens.tasks.examples import Examples, check_examples
from noir_lens.tasks.prompts import SLOT, PromptFormat, Prompts
from noir_lens.tasks.templates import Template, checked_template, field_names
from noir_lens.tasks.texts import checked_labels, fields_of, text_of
from noir_lens.tasks.texts import checked_texts as checked_texts


class Task(Examples):
    """Texts, and the word that the model should answer to each.

    A subset keeps the `class_shares` of the data that it came from.

    Args:
        texts: Strings or, if the template names several fields, mappings or a DataFrame.
        labels: The word to answer to each text.
        template: The prompt, with `{text}` in the text's place, or a list of chat messages. By
            default it is built from the labels, in the model's chat format if it has one.
        chat: Whether a template that is a string goes into the model's chat format.
        prepend_bos: Whether the BOS token comes first. By default, as TransformerLens has it for
            the model.
        max_text_tokens: Longer texts lose their middle. By default 512, or as a steering was
            fitted.
        classes: The order of every label axis. By default, the sorted labels.
        name: What results and figures call it.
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
        self.format = PromptFormat(order, template, chat, prepend_bos, max_text_tokens)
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
        ids = self.format.for_model(model).encode(model.tokenizer, blank).objective.candidates
        return {x: model.tokenizer.decode([i]) for x, i in zip(self.classes, ids, strict=True)}

    def tokens(self, model: Any) -> list[list[int]]:
        """One list of token ids per row: exactly the prompt that the model is given."""
        return self.format.for_model(model).encode(model.tokenizer, self.texts).tokens

    def tokenized(self, model: Any) -> Prompts:
        """`tokens` with the labels' tokens. Says how many texts had to be cut."""
        from noir_lens.tasks.objectives import AmongLabels

        prompts = prompts_for(model, self.format, self.texts)
        return replace(prompts, objective=AmongLabels(prompts.objective.candidates, self.targets))

    def check_every_class_occurs(self) -> None:
        if absent := [label for label in self.classes if label not in set(self.labels)]:
            raise NoirLensError(
                f"There are no examples of {listing(absent)}; add some, or drop the class with "
                "task.replace(classes=None)."
            )

    def _take(self, rows: Sequence[int]) -> "Task":
        return self.replace(
            texts=[self.texts[i] for i in rows], labels=[self.labels[i] for i in rows]
        )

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
    check_examples(task)
    if not isinstance(task, Task):
        raise NoirLensError(
            "This needs labelled texts, and completions have no labels; give a Task, or use "
            "chronometry, head_scores, patch, attention, evaluate or discover."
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
