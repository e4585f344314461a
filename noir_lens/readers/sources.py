"""Sends each kind of source to its reader. The suffix says what a file is."""

import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, first_line, listing, notify
from noir_lens.readers.cells import cell_key
from noir_lens.readers.delimited import first_line_names, split_rows
from noir_lens.readers.files import check_size, read_texts
from noir_lens.readers.formats import read_json, read_parquet, read_sheets
from noir_lens.readers.headers import table_from_rows
from noir_lens.readers.huggingface import PREFIX, download_data_set, read_data_set

OPTIONS = ("sep", "encoding", "header", "sheet")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
_HIDDEN = (".", "__MACOSX", "Thumbs.db", "desktop.ini")


@dataclass
class Reader:
    """The options that settle how a file is read. `told` has the column for each role."""

    told: Mapping[str, str | int | None]
    sep: str | None = None
    encoding: str | None = None
    header: bool | int | None = None
    sheet: str | int | None = None
    hint: str = ""

    @contextmanager
    def hinting(self) -> Iterator[None]:
        """Remind the user, in any message, of a choice that was made while reading."""
        try:
            yield
        except NoirLensError as error:
            error.args = (f"{error} {self.hint}".strip(),)
            raise

    def table(self, source: Any) -> pd.DataFrame:
        """The source's cells as they are, in one row or more."""
        is_on_hub = isinstance(source, str) and source.startswith(PREFIX)
        if isinstance(source, str | os.PathLike) and os.fspath(source) and not is_on_hub:
            data = self._path(Path(source).expanduser())
            data = self._from_rows(data) if isinstance(data, list) else data
        else:
            self._takes("data that is not in a file")
            data = download_data_set(source) if is_on_hub else source
        datasets = sys.modules.get("datasets")
        if datasets and isinstance(data, datasets.Dataset | datasets.DatasetDict):
            data = read_data_set(data)
        if not isinstance(data, pd.DataFrame):
            raise NoirLensError(
                f"Cannot read data from this {type(source).__name__}; give a path, a "
                "DataFrame or a Hugging Face Dataset, or use Task(texts, labels)."
            )
        if data.empty:
            raise NoirLensError(f"There are no rows in {source_name(source)!r}; add some examples.")
        return data

    def _takes(self, kind: str, *options: str) -> None:
        """Refuse any other option, which would have no effect."""
        for name in OPTIONS:
            if name not in options and getattr(self, name) is not None:
                raise NoirLensError(f"{name}= (--{name}) does not apply to {kind}; leave it out.")

    def _from_rows(self, rows: list[Any]) -> pd.DataFrame:
        names = {cell_key(column or role) for role, column in self.told.items()}
        # A lone column will be refused, so there is no use in asking about its header.
        is_unlabelled = "label" in self.told and all(len(row) < 2 for row in rows)
        header = False if is_unlabelled else self.header
        return table_from_rows(rows, header, {name for name in names if not name.isdecimal()})

    def _path(self, path: Path) -> Any:
        try:
            return self._folder(path) if path.is_dir() else self._file(path)
        except FileNotFoundError as error:
            raise NoirLensError(
                f"There is no file {error.filename or path}; check the path, or give hf:NAME "
                "or a built-in task ('spam', 'sentiment', 'ioi', 'capitals')."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise NoirLensError(
                f"Cannot read {path} ({first_line(error)}); check the file and its permissions."
            ) from error

    def _file(self, path: Path) -> Any:
        check_size(path, path.stat().st_size)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in (".parquet", ".pq"):
            self._takes("Parquet")
            return read_parquet(path)
        if suffix in _SPREADSHEETS:
            self._takes("a spreadsheet", "header", "sheet")
            sheets = read_sheets(path, self.sheet)
            longest = max(sheets, key=lambda name: sum(map(any, sheets[name])), default="")
            if len(filled := [name for name in sheets if sheets[name]]) > 1:
                self.hint = f"Reading the sheet {longest!r}, the longest of {listing(filled)}; "
                self.hint += "sheet= or --sheet chooses another."
                notify(self.hint)
            return sheets.get(longest, [])
        self._takes("a text file", "sep", "encoding", "header")
        (text,) = read_texts([path], self.encoding)
        if not text.strip():
            return []
        has_header = self.header is not None and self.header is not False
        is_other = suffix not in (".csv", ".tsv") and self.sep is None and not has_header
        if suffix in (".json", ".jsonl", ".ndjson") or (is_other and re.match(r'\[?{"', text)):
            self._takes("JSON", "encoding", "header")
            return read_json(text, path)
        if is_other and list(self.told.values()) == [None]:
            names = first_line_names(text)
            is_table = suffix != ".txt" and (any(names) or "\t" in text.partition("\n")[0])
            if not (is_table or (len(names) > 1 and all(names))):
                return pd.DataFrame({"text": text.rstrip("\n").split("\n")})
        return split_rows(text, path, self.sep, "label" in self.told)

    def _folder(self, folder: Path) -> Any:
        """One sub-folder per label and one file per text, in the order of the files' names."""
        self._takes("a folder", "encoding")
        if any((folder / name).is_file() for name in ("dataset_dict.json", "state.json")):
            from datasets import load_from_disk

            return load_from_disk(str(folder))
        entries = _entries(folder)
        groups = [entry for entry in entries if entry.is_dir()]
        paths = [path for group in groups for path in _entries(group)]
        paths = paths if groups or "label" in self.told else entries
        if not paths or any(path.is_dir() or path.suffix.lower() in _TABLES for path in paths):
            raise NoirLensError(
                f"{folder} does not have one sub-folder per label, with text files and no folders "
                "inside; arrange it so, or give the path of one file."
            )
        if groups and (loose := len(entries) - len(groups)):
            notify(f"Skipped {loose} file(s) outside the labels' sub-folders.")
        check_size(folder, sum(path.stat().st_size for path in paths))
        columns = {"file": [path.name for path in paths], "text": read_texts(paths, self.encoding)}
        return pd.DataFrame(columns | ({"label": [p.parent.name for p in paths]} if groups else {}))


def source_name(source: Any) -> str:
    """A file's stem, a folder's or data set's name, or "task"."""
    if isinstance(source, str) and source.startswith(PREFIX):
        return source.split(":")[1].rpartition("/")[2]
    is_path = isinstance(source, str | os.PathLike)
    return (is_path and Path(os.fspath(source).removesuffix(".gz")).stem) or "task"


def _entries(folder: Path) -> list[Path]:
    # `glob` would take a folder that it may not read for an empty one.
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(_HIDDEN))
