"""What a command prints: a table or JSON on stdout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from noir_lens.core.messages import sentence

if TYPE_CHECKING:
    import pandas as pd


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
        print(
            _names_flush_left(table).to_string(
                index=False, float_format="{:.3g}".format, na_rep="-"
            ),
            end="\n\n",
        )
    print(sentence(summary))
    for path in files.values():
        print(f"Wrote {path}")


def _names_flush_left(table: "pd.DataFrame") -> "pd.DataFrame":
    heading, *names = cells = [table.columns[0], *table.iloc[:, 0]]
    if not all(isinstance(cell, str) for cell in cells):
        return table
    width = max(map(len, cells))
    padded = table.assign(**{heading: [name.ljust(width) for name in names]})
    return padded.rename(columns={heading: heading.ljust(width)})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
