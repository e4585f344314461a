"""Sends each kind of source to its reader."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, first_line
from noir_lens.readers import huggingface
from noir_lens.readers.binary import read_parquet, read_spreadsheet
from noir_lens.readers.delimited import is_plain_lines, split_rows
from noir_lens.readers.files import check_size, read_texts
from noir_lens.readers.folders import read_folder
from noir_lens.readers.headers import table_from_rows
from noir_lens.readers.records import is_json, table_from_json

_BINARY_READERS = {
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_spreadsheet),
}


def read_table(source: Any, allow_lines: bool = False) -> pd.DataFrame:
    """The source's cells as they are, in one row or more. `allow_lines` admits unlabelled text."""
    if isinstance(source, pd.DataFrame):
        table = source
    elif huggingface.is_data_set(source):
        table = huggingface.read_data_set(source)
    elif isinstance(source, str) and source.startswith(huggingface.PREFIX):
        table = huggingface.download_data_set(source)
    elif isinstance(source, str | os.PathLike) and os.fspath(source):
        table = _read_path(Path(source).expanduser(), allow_lines)
    else:
        raise NoirLensError(
            f"Cannot read data from this {type(source).__name__}; give a path, a "
            "DataFrame or a Hugging Face Dataset, or use Task(texts, labels)."
        )
    if table.empty:
        raise NoirLensError(f"There are no rows in {source_name(source)!r}; add some examples.")
    return table.set_axis([str(name) for name in table.columns], axis=1)


def source_name(source: Any) -> str:
    """A file's stem, a folder's or data set's name, or "task"."""
    if isinstance(source, str) and source.startswith(huggingface.PREFIX):
        return source.split(":")[1].rpartition("/")[2]
    return (Path(source).stem if isinstance(source, str | os.PathLike) else "") or "task"


def _read_path(path: Path, allow_lines: bool) -> pd.DataFrame:
    try:
        if not path.is_dir():
            return _read_file(path, allow_lines)
        if huggingface.is_saved_data_set(path):
            return huggingface.read_saved_data_set(path)
        return read_folder(path, allow_lines)
    except FileNotFoundError as error:
        raise NoirLensError(
            f"There is no file {error.filename or path}; check the path, or give hf:NAME "
            "or a built-in task ('spam', 'sentiment')."
        ) from error
    except OSError as error:
        raise NoirLensError(
            f"Cannot read {error.filename or path} ({error.strerror or first_line(error)}); "
            "check the path and its permissions."
        ) from error


def _read_file(path: Path, allow_lines: bool) -> pd.DataFrame:
    check_size(path, path.stat().st_size)
    if reader := _BINARY_READERS.get(path.suffix.lower()):
        return reader(path)
    (text,) = read_texts([path])
    if not text.strip():
        return pd.DataFrame()
    if is_json(text, path):
        return table_from_json(text, path)
    if allow_lines and is_plain_lines(text, path):
        return pd.DataFrame({"text": text.removesuffix("\n").split("\n")})
    return table_from_rows(split_rows(text, path))
