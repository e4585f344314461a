"""JSON, Parquet and spreadsheets, whose cells need no splitting."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, check_choice, first_line, import_extra, listing
from noir_lens.readers.files import check_size
from noir_lens.readers.huggingface import with_class_names

_GAP = re.compile(r"[\s,\ufeff]*")


def read_json(text: str, path: Path) -> pd.DataFrame | list[list[Any]]:
    """A table, or rows of cells. JSON has one value at the top, and JSON Lines one on each line."""
    decoder, values, position = json.JSONDecoder(strict=False), [], 0
    try:
        while (position := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        raise NoirLensError(
            f"Line {error.lineno} of {path} is not valid JSON ({error.msg}); mend or remove it."
        ) from error
    except (RecursionError, ValueError) as error:
        raise NoirLensError(f"{path} is too deep or large a JSON value; give flat rows.") from error
    rows = values[0] if len(values) == 1 and isinstance(values[0], dict | list) else values
    rows = _rows_of_object(rows, path) if isinstance(rows, dict) else rows
    kinds = {type(row) for row in rows if row is not None}
    if kinds == {str}:
        return pd.DataFrame({"text": rows}, dtype=object)
    if kinds <= {dict}:
        return pd.DataFrame([row or {} for row in rows], dtype=object)
    if kinds == {list}:
        return [row or [] for row in rows]
    raise NoirLensError(f'{path} holds no table; give rows like {{"text": ..., "label": ...}}.')


def _rows_of_object(value: dict[str, Any], path: Path) -> list[Any]:
    parts, kinds = list(value.values()), set(map(type, value.values()))
    lists = {key: part for key, part in value.items() if isinstance(part, list) and part}
    tables = [key for key, part in lists.items() if isinstance(part[0], dict | list)]
    is_split = "columns" in lists  # pandas' "split" layout keeps the header apart from the rows.
    is_even = kinds == {list} and len(set(map(len, parts))) == 1
    if is_even and len(tables) < len(parts) and not is_split:
        tables = []  # These are columns that hold lists or objects.
    if len(tables) > 1:
        raise NoirLensError(f"{path} holds the tables {listing(tables)}; put one in its own file.")
    if tables:
        rows = value[tables[0]]
        is_split = is_split and isinstance(rows[0], list)
        return [dict(zip(value["columns"], row)) for row in rows] if is_split else rows  # noqa: B905
    if kinds == {dict} and not all(key.isdecimal() for key in parts[0]):
        return parts  # Records keyed by an identifier, and not columns keyed by row number.
    if kinds == {list} and not is_even:
        raise NoirLensError(f"The columns of {path} differ in length; give each every row.")
    is_columns = kinds in ({dict}, {list})
    return pd.DataFrame(value, dtype=object).to_dict("records") if is_columns else [value]


def read_parquet(path: Path) -> pd.DataFrame:
    """The table, with class names if Hugging Face wrote the file."""
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(f"Unpacked, {path}", sum(group.total_byte_size for group in groups))
            table = file.read()
    except (ArrowException, OSError) as error:
        raise _damaged(path, "Parquet file", error) from error
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    names = {name: kind.get("names") for name, kind in features.items() if isinstance(kind, dict)}
    return with_class_names(table, names)


def read_sheets(path: Path, sheet: str | int | None) -> dict[str, list[list[Any]]]:
    """The rows of the sheet with that name or number, or else of each visible sheet."""
    calamine = import_extra("python_calamine", "excel")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(f"Unpacked, {path}", sum(part.file_size for part in archive.filelist))
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            visible = calamine.SheetVisibleEnum.Visible
            names = [one.name for one in book.sheets_metadata if one.visible == visible]
            if sheet is not None:
                known = {str(i): name for i, name in enumerate(book.sheet_names)}
                known |= {name.lower(): name for name in book.sheet_names}
                names = [known.get(str(sheet).lower(), str(sheet))]
                check_choice("sheet", names[0], book.sheet_names)
            sheets = {name: book.get_sheet_by_name(name) for name in names}
            # The empty rows above the first filled one count towards a header's number.
            return {n: [[]] * (s.start or [0])[0] + s.to_python() for n, s in sheets.items()}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise _damaged(path, "spreadsheet", error) from error


def _damaged(path: Path, kind: str, error: Exception) -> NoirLensError:
    return NoirLensError(
        f"{path} is damaged or is not a {kind} ({first_line(error)}); "
        "copy it again or save it as CSV."
    )
