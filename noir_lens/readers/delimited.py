"""Text with separators, as rows of cells."""

import csv
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import clevercsv

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, notify
from noir_lens.readers.cells import cell_key
from noir_lens.readers.columns import TEXT_NAMES
from noir_lens.readers.headers import is_usual_name

_MARKS = ",;\t|"
_NONE = "\udc00"  # Half of a character, which no text holds.
_SPELLED = {"none": _NONE, "tab": "\t", "\\t": "\t"}
_QUOTED_CELL = re.compile(rf'"(?<![^{_MARKS}\n ]")(?:[^"]++|"")*+"(?![^{_MARKS}\n])')
# Commas and semicolons as prose has them, unless they follow a row's number.
_PUNCTUATION = re.compile(r"^(\d+[,;] )|[,;](?= )|(?<=\d),(?=\d{3}\b)")
_FIELD_LIMIT = threading.Lock()


def first_line_names(text: str) -> list[bool]:
    """For each cell of the first line, whether it is a usual name for a column."""
    cells = re.split(f"[{_MARKS}]", text[:1000].strip().partition("\n")[0])
    return [bool(is_usual_name(cell.strip('" '))) for cell in cells]


def split_rows(text: str, path: Path, sep: str | None, labelled: bool) -> list[list[str]]:
    """The rows, empty ones included. A row that could be misread is refused by its line number."""
    text = re.sub(r"\Asep=.\n", "", text)  # Excel's hint
    separator = _separator(text, path, labelled) if sep is None else _SPELLED.get(sep, sep)
    if len(separator) != 1 or separator in '"\r\n':
        raise NoirLensError(f"sep={sep!r} will not do; give one character, 'tab' or 'none'.")
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
    with _FIELD_LIMIT:  # The limit is the whole process's, so it is put back.
        usual = csv.field_size_limit(limits.MAX_FILE_BYTES)
        try:
            records = list(_records(lines, separator))
        finally:
            csv.field_size_limit(usual)
    sound = [cells for n_lines, cells in records[:10_000] if cells and n_lines == 1]
    values = ((len(row), i, cell.strip()) for row in sound for i, cell in enumerate(row))
    seen = {value for value in values if value[2].strip('"')}

    def as_typed(line: str) -> list[str]:
        return line[:-1].split(separator)

    def are_rows(span: list[str]) -> bool:
        """Whether some column has, in each of these lines, a value that it has in sound rows."""
        split = list(map(as_typed, span))
        columns = enumerate(zip(*split, strict=False))
        return any(
            all((len(row), i, cell.strip()) in seen for row, cell in zip(split, cells, strict=True))
            for i, cells in columns
        )

    # Two stray quotes, lines apart, would make one text of the rows from one to the other.
    may_swallow = sep is None and any(len(row) > 1 for row in sound)
    rows: list[list[str]] = []
    end = n_stray = 0
    for n_lines, cells in records:
        start, end = end, end + n_lines
        if cells is None or (n_lines > 1 and may_swallow and are_rows(lines[start:end])):
            if separator != _NONE and not are_rows(lines[start:end]):
                raise NoirLensError(
                    f"Line {start + 1} of {path} has an unmatched quote; put the text in "
                    'quotes and double those inside it, as in "a ""b"" c".'
                )
            rows += map(as_typed, lines[start:end])
            n_stray += 1
        else:
            rows.append(cells)
    if n_stray:
        notify(f"Kept the stray quotes of {n_stray} row(s) as text.")
        typed = [as_typed(line) if line != "\n" else [] for line in lines]
        quoted = [line for line in lines if _QUOTED_CELL.search(line)]
        needs_quotes = 2 * len(quoted) >= len(rows) or any('""' in line for line in quoted)
        if not needs_quotes and list(map(len, typed)) == list(map(len, rows)):
            return typed
    return rows


def _separator(text: str, path: Path, labelled: bool) -> str:
    """CleverCSV's choice. It is not shown what is in quotes, since prose there misleads it."""
    sample = _QUOTED_CELL.sub("x", text[:2_000_000]).split("\n")[:500]
    lines = list(filter(str.strip, sample))[:200]
    bare = [_PUNCTUATION.sub(r"\1", line) for line in lines]
    is_table = _share_with_marks(bare) > 1 / 2
    if not any(len(names) > 1 and any(names) for names in map(first_line_names, lines[:5])):
        is_prose = not is_table and not (labelled and _share_with_marks(lines) > 3 / 4)
        if is_prose or (not labelled and cell_key(lines[0]) in TEXT_NAMES):
            return _NONE
    outline = [re.sub(f"[^{_MARKS}]+", "x", line) for line in (bare if is_table else lines)]
    dialect = clevercsv.Detector().detect("\n".join(outline), delimiters=list(_MARKS))
    if dialect is None or (is_table and not dialect.delimiter):
        raise NoirLensError(
            f"Cannot tell what separates the columns of {path}; name it with sep= or --sep, "
            "as in ';', 'tab', or 'none' for one text a line."
        )
    return dialect.delimiter or _NONE


def _share_with_marks(lines: list[str]) -> float:
    return sum(any(mark in line for mark in _MARKS) for line in lines) / max(len(lines), 1)


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's number of lines, and its cells, which are `None` if quotes do not pair up."""
    start = 0
    while start < len(lines):
        rest, done = map(lines.__getitem__, range(start, len(lines))), 0
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield reader.line_num - done, cells
                done = reader.line_num
            return
        except csv.Error:
            yield 1, None
            start += done + 1
