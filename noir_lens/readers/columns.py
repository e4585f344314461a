"""Which columns hold the texts and which the labels: as told, by name, or by content."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.readers.cells import cell_key, cell_text
from noir_lens.tasks.templates import Template, field_names
from noir_lens.tasks.texts import text_of

# "text" and "label" win outright. The other names win if the column's content agrees.
TEXT_NAMES = (
    *("text", "texts", "sentence", "review", "message", "content", "body", "comment"),
    *("tweet", "document", "prompt", "question", "input", "sms", "email", "feedback"),
)
LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment", "answer")

_WORD = re.compile(r"[^\W\d_]{2}")
_MONTH = re.compile(r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?=\W+\d)|[ap]m$")
_IDENTIFIER = re.compile(r"[\w#./:-]+", re.ASCII)

Column = str | int | None


def choose_columns(table: pd.DataFrame, told: Mapping[str, Column]) -> dict[str, list[str]]:
    """The cells for each role: "label", "text" or another field of a template.

    Where `told` has no column, the first two are inferred and a field takes the one of its name.
    """
    if table.shape[1] < 2 and "label" in told:
        raise NoirLensError(
            f"The data has one column, {_described(table)}; put a comma or a tab between the text "
            "and its label (only a space is not enough), or name the separator with sep= or --sep."
        )
    is_lone = table.shape[1] == len(told) == 1
    inferred = [r for r in told if told[r] is None and (is_lone or r in ("text", "label"))]
    found = {
        r: find_column(table, r if c is None else c) for r, c in told.items() if r not in inferred
    }
    if "label" in found and list(found.values()).count(found["label"]) > 1:
        raise NoirLensError(f"The text and the label are both column {told['label']!r}; name two.")
    for role in inferred:
        found[role] = 0 if is_lone else _infer(table, role, taken=found.values())
    names = {role: str(table.columns[at]) for role, at in found.items()}
    if table.shape[1] > 1 and any(names[role] != role for role in inferred):
        labels = f" and labels from {names['label']!r}" if "label" in told else ""
        texts = listing(names[role] for role in told if role != "label")
        notify(f"Reading texts from column {texts}{labels}.")
    return {role: _column_texts(table.iloc[:, found[role]]) for role in told}


def _column_texts(column: pd.Series) -> list[str]:
    """`cell_text` of each cell, in a column that has to hold single values."""
    cells = column.tolist()
    if any(issubclass(kind, Mapping | list | tuple | np.ndarray) for kind in set(map(type, cells))):
        raise NoirLensError(
            f"The column {column.name!r} holds lists or objects; "
            "give each row one text and one label, or choose another column."
        )
    return list(map(cell_text, cells))


def roles(template: Template | None, text: Column) -> dict[str, Column]:
    """The fields of a template, with `text` as the column of {text} or of the only field."""
    fields = field_names(template) or ("text",)
    if "label" in fields:
        raise NoirLensError("The template's {label} would show the answer; leave it out.")
    if text is not None and len(fields) > 1 and "text" not in fields:
        raise NoirLensError(f"The template has no {{text}} for column {text!r}; add it.")
    return {name: text if name == "text" or len(fields) == 1 else None for name in fields}


def texts_of(fields: Mapping[str, list[str]]) -> list[str]:
    """Each row's text, which is empty if all of its fields are."""
    if list(fields) == ["text"]:
        return fields["text"]
    rows = zip(*fields.values(), strict=True)
    return [text_of(dict(zip(fields, row, strict=True))) if any(row) else "" for row in rows]


def find_column(table: pd.DataFrame, wanted: str | int) -> int:
    """The position of the column with that name or, if there is none, that number."""
    key, names = cell_key(wanted), list(map(str, table.columns))
    matches = [i for i, name in enumerate(names) if name == wanted]
    matches = matches or [i for i, name in enumerate(names) if cell_key(name) == key]
    if len(matches) == 1:
        return matches[0]
    if not matches and key.isdecimal() and int(key) < len(names):
        return int(key)
    problem = "Several columns are called" if matches else "There is no column"
    raise NoirLensError(f"{problem} {wanted!r}; name one of {_described(table)}.")


def _infer(table: pd.DataFrame, role: str, taken: Collection[int]) -> int:
    other, usual = ("label", TEXT_NAMES) if role == "text" else ("text", LABEL_NAMES)
    names = {i: cell_key(name) for i, name in enumerate(table.columns) if i not in taken}
    names = {i: name for i, name in names.items() if name != other}
    candidates = [i for i in names if names[i] == role]
    if not candidates:
        rows = table.sample(min(len(table), 2_000), random_state=0)
        samples = {i: list(filter(None, map(cell_key, rows.iloc[:, i]))) for i in names}
        most = max(map(len, samples.values()), default=0)
        samples = {i: cells for i, cells in samples.items() if 4 * len(cells) > most}
        if role == "label":
            fit = [i for i, cells in samples.items() if len(samples) == 1 or _like_labels(cells)]
        else:
            scores = {i: _text_score(cells) for i, cells in samples.items()}
            best = max([2 if len(samples) > 1 else 1, *scores.values()])
            fit = [i for i, score in scores.items() if score == best]
        named = [i for i, name in names.items() if name in usual]
        # If the name points one way and the content another, none is left and the user is asked.
        candidates = [i for i in named if i in fit] if named and fit else named or fit
    if len(candidates) == 1:
        return candidates[0]
    raise NoirLensError(
        f"Cannot tell which column holds the {role}s, if any does; choose with {role}= or "
        f"--{role} among {_described(table)}."
    )


def _like_labels(cells: list[str]) -> bool:
    """Whether these are a few short values that repeat."""
    is_few = 2 <= len(set(cells)) <= min(limits.MAX_LABELS, len(cells) / 2)
    return is_few and max(map(len, cells)) <= 60


def _text_score(cells: list[str]) -> int:
    """0 for numbers, dates and identifiers, 1 for labels, 2 for varied words, 3 for phrases."""
    if 2 * sum(map(_is_code, cells)) > len(cells):
        return 0
    if _like_labels(cells) or len(set(cells)) == 1 < len(cells):
        return 1
    # Chinese, Japanese and Thai put no spaces between words.
    phrases = sum(" " in cell or (len(cell) > 5 and not cell.isascii()) for cell in cells)
    # Three rows of single words are too few to tell them from labels.
    return 3 if 2 * phrases > len(cells) else 1 + (len(cells) > 3)


def _is_code(cell: str) -> bool:
    has_word = _WORD.search(_MONTH.sub("", cell[:200])) and not _IDENTIFIER.fullmatch(cell)
    return not has_word and any(map(str.isdigit, cell[:200]))


def _described(table: pd.DataFrame) -> str:
    """`'name' ('first value'), ...`, short enough for a one-line message."""
    firsts = table.iloc[0, :12].items() if len(table) else ()
    shown = [f"{name!r:.40} ({cell_text(cell)[:24]!r})" for name, cell in firsts]
    return ", ".join([*shown, "..."] if table.shape[1] > 12 else shown)
