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
    sound = [cells for start, end, cells in records[:10_000] if cells and end == start + 1]
    seen = set().union(*map(_traits, sound))

    def are_rows(start: int, end: int) -> bool:
        filled = filter(str.strip, lines[start:end])
        return all(seen & _traits(line.split(separator)) for line in filled)

    # Two stray quotes, lines apart, would make one text of the rows from one to the other.
    strays = {i for i, end, cells in records if cells is None or (end > i + 1 and are_rows(i, end))}
    # Programs quote with care. Only tabs in a file that claims no format suggest a raw dump.
    is_dump = not sep and separator == "\t" and not re.search(r"\.[ct]sv", path.name, re.I)
    if strays and not is_dump and _is_well_quoted(text, separator):
        notify(f"Line {min(strays) + 1} quotes what looks like rows; reading it as one text.")
        strays.clear()
    if not strays:
        return [cells or [] for _, _, cells in records]

    typed = [line[:-1].split(separator) if line != "\n" else [] for line in lines]
    rows: list[list[str]] = []
    for start, end, cells in records:
        if cells is None and separator != _NONE and not are_rows(start, end):
            raise NoirLensError(
                f"Line {start + 1} of {path} has an unmatched quote; put the text in "
                'quotes and double those inside it, as in "a ""b"" c".'
            )
        rows += typed[start:end] if start in strays else [cells or []]
    notify(f"Kept the stray quotes of {len(strays)} row(s) as text.")
    quoted = [line for line in lines if _QUOTED_CELL.search(line)]
    needs_quotes = 2 * len(quoted) >= len(rows) or any('""' in line for line in quoted)
    return rows if needs_quotes or list(map(len, typed)) != list(map(len, rows)) else typed


def _traits(row: list[str]) -> set[tuple[int, int, str]]:
    """What a row may share with others: in a column, a label, or an identifier but for digits."""
    short = {i: cell.strip() for i, cell in enumerate(row) if len(cell) < 100 and cell.strip('"\n')}
    return {(len(row), i, re.sub(r"\d+", "0", cell)) for i, cell in short.items()}


def _is_well_quoted(text: str, separator: str) -> bool:
    """Whether every quote belongs to a quoted cell, as in a file that a program wrote."""
    edge = f"[^{re.escape(separator)}\n]"
    return '"' not in re.sub(rf'(?<!{edge}) *"(?:[^"]++|"")*+"(?!{edge})', "", text)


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


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, int, list[str] | None]]:
    """Each record's range of lines, and its cells, which are `None` if quotes do not pair up."""
    start = 0
    while (first := start) < len(lines):
        rest = map(lines.__getitem__, range(first, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, (start := first + reader.line_num), cells
        except csv.Error:
            yield start, (start := start + 1), None
