"""What a command leaves behind: a table or JSON on stdout, and files that replace nothing."""

import atexit
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from noir_lens.core.messages import NoirLensError, sentence

if TYPE_CHECKING:
    import pandas as pd

_RESULTS = Path("noir-lens-out")

OutFolder = Annotated[
    Path | None, Option(help="The folder for results.  [default: a new one in noir-lens-out/]")
]


def results_folder(given: Path | None, name: str) -> Path:
    """The folder that was asked for, or one that no earlier run has used. Ask before the work."""
    check_writable((given or _RESULTS) / "result")
    if given:
        return given
    for number in count(1):
        # Made at once, so that two runs at the same time cannot both take it.
        with suppress(FileExistsError):
            (folder := _RESULTS / f"{name}-{number}").mkdir(parents=True)
            break
    atexit.register(_remove_if_empty, folder.absolute())
    return folder


def check_writable(file: Path) -> None:
    """Refuse a place now, and not after the work is done."""
    nearest = next(folder for folder in file.absolute().parents if folder.exists())
    if file.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        place = file if file.is_dir() else nearest
        raise NoirLensError(f"Cannot write to {place}; choose another place with --out.")


def show(
    as_json: bool,
    summary: str,
    table: "pd.DataFrame",
    files: Mapping[str, Path],
    **facts: Any,
) -> None:
    """Print a result. `facts` go into the JSON only, so the summary should tell them too."""
    if as_json:
        rows = json.loads(table.to_json(orient="records", double_precision=15))
        everything = {"summary": summary, **facts, "table": rows, "files": dict(files)}
        text = json.dumps(everything, default=_plain)
        print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))
        return
    if not table.empty:
        print(table.to_string(index=False, float_format="{:.3g}".format, na_rep="-"), end="\n\n")
    print(sentence(summary))
    for path in files.values():
        print(f"Wrote {path}")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
        folder.parent.rmdir()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
