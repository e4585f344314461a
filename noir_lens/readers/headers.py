"""Rows of cells as a table: titles dropped, and the header found or its absence noticed."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice, takewhile
from typing import Any

import pandas as pd

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.readers.cells import cell_key, cell_text, is_number
from noir_lens.readers.columns import LABEL_NAMES, TEXT_NAMES

_NAMES = "|".join((*TEXT_NAMES, *LABEL_NAMES, "id", "description", "response"))
_USUAL_NAME = re.compile(rf"([a-z]+_)*({_NAMES})s?(_[a-z]+)*|(review|comment|message) text", re.I)
_MAYBE_NAME = re.compile(r'([^,;!"\s]+ ?){0,3}+|([^,;!"\s\d]+ ?){1,12}+')
_PANDAS_NUMBERS = [("0", "1"), ("0", "1", "2"), ("", "0"), ("", "0", "1")]

Keys = tuple[str, ...]
is_usual_name = _USUAL_NAME.fullmatch


def table_from_rows(
    rows: Sequence[Sequence[Any]], header: bool | int | None = None, wanted: Collection[str] = ()
) -> pd.DataFrame:
    """A column without a header is named by its number. `wanted` has names that the user gave."""
    filled = list(islice((i for i, row in enumerate(rows) if any(map(cell_text, row))), 1_000))
    if not filled:
        return pd.DataFrame()
    sample = {i: tuple(map(cell_key, rows[i])) for i in filled}
    width = Counter(map(len, sample.values())).most_common(1)[0][0]
    if header is None and all(len(row) == 1 for row in sample.values()):
        start, has_header = _start_of_column({i: cell_text(rows[i][0]) for i in filled[:5]}, wanted)
    elif header is None or header is True:
        start, has_header = _start_of_table(sample, header, wanted)
    elif header is False or header in range(len(rows)):
        start, has_header = int(header), header is not False
    else:
        raise NoirLensError(f"header={header!r} will not do; give True, False or a row's number.")
    if titles := sum(i < start for i in filled):
        notify(f"Skipped {titles} title row(s) above the table.")

    names = rows[start] if has_header else ()
    width = len(names) or width
    body = list(rows[start + has_header :])
    while body and not body[-1]:
        body.pop()
    if width > 1:  # Files that were joined end to end repeat their header.
        if blank := sum(not row for row in rows):
            notify(f"Skipped {blank} empty row(s).")
        if repeats := body.count(names) if names else 0:
            notify(f"Skipped {repeats} repeat(s) of the header.")
        body = [row for row in body if row and row != names]
    if wide := next((r for r in body if len(r) > width and any(map(cell_text, r[width:]))), None):
        raise NoirLensError(
            f"Row {rows.index(wide) + 1} ({cell_text(wide[0])[:30]!r}, ...) has {len(wide)} cells "
            f"where the table has {width}; put quotes around a text that holds the separator, "
            "or give the right one with sep= or --sep ('none' for one text a line)."
        )
    table = pd.DataFrame(body, dtype=object).reindex(columns=range(width))
    named = [cell_text(name) for name in names] or (["text"] if width == 1 else [""] * width)
    last = max((i + 1 for i, name in enumerate(named) if name), default=width)
    if last < width and (over := sum(any(map(cell_text, row[last:])) for row in body)):
        notify(f"{over} row(s) go on past the last named column; their texts may be cut.")
    return table.set_axis([name or str(i) for i, name in enumerate(named)], axis=1)


def _start_of_column(cells: dict[int, str], wanted: Collection[str]) -> tuple[int, bool]:
    """The first row of a lone column, and whether that is a header. Only its name can tell."""
    first = min(cells)
    named = [i for i, cell in cells.items() if is_usual_name(cell) or cell_key(cell) in wanted]
    if named and (named[0] - 1 not in cells or cell_key(cells[named[0]]) in wanted):
        return named[0], True
    if named or (_MAYBE_NAME.fullmatch(cells[first]) and not cells[first].endswith(".")):
        raise _unsure([cells[first]])
    notify(f"Found no header, so {cells[first][:30]!r} is the first text.")
    return 0, False


def _start_of_table(
    rows: dict[int, Keys], header: bool | None, wanted: Collection[str]
) -> tuple[int, bool]:
    """The first row below any titles, and whether that is a header."""
    labels, numeric = _patterns(set(rows.values()))
    has_pattern = bool(labels or numeric)

    def is_data(row: Keys) -> bool:
        return any((j, c) in labels or (j in numeric and is_number(c)) for j, c in enumerate(row))

    def is_title(row: Keys) -> bool:
        # A header that fills only its last cell is that of a column beside pandas' index.
        return len(row) == 1 or (sum(map(bool, row)) == 1 and not row[-1] and not is_data(row))

    top = [i for i in islice(rows, 20) if not is_title(rows[i])] or [min(rows)]
    above = list(takewhile(lambda i: not is_data(rows[i]), top))
    for i in (above if has_pattern or not header else []) or top[:1]:
        names = [cell for j, cell in enumerate(rows[i]) if (j, cell) not in labels]
        if any(is_usual_name(name) or name in wanted for name in names):
            return i, True
    is_pandas = rows[top[0]] in _PANDAS_NUMBERS
    if is_pandas and not header and rows[top[0]][0] and 0 in numeric and (0, "0") not in labels:
        raise _unsure(rows[top[0]])  # It may as well be the first of some numbered rows.
    if header or is_pandas:
        return top[0], True
    maybe = [i for i in above if all(map(_MAYBE_NAME.fullmatch, rows[i]))]
    if has_pattern and not maybe:
        return top[0], False
    row, *others = [rows[i] for i in maybe] or [rows[top[0]]]
    is_short = all(cell.count(" ") < 3 or cell.endswith(("?", ":")) for cell in row)
    if others or not (has_pattern and is_short) or any(map(is_number, row)):
        raise _unsure(row)
    notify(f"Taking the row {listing(row, 3)} as the header.")
    return maybe[0], True


def _unsure(row: Sequence[str]) -> NoirLensError:
    return NoirLensError(
        f"Cannot tell whether the row {listing(row, 3)} is a header; say so with header=True or "
        "header=False (--header or --no-header), or give the header's row, counted from 0 "
        "(header=2 or --header-row 2)."
    )


def _patterns(rows: set[Keys]) -> tuple[set[tuple[int, str]], set[int]]:
    """What marks a row as data: the (column, value) of labels, and the columns of numbers."""
    labels, numeric = set(), set()
    for i, column in pd.DataFrame(list(rows)).items():
        counts = Counter(cell for cell in column.dropna() if cell)
        repeated = {cell: n for cell, n in counts.items() if n > 1}
        if len(counts) <= 2 * limits.MAX_LABELS and 2 * sum(repeated.values()) >= counts.total():
            labels |= {(i, cell) for cell in repeated}
        if 2 * sum(n for cell, n in counts.items() if is_number(cell)) > counts.total():
            numeric.add(i)
    return labels, numeric
