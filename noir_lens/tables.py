"""Tables on disk, in which users' text stays text."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from noir_lens.core.messages import NoirLensError
from noir_lens.core.storage import StrPath, write_atomically

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def write_table(frame: pd.DataFrame, path: StrPath) -> Path:
    """Write CSV, TSV or JSON Lines in UTF-8, by the suffix, and return the path."""
    return write_atomically(path, table_text(frame, path).encode())


def table_text(frame: pd.DataFrame, path: StrPath = "table.csv") -> str:
    """What a file of that name would hold.

    In CSV and TSV, a text that a spreadsheet would run as a formula gets a leading apostrophe,
    unless it is a negative number. JSON Lines holds every text exactly.
    """
    suffix = Path(path).suffix.lower()
    frame = encodable(frame)
    if suffix == ".jsonl":
        return frame.to_json(
            orient="records", lines=True, force_ascii=False, date_format="iso", double_precision=15
        )
    if suffix in _SEPARATORS:
        inert = _each_cell(frame, _inert).rename(columns=_inert)
        return inert.to_csv(
            sep=_SEPARATORS[suffix], index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
        )
    raise NoirLensError(f"Cannot tell the format of {path}; end it in .csv, .tsv or .jsonl.")


def encodable(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with "?" for half of an emoji and for stray bytes, which UTF-8 cannot hold."""

    def mended(cell: Any) -> Any:
        cell = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
        return cell.encode(errors="replace").decode() if isinstance(cell, str) else cell

    return _each_cell(frame, mended)


def _each_cell(frame: pd.DataFrame, change: Callable[[Any], Any]) -> pd.DataFrame:
    """Unlike `DataFrame.map`, this does not turn whole numbers beside a gap into floats."""
    cells = np.frompyfunc(change, 1, 1)(frame.astype(object).to_numpy())
    return pd.DataFrame(cells, columns=frame.columns, dtype=object)


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
