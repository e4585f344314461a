"""Users' data, in the form that they have it: a source becomes a table, and a table a `Task`."""

from collections.abc import Mapping
from inspect import signature
from itertools import compress
from pathlib import Path
from typing import Any

from noir_lens.core.messages import NoirLensError, check_choice, notify
from noir_lens.readers.cells import column_texts
from noir_lens.readers.columns import choose_text, choose_text_and_label
from noir_lens.readers.labels import label_words
from noir_lens.readers.sources import read_table, source_name
from noir_lens.tasks.task import Task, checked_texts

__all__ = ["BUILT_IN_TEMPLATES", "load_task", "load_texts"]

BUILT_IN_TEMPLATES = {
    "spam": "Message: {text}\nQuestion: Is this message spam or ham?\nAnswer:",
    "sentiment": "Review: {text}\nQuestion: Is this review positive or negative?\nAnswer:",
}


def load_task(
    source: Any,
    *,
    text: str | int | None = None,
    label: str | int | None = None,
    label_map: Mapping[Any, Any] | None = None,
    **task_options: Any,
) -> Task:
    """The labelled texts in a file, a folder, a DataFrame, a data set, `hf:NAME` or a built-in.

    `text` and `label` give columns by name or by number, from 0, and are inferred if left out.
    `label_map` turns labels into the words to answer. Other keywords go to `Task`.
    """
    options: dict[str, Any] = {"name": source_name(source)}
    if _is_built_in(source) and not label_map:
        # The template names the labels, so it does not fit once they are renamed.
        options["template"] = BUILT_IN_TEMPLATES[source]
    options |= {name: value for name, value in task_options.items() if value is not None}
    for option in options:
        check_choice("option", option, list(signature(Task).parameters)[2:])
    classes = tuple(map(str, options.pop("classes", ())))

    table = read_table(_located(source))
    texts, labels = map(column_texts, choose_text_and_label(table, text, label))
    labels = [label if text else "" for text, label in zip(texts, labels, strict=True)]
    words = label_words(labels, label_map or {}, classes, str(options.get("template", "")))
    texts, words = _complete_rows(texts, words)
    return Task(texts, words, classes=classes or None, **options)


def load_texts(source: Any, *, text: str | int | None = None) -> list[str]:
    """The texts in any source that `load_task` reads, or in a file with one text per line."""
    table = read_table(_located(source), allow_lines=text is None)
    (texts,) = _complete_rows(column_texts(choose_text(table, text)))
    return list(checked_texts(texts))


def _is_built_in(source: Any) -> bool:
    return isinstance(source, str) and source in BUILT_IN_TEMPLATES


def _located(source: Any) -> Any:
    if not _is_built_in(source):
        return source
    if Path(source).exists():
        notify(f"Using the built-in task {source!r}; write ./{source} to read your own.")
    return Path(__file__).parents[1] / "data" / f"{source}.csv"


def _complete_rows(*columns: list[str]) -> list[list[str]]:
    """The columns without the rows in which any of them is empty. Says how many those were."""
    complete = list(map(all, zip(*columns, strict=True)))
    needed = "a text" if len(columns) == 1 else "a text or a label"
    if not any(complete):
        raise NoirLensError(f"Every row lacks {needed}; check the data and the choice of columns.")
    if skipped := complete.count(False):
        notify(f"Skipped {skipped} row(s) without {needed}.")
    return [list(compress(column, complete)) for column in columns]
