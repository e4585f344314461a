"""Rows of cells as a table: titles dropped, the header found or its absence noticed."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress, takewhile
from typing import Any

import pandas as pd

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.readers.cells import cell_key, cell_text, is_number
from noir_lens.readers.columns import USUAL_NAMES

_MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 1_000
_WORDS_IN_A_NAME = 3
_WORDS_IN_A_SURVEY_QUESTION = 12

Rows = Sequence[Sequence[Any]]
Keys = tuple[str, ...]


def table_from_rows(rows: Rows) -> pd.DataFrame:
    """A column without a header is named by its number, from 0."""
    is_filled = [any(map(cell_text, row)) for row in rows]
    filled = list(compress(rows, is_filled))
    if not filled:
        return pd.DataFrame()
    start, has_header = _find_start([tuple(map(cell_key, row)) for row in filled[:_SAMPLE_ROWS]])
    header = filled[start] if has_header else ()
    # Files that were joined end to end repeat their header.
    body = [row for row in filled[start:] if row != header]
    width = len(header) or _commonest([len(row) for row in body])
    if wide := next((row for row in body if len(row) > width and _filled(row[width:])), None):
        raise NoirLensError(
            f"Row {rows.index(wide) + 1} ({cell_text(wide[0])[:30]!r}, ...) has {len(wide)} cells "
            f"where the table has {width}; put quotes around a text that holds the separator."
        )
    if start:
        notify(f"Skipped {start} title row(s) above the table.")
    if empty := is_filled.count(False):
        notify(f"Skipped {empty} empty row(s).")

    table = pd.DataFrame(body, dtype=object).iloc[:, :width]
    names = list(map(cell_text, header)) or [""] * width
    table.columns = pd.Index([name or str(i) for i, name in enumerate(names)][: table.shape[1]])
    named_width = max((i + 1 for i, name in enumerate(names) if name), default=width)
    if overflowing := sum(_filled(row[named_width:]) > 0 for row in body if len(row) > named_width):
        notify(f"{overflowing} row(s) go on past the last named column; their texts may be cut.")
    return table


def _find_start(rows: list[Keys]) -> tuple[int, bool]:
    """The table's first row, and whether that is a header.

    A row that shares a label with another row is data. Any header lies above the first of those.
    """
    least = 2 if any(_filled(row) > 1 for row in rows) else 1
    candidates = [i for i, row in enumerate(rows[:_MOST_TITLE_ROWS]) if _filled(row) >= least]
    if not candidates or least == 1:
        return 0, not USUAL_NAMES.isdisjoint(rows[0])
    labels = _repeated_cells(rows)
    above_data = list(takewhile(lambda i: labels.isdisjoint(enumerate(rows[i])), candidates))
    for i in candidates[: len(above_data) + 1]:
        if _is_surely_header(rows[i], labels):
            return i, True
    if len(above_data) < len(candidates) and len(rows) > _MOST_TITLE_ROWS:
        # With this many rows every label repeats, so these are titles or tiers of the header.
        short = [i for i in above_data if _most_words(rows[i]) <= _WORDS_IN_A_NAME]
        if short:
            return short[-1], True
    first = candidates[0]
    like_names = _most_words(rows[first]) <= _WORDS_IN_A_SURVEY_QUESTION
    has_header = bool(above_data) and like_names and not any(map(is_number, rows[first]))
    if has_header:
        notify(f"Taking the first row ({listing(rows[first], 3)}) as the header.")
    return first, has_header


def _is_surely_header(row: Keys, labels: set[tuple[int, str]]) -> bool:
    """Whether it has a usual column name, or is the 0, 1, ... that pandas writes for none."""
    names = list(filter(None, row))
    return names == [str(i) for i in range(len(names))] or any(
        name in USUAL_NAMES and (i, name) not in labels for i, name in enumerate(row)
    )


def _repeated_cells(rows: list[Keys]) -> set[tuple[int, str]]:
    """(column, value) for the values that repeat in columns of few values."""
    counts = Counter(cell for row in set(rows) for cell in enumerate(row) if cell[1])
    variety = Counter(column for column, _ in counts)
    most = 2 * limits.MAX_LABELS
    return {cell for cell, count in counts.items() if count > 1 and variety[cell[0]] <= most}


def _most_words(row: Keys) -> int:
    return max(len(cell.split()) for cell in row)


def _filled(cells: Sequence[Any]) -> int:
    return sum(map(bool, map(cell_text, cells)))


def _commonest(widths: list[int]) -> int:
    return Counter(widths).most_common(1)[0][0]
