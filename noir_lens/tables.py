"""Tables on disk, in which users' text stays text."""

import csv
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError
from noir_lens.core.storage import StrPath, write_atomically

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_table(frame: pd.DataFrame, path: StrPath) -> Path:
    """Write CSV, TSV or JSON Lines in UTF-8, by the suffix, and return the path."""
    return write_atomically(path, table_text(frame, path).encode(errors="replace"))


def table_text(frame: pd.DataFrame, path: StrPath = "table.csv") -> str:
    """What a file of that name would hold.

    In CSV and TSV, a text that a spreadsheet would run as a formula gets a leading apostrophe.
    JSON Lines holds every text exactly.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".jsonl":
        return frame.to_json(orient="records", lines=True, force_ascii=False, date_format="iso")
    if suffix in _SEPARATORS:
        inert = frame.astype(object).map(_inert).rename(columns=_inert)
        return inert.to_csv(
            sep=_SEPARATORS[suffix], index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
        )
    raise NoirLensError(f"Cannot tell the format of {path}; end it in .csv, .tsv or .jsonl.")


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
