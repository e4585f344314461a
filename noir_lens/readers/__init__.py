"""Users' data, in the form that they have it: a source becomes a table, and a table a `Task`."""

from collections.abc import Mapping
from inspect import signature
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, check_choice, notify
from noir_lens.readers.columns import Column, choose_columns, roles, texts_of
from noir_lens.readers.completions import read_completions
from noir_lens.readers.labels import label_words
from noir_lens.readers.sources import OPTIONS, Reader, source_name
from noir_lens.tasks.built_in import COMPLETIONS
from noir_lens.tasks.completions import Completions
from noir_lens.tasks.task import Task, checked_texts
from noir_lens.tasks.templates import Template, field_names

__all__ = ["BUILT_IN_TEMPLATES", "load_task", "load_texts"]

BUILT_IN_TEMPLATES = {
    "spam": "Message: {text}\nQuestion: Is this message spam or ham?\nAnswer:",
    "sentiment": "Review: {text}\nQuestion: Is this review positive or negative?\nAnswer:",
}


def load_task(
    source: Any,
    *,
    text: Column = None,
    label: Column = None,
    label_map: Mapping[Any, Any] | None = None,
    prompt: Column = None,
    answer: Column = None,
    rival: Column = None,
    corrupted: Column = None,
    sep: str | None = None,
    encoding: str | None = None,
    header: bool | int | None = None,
    sheet: str | int | None = None,
    **task_options: Any,
) -> Any:
    """Read a `Task`, or `Completions` if the column of the `answer` is named.

    A column is given by its name, or by its number from 0. What is left out is inferred.

    Args:
        source: A file, a folder, a table, `hf:NAME`, or the name of a built-in task.
        text: The column of texts. Other fields of a template come from the columns of their names.
        label: The column of labels.
        label_map: The word to answer for each label, or `None` to drop its rows.
        prompt: For completions, the column of prompts, unless a `template` builds them.
        answer: The column of answers.
        rival: The column of wrong answers.
        corrupted: The column of corrupted prompts, or a template for them.
        sep: The character between columns.
        encoding: The file's encoding.
        header: Whether a row names the columns, or that row's number.
        sheet: A spreadsheet's sheet.
        task_options: Keywords of `Task`, such as `template`.
    """
    named = {"prompt": prompt, "answer": answer, "rival": rival, "corrupted": corrupted}
    if any(x is not None for x in named.values()) or (
        isinstance(source, str) and source in COMPLETIONS
    ):
        reader = Reader({}, sep, encoding, header, sheet)
        unused = {"text": text, "label": label, "label_map": label_map}
        return _load_completions(source, reader, named, unused | task_options)
    options: dict[str, Any] = {"name": source_name(source)}
    if _is_built_in(source) and not label_map:
        # The template names the labels, so it does not fit once they are renamed.
        options["template"] = BUILT_IN_TEMPLATES[source]
    options |= {name: value for name, value in task_options.items() if value is not None}
    for option in options:
        check_choice("option", option, list(signature(Task).parameters)[2:])
    classes = tuple(map(str, options.pop("classes", ())))

    told = roles(options.get("template"), text) | {"label": label}
    reader = Reader(told, sep, encoding, header, sheet)
    with reader.hinting():
        columns = choose_columns(reader.table(_located(source)), told)
        labels, texts = columns.pop("label"), texts_of(columns)
        labels = [label if text else "" for text, label in zip(texts, labels, strict=True)]
        words = label_words(labels, label_map or {}, classes, str(options.get("template", "")))
        texts = _kept(texts, words, "a text or a label")
        return Task(texts, filter(None, words), classes=classes or None, **options)


def load_texts(source: Any, *, text: Column = None, **reading: Any) -> list[str]:
    """The texts in any source that `load_task` reads, or in a file with one text per line.

    `sep`, `encoding`, `header` and `sheet` are as in `load_task`. Empty texts are left out.
    """
    _, texts = load_rows(source, None, text, **reading)
    return list(checked_texts(_kept(texts, texts, "a text")))


def load_rows(
    source: Any, template: Template | None, text: Column, **reading: Any
) -> tuple[pd.DataFrame, list[str]]:
    """A source's whole table, and the text of each of its rows, which may be empty."""
    for option in reading:
        check_choice("option", option, OPTIONS)
    reader = Reader(told := roles(template, text), **reading)
    with reader.hinting():
        table = reader.table(_located(source))
        return table, texts_of(choose_columns(table, told))


def _load_completions(
    source: Any, reader: Reader, named: dict[str, Column], given: dict[str, Any]
) -> Completions:
    options = {name: value for name, value in given.items() if value is not None}
    built_in = all(column is None for column in named.values())
    for option in options:
        check_choice(
            "completions' option",
            option,
            ["prepend_bos", "name", *([] if built_in else ["template"])],
        )
    if built_in:
        return COMPLETIONS[source]().replace(**options)
    template = options.pop("template", None)
    fields = field_names(template) if template else ()
    reader.told = dict.fromkeys(fields) | named  # these names show where the header is
    with reader.hinting():
        return read_completions(
            reader.table(source), named, template, **{"name": source_name(source)} | options
        )


def _is_built_in(source: Any) -> bool:
    return isinstance(source, str) and source in BUILT_IN_TEMPLATES


def _located(source: Any) -> Any:
    if not _is_built_in(source):
        return source
    if Path(source).exists():
        notify(f"Using the built-in task {source!r}; write ./{source} to read your own.")
    return Path(__file__).parents[1] / "data" / f"{source}.csv"


def _kept(texts: list[str], needed: list[str], what: str) -> list[str]:
    """The texts of the rows that have what is `needed`. Says how many do not."""
    if not (kept := list(compress(texts, needed))):
        raise NoirLensError(f"Every row lacks {what}; check the data and the choice of columns.")
    if skipped := len(texts) - len(kept):
        notify(f"Skipped {skipped} row(s) without {what}.")
    return kept
