"""A folder with one sub-folder per label and one file per text, as a table."""

from pathlib import Path

import pandas as pd

from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.readers.files import check_size, read_texts

_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"}


def read_folder(folder: Path, allow_unlabelled: bool) -> pd.DataFrame:
    """Rows in the order of the files' names."""
    entries = _entries(folder)
    groups = [entry for entry in entries if entry.is_dir()]
    paths = [path for group in groups for path in _entries(group)]
    if allow_unlabelled and not groups:
        paths = entries
    if nested := [path.relative_to(folder) for path in paths if path.is_dir()]:
        raise NoirLensError(
            f"{folder} has folders inside its sub-folders ({listing(nested, 3)}); "
            "give the folder whose sub-folders are the labels."
        )
    if not paths or any(path.suffix.lower() in _TABLE_SUFFIXES for path in paths):
        raise NoirLensError(
            f"{folder} does not have one sub-folder of text files per label; "
            "arrange it so, or give the path of one file."
        )
    if groups and (loose := len(entries) - len(groups)):
        notify(f"Skipped {loose} file(s) outside the labels' sub-folders.")
    check_size(folder, sum(path.stat().st_size for path in paths))
    return pd.DataFrame({"text": read_texts(paths), "label": [path.parent.name for path in paths]})


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name not in _SYSTEM_FILES
    )
