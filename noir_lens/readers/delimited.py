"""Text with separators, as rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import clevercsv

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, notify
from noir_lens.readers.cells import cell_key
from noir_lens.readers.columns import TEXT_NAMES, USUAL_NAMES

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 50_000
_EXCEL_HINT = re.compile(r"\Asep=.\n")
_QUOTED_CELL = re.compile(rf'"(?<![^{_SEPARATORS}\n ]")(?:[^"]++|"")*+"(?![^{_SEPARATORS}\n])')
_LABEL_THEN_SPACE = re.compile(rf"([+-]?\d+|__label__\S+) +[^{_SEPARATORS} ][^\t]*")


def is_plain_lines(text: str, path: Path) -> bool:
    """Whether this is one text per line, in which commas and quotes are only punctuation."""
    lines = _first_lines(text)
    if path.suffix.lower() in (".csv", ".tsv"):
        # Whatever the suffix claims, commas with a space after each are those of prose.
        tabular = sum(bool(re.search(r',[^ ]|, "|,$|[;\t|]', line)) for line in lines)
        if 2 * tabular > len(lines) or any(line.startswith('"') for line in lines):
            return False
    return not _names_columns(lines[0]) and 2 * sum("\t" in line for line in lines) <= len(lines)


def split_rows(text: str, path: Path) -> list[list[str]]:
    """The rows, empty ones included. A row that could be misread is refused by its line number."""
    text = _EXCEL_HINT.sub("", text)
    separator = _separator(text, path)
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
    records = list(_records(lines, separator))
    plain = [cells for span, cells in records if cells and len(span) == 1]
    looks_like_row = _RowLikeness(plain)

    rows, n_stray = [], 0
    for span, cells in records:
        # Two stray quotes, lines apart, would otherwise make one text of the rows between them.
        apart = (lines[i].split(separator) for i in span if lines[i].strip())
        if cells is not None and (len(span) == 1 or not all(map(looks_like_row, apart))):
            rows.append(cells)
            continue
        n_stray += 1
        rows += [lines[i].split(separator) for i in span]
        if separator != _NO_SEPARATOR and not looks_like_row(rows[-1]):
            raise NoirLensError(
                f"Line {span.start + 1} of {path} has an unmatched quote; put the text in "
                'quotes and double those inside it, as in "a ""b"" c".'
            )
    if n_stray:
        notify(f"Kept the stray quotes of {n_stray} row(s) as text.")
        return _without_quoting(lines, separator, rows)
    return rows


def _separator(text: str, path: Path) -> str:
    # What is inside quotes says nothing about the separator, and prose there misleads CleverCSV.
    lines = _first_lines(_QUOTED_CELL.sub("x", text, count=100 * _SAMPLE_LINES))
    if cell_key(lines[0]) in TEXT_NAMES and not any(map(_names_columns, lines[1:3])):
        return _NO_SEPARATOR
    if all(map(_LABEL_THEN_SPACE.fullmatch, lines)):
        raise NoirLensError(
            f"{path} has only a space between each label and its text; put a tab there instead."
        )
    # Every row has the separator, whereas punctuation is missing from some.
    outline = [re.sub(f"[^{_SEPARATORS}]+", "x", line) for line in lines]
    spread = {mark: sum(mark in line for line in outline) for mark in _SEPARATORS}
    widest = [mark for mark, count in spread.items() if count == max(spread.values())]
    candidates = ["\t"] if "\t" in widest else widest  # A tab is never punctuation.
    dialect = clevercsv.Detector().detect("\n".join(outline), delimiters=candidates)
    if dialect is None:
        raise NoirLensError(f"Cannot tell what separates the columns of {path}; save it as CSV.")
    return dialect.delimiter or _NO_SEPARATOR


def _first_lines(text: str) -> list[str]:
    lines = text.lstrip()[:_SAMPLE_CHARACTERS].split("\n")
    return [line for line in lines if line.strip()][:_SAMPLE_LINES] or [""]


def _names_columns(line: str) -> bool:
    names = [cell_key(cell.strip('"')) for cell in re.split(f"[{_SEPARATORS}]", line)]
    return not USUAL_NAMES.isdisjoint(names) and all(name.count(" ") < 2 for name in names)


def _records(lines: list[str], separator: str) -> Iterator[tuple[range, list[str] | None]]:
    """Each record's lines and cells. A line whose quotes do not pair up has `None` for cells."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_FILE_BYTES))
    start = 0
    while start < len(lines):
        offset, rest = start, map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield range(start, offset + reader.line_num), cells
                start = offset + reader.line_num
        except csv.Error:
            yield range(start, start + 1), None
            start += 1


class _RowLikeness:
    """Tells whether cells could be a row of a table: as many as usual, and a value seen before."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.width = max((widths := Counter(map(len, rows))), key=widths.__getitem__, default=0)
        sample = rows[:: 1 + len(rows) // 10_000]
        self.seen = {(i, cell.strip()) for row in sample for i, cell in enumerate(row) if cell}

    def __call__(self, cells: list[str]) -> bool:
        values = enumerate(map(str.strip, cells))
        return len(cells) == self.width and not self.seen.isdisjoint(values)


def _without_quoting(lines: list[str], separator: str, rows: list[list[str]]) -> list[list[str]]:
    """The rows with all of their quotes, if the file has no use for quoting; else `rows`."""
    literal = [line.removesuffix("\n").split(separator) for line in lines]
    same_shape = [len(row) or 1 for row in rows] == list(map(len, literal))
    quoted = sum(any(map(_QUOTED_CELL.fullmatch, row)) for row in literal)
    doubled = any('""' in line and line.count('"') % 2 == 0 for line in lines)
    return literal if same_shape and not doubled and 2 * quoted < len(rows) else rows
