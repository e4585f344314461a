"""One cell of a table, as text and as a key to compare by."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

is_number = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|\.\d+)(e[+-]?\d{1,2})?").fullmatch


def cell_text(cell: Any) -> str:
    """The cell as it would be typed, without outer spaces. Empty if the cell is missing."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        return cell.strip()
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    is_whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if is_whole else cell)


def cell_key(cell: Any) -> str:
    """The same string for `Spam`, `spam ` and `spam.`, and for 0, "0" and "0.0"."""
    plain = unicodedata.normalize("NFKC", cell_text(cell)).replace("\u200b", "")
    key = " ".join(plain.casefold().split())
    key = key.removesuffix(".") or key
    return cell_text(float(key.replace(",", "."))) if is_number(key) else key
