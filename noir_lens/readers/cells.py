"""One cell of a table, as text and as a key to compare by."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from noir_lens.core.messages import NoirLensError

_NUMBER = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|\.\d+)(e[+-]?\d{1,2})?")


def cell_text(cell: Any) -> str:
    """The cell as it would be typed, without outer spaces. Empty if the cell is missing."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        # JSON can hold half of an emoji, which tokenizers refuse.
        return (cell if cell.isascii() else cell.encode(errors="replace").decode()).strip()
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return str(cell)


def cell_key(cell: Any) -> str:
    """The same string for `Spam`, `spam ` and `spam.`, and for 0, "0" and "0.0"."""
    plain = unicodedata.normalize("NFKC", cell_text(cell)).replace("\u200b", "")
    key = " ".join(plain.casefold().split())
    key = key.removesuffix(".") or key
    return cell_text(float(key.replace(",", "."))) if is_number(key) else key


def is_number(key: str) -> bool:
    return _NUMBER.fullmatch(key) is not None


def column_texts(column: pd.Series) -> list[str]:
    """`cell_text` of each cell, in a column that has to hold single values."""
    cells = column.tolist()
    if any(issubclass(kind, Mapping | list | tuple | np.ndarray) for kind in set(map(type, cells))):
        raise NoirLensError(
            f"The column {column.name!r} holds lists or objects; "
            "give each row one text and one label, or choose another column."
        )
    return list(map(cell_text, cells))
