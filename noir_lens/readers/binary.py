"""Parquet files and spreadsheets, as a table."""

import json
import zipfile
from pathlib import Path

import pandas as pd

from noir_lens.core.messages import NoirLensError, first_line, import_extra, listing, notify
from noir_lens.readers.files import check_size
from noir_lens.readers.headers import table_from_rows
from noir_lens.readers.huggingface import with_class_names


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
    return with_class_names(table.to_pandas(ignore_metadata=True), names)


def read_spreadsheet(path: Path) -> pd.DataFrame:
    """The visible sheet with the most rows, since the others tend to be covers and notes."""
    calamine = import_extra("python_calamine", "excel")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(f"Unpacked, {path}", sum(part.file_size for part in archive.filelist))
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            sheets = {
                sheet.name: book.get_sheet_by_name(sheet.name).to_python()
                for sheet in book.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
            }
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise _damaged(path, "spreadsheet", error) from error
    filled = [name for name, rows in sheets.items() if rows]
    if not filled:
        return pd.DataFrame()
    longest = max(filled, key=lambda name: len(sheets[name]))
    if len(filled) > 1:
        notify(f"Reading the sheet {longest!r}, the longest of {listing(filled)}.")
    return table_from_rows(sheets[longest])


def _damaged(path: Path, kind: str, error: Exception) -> NoirLensError:
    return NoirLensError(
        f"{path} is damaged or is not a {kind} ({first_line(error)}); "
        "copy it again or save it as CSV."
    )
