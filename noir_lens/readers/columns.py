"""Which column holds the texts and which the labels: as told, by name, or by content."""

import re
from collections.abc import Callable, Collection, Sequence

import pandas as pd

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, notify
from noir_lens.readers.cells import cell_key, cell_text

# "text" and "label" win outright. The other names win if the column's content agrees.
TEXT_NAMES = (
    *("text", "texts", "sentence", "review", "message", "content", "body", "comment"),
    *("tweet", "document", "prompt", "question", "input", "sms", "email"),
)
LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment", "answer")
USUAL_NAMES = frozenset((*TEXT_NAMES, *LABEL_NAMES))

_SAMPLE_ROWS = 2_000
_LONGEST_LABEL = 40
_WORD = re.compile(r"[^\W\d_]{2}")
_MONTH = re.compile(r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?=\W+\d)|[ap]m$")

Samples = dict[int, list[str]]


def choose_text_and_label(
    table: pd.DataFrame, text: str | int | None, label: str | int | None
) -> tuple[pd.Series, pd.Series]:
    """The two columns. Says which they are, unless it was told or there was nothing to choose."""
    if table.shape[1] < 2:
        raise NoirLensError(
            f"The data has one column, {_described(table, [0])}; put the label in a column of "
            "its own, separated from the text by a comma or a tab (a space is not enough)."
        )
    told_text, told_label = _find(table, text), _find(table, label)
    if told_text is not None and told_text == told_label:
        raise NoirLensError(f"The text and the label are both column {text!r}; name two columns.")
    text_at, label_at = told_text, told_label
    if text_at is None:
        taken = _named(table, "label") if label_at is None else [label_at]
        text_at = _infer(table, "text", TEXT_NAMES, _like_texts, taken)
    if label_at is None:
        label_at = _infer(table, "label", LABEL_NAMES, _like_labels, taken=[text_at])
    texts, labels = table.iloc[:, text_at], table.iloc[:, label_at]
    self_evident = table.shape[1] == 2 and (texts.name, labels.name) == ("text", "label")
    if None in (told_text, told_label) and not self_evident:
        notify(f"Reading texts from column {texts.name!r} and labels from {labels.name!r}.")
    return texts, labels


def choose_text(table: pd.DataFrame, text: str | int | None) -> pd.Series:
    """The column of texts. Says which it is, if there was a choice."""
    if list(table.columns) == ["0"]:
        # Nothing sets the header of a lone column apart from its texts, but the user can.
        if text is not None and cell_key(table.iat[0, 0]) == cell_key(text):
            return table.iloc[1:, 0]
        if text is None:
            notify(f"Found no header, so {cell_text(table.iat[0, 0])[:30]!r} is the first text.")
    if (position := _find(table, text)) is None:
        position = _infer(table, "text", TEXT_NAMES, _like_texts, taken=[])
        if table.shape[1] > 1:
            notify(f"Reading texts from column {table.columns[position]!r}.")
    return table.iloc[:, position]


def _find(table: pd.DataFrame, wanted: str | int | None) -> int | None:
    """The position of the column with that name or, if there is none, that number."""
    if wanted is None:
        return None
    key, names = cell_key(wanted), list(table.columns)
    matches = [i for i, name in enumerate(names) if name == wanted]
    matches = matches or _named(table, key)
    if len(matches) == 1:
        return matches[0]
    if not matches and key.isdecimal() and int(key) < len(names):
        return int(key)
    problem = "Several columns are called" if matches else "There is no column"
    raise NoirLensError(
        f"{problem} {wanted!r}; give the name, or the number from 0, "
        f"of one of {_described(table, range(len(names)))}."
    )


def _named(table: pd.DataFrame, key: str) -> list[int]:
    return [i for i, name in enumerate(table.columns) if cell_key(name) == key]


def _infer(
    table: pd.DataFrame,
    role: str,
    usual_names: Sequence[str],
    fitting: Callable[[Samples], list[int]],
    taken: Collection[int],
) -> int:
    names = {i: cell_key(name) for i, name in enumerate(table.columns) if i not in taken}
    candidates = [i for i, name in names.items() if name == role]
    if not candidates:
        samples = _samples(table, names)
        named = [i for i, name in names.items() if name in usual_names]
        fit = list(samples) if len(samples) == 1 else fitting(samples)
        # If the name points one way and the content another, none is left and the user is asked.
        candidates = [i for i in named if i in fit] if named and fit else named or fit
    if len(candidates) == 1:
        return candidates[0]
    raise NoirLensError(
        f"Cannot tell which column holds the {role}s; choose with {role}= or --{role} "
        f"among {_described(table, range(table.shape[1]))}."
    )


def _samples(table: pd.DataFrame, positions: Collection[int]) -> Samples:
    """The filled cells of rows from all over the table, for the columns that are mostly filled."""
    rows = table.sample(min(len(table), _SAMPLE_ROWS), random_state=0)
    filled = {i: list(filter(None, map(cell_key, rows.iloc[:, i]))) for i in positions}
    most = max(map(len, filled.values()), default=0)
    return {i: cells for i, cells in filled.items() if 4 * len(cells) > most}


def _like_labels(samples: Samples) -> list[int]:
    """Columns of a few short values that repeat."""
    return [
        i
        for i, cells in samples.items()
        if 2 <= len(set(cells)) <= min(limits.MAX_LABELS, len(cells) / 2)
        and max(map(len, cells)) <= _LONGEST_LABEL
    ]


def _like_texts(samples: Samples) -> list[int]:
    """Columns of varied words. Those with several words to a cell beat names and identifiers."""
    labels = _like_labels(samples)
    worded = {
        i: cells
        for i, cells in samples.items()
        if i not in labels and len(set(cells)) > 1 and _mostly(cells, _is_worded)
    }
    phrases = [i for i, cells in worded.items() if _mostly(cells, _is_phrase)]
    return phrases or list(worded)


def _mostly(cells: list[str], test: Callable[[str], bool]) -> bool:
    return 2 * sum(map(test, cells)) > len(cells)


def _is_worded(cell: str) -> bool:
    """Whether there is a word in it, as there is none in a number or a date."""
    return _WORD.search(_MONTH.sub("", cell[:200])) is not None


def _is_phrase(cell: str) -> bool:
    # Chinese, Japanese and Thai put no spaces between words.
    return " " in cell or (len(cell) > 5 and not cell.isascii())


def _described(table: pd.DataFrame, positions: Sequence[int], most: int = 12) -> str:
    """`'name' ('first value'), ...`, short enough for a one-line message."""
    shown = [
        f"{table.columns[i]!r:.40} ({cell_text(table.iat[0, i])[:24]!r})" for i in positions[:most]
    ]
    return ", ".join([*shown, "..."] if len(positions) > most else shown)
