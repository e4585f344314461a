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
        print(_laid_out(table), end="\n\n")
    print(sentence(summary))
    for path in files.values():
        print(f"Wrote {path}")


def _laid_out(table: "pd.DataFrame") -> str:
    """Columns two spaces apart. Names in the first are flush left, and all else flush right."""
    columns = []
    for place, heading in enumerate(table.columns):
        cells = table.iloc[:, [place]].to_string(
            index=False, header=False, float_format="{:.3g}".format, na_rep="-"
        )
        lines = [str(heading), *(line.strip() for line in cells.split("\n"))]
        align = str.ljust if not place and isinstance(table.iat[0, 0], str) else str.rjust
        width = max(map(len, lines))
        columns.append([align(line, width) for line in lines])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
