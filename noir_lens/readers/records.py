"""JSON and JSON Lines, as a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, listing
from noir_lens.readers.headers import table_from_rows

_GAP = re.compile(r"[\s,\ufeff]*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(text))


def table_from_json(text: str, path: Path) -> pd.DataFrame:
    """Reads records, lists of cells or of texts, an object of columns, and a wrapper of those."""
    try:
        values = list(_values(text))
    except json.JSONDecodeError as error:
        raise NoirLensError(
            f"Line {error.lineno} of {path} is not valid JSON ({error.msg}); mend or remove it."
        ) from error
    except (RecursionError, ValueError) as error:
        raise NoirLensError(f"{path} is too deep or large a JSON value; give flat rows.") from error
    return _table(values[0] if len(values) == 1 else values, path)


def _values(text: str) -> Iterator[Any]:
    """The top-level values: one in a JSON file, one per line in JSON Lines."""
    decoder, position = json.JSONDecoder(strict=False), 0
    while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        yield value


def _table(value: Any, path: Path) -> pd.DataFrame:
    if isinstance(value, dict):
        return _table_from_object(value, path)
    rows = [row for row in value if row is not None] if isinstance(value, list) else [value]
    kinds = set(map(type, rows))
    if kinds <= {dict}:
        return pd.DataFrame(rows, dtype=object)
    if kinds == {list}:
        return table_from_rows(rows)
    if kinds == {str}:
        return pd.DataFrame({"text": rows}, dtype=object)
    raise NoirLensError(f'{path} holds no table; give rows like {{"text": ..., "label": ...}}.')


def _table_from_object(value: dict[str, Any], path: Path) -> pd.DataFrame:
    parts = list(value.values())
    tables = [key for key, part in value.items() if _holds_rows(part)]
    if len(tables) > 1:
        raise NoirLensError(f"{path} holds the tables {listing(tables)}; put one in its own file.")
    if tables:
        # pandas' "split" layout keeps the header apart from the rows.
        rows, header = value[tables[0]], value.get("columns")
        has_header = isinstance(header, list) and isinstance(rows[0], list)
        return _table([header, *rows] if has_header else rows, path)
    if parts and all(isinstance(part, dict) for part in parts):
        # Columns keyed by row number, as pandas writes them, or records keyed by an identifier.
        by_column = all(key.isdecimal() for key in parts[0])
        return pd.DataFrame(value if by_column else parts, dtype=object)
    if parts and all(isinstance(part, list) for part in parts):
        if len(set(map(len, parts))) > 1:
            raise NoirLensError(f"The columns of {path} differ in length; give each every row.")
        return pd.DataFrame(value, dtype=object)
    return pd.DataFrame([value], dtype=object)


def _holds_rows(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and isinstance(part[0], dict | list)
