"""From a table to `Completions`. Unlike texts and labels, cells keep their spaces and case."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from noir_lens.core.messages import NoirLensError, notify
from noir_lens.readers.cells import cell_text
from noir_lens.readers.columns import Column, find_column
from noir_lens.tasks.completions import Completions
from noir_lens.tasks.templates import field_names, filled, marked, page_of


def read_completions(
    table: pd.DataFrame, told: Mapping[str, Column], template: Any, **options: Any
) -> Completions:
    """`told` has the columns of the "prompt", "answer", "rival" and "corrupted" prompt."""
    if not isinstance(template, str | None) or (template and not field_names(template)):
        raise NoirLensError(
            "The template of completions is one string with columns in braces; write it as "
            "'The capital of {country} is'."
        )

    def cells(column: Column, default: str) -> list[Any]:
        found = table.iloc[:, find_column(table, default if column is None else column)]
        return list(map(_as_typed, found))

    def prompts(wording: str, text: Column) -> list[str]:
        """{text} is the `text` column if one is named, and any other field the one of its name."""
        names, page = field_names(wording), page_of(marked(wording))
        columns = [cells(text if name == "text" else None, name) for name in names]
        rows = [dict(zip(names, map(str, row), strict=True)) for row in zip(*columns, strict=True)]
        return [filled(page, row) if any(map(str.strip, row.values())) else "" for row in rows]

    prompt, corrupted = told["prompt"], told["corrupted"]
    columns = {
        "prompts": prompts(template, prompt) if template else cells(prompt, "prompt"),
        "answers": list(map(_as_words, cells(told["answer"], "answer"))),
    }
    if told["rival"] is not None:
        columns["rivals"] = list(map(_as_words, cells(told["rival"], "rival")))
    if isinstance(corrupted, str) and field_names(corrupted):
        columns["corrupted"] = prompts(corrupted, prompt)
    elif corrupted is not None:
        if template and len(names := field_names(template)) > 1 and "text" not in names:
            raise NoirLensError(
                "The template has several fields; give `corrupted` as a template too."
            )
        own = (
            template.replace(f"{{{names[0]}}}", "{text}")
            if template and len(names) == 1
            else template
        )
        columns["corrupted"] = prompts(own or "{text}", corrupted)

    complete = [row for row in zip(*columns.values(), strict=True) if all(row)]
    if not complete:
        raise NoirLensError(
            "Every row has an empty cell; check the data and the choice of columns."
        )
    if skipped := len(table) - len(complete):
        notify(f"Skipped {skipped} row(s) with an empty cell.")
    options |= zip(columns, zip(*complete, strict=True), strict=True)
    return Completions(**options)


def _as_typed(cell: Any) -> Any:
    if isinstance(cell, list | tuple | np.ndarray):
        return tuple(map(_as_typed, cell))
    return cell if isinstance(cell, str) and cell.strip() else cell_text(cell)


def _as_words(cell: Any) -> Any:
    """In a CSV file, a list of words stands as JSON or pandas would write it."""
    if isinstance(cell, str) and re.match(r"\s*[\[(]\s*['\"]", cell):
        with suppress(SyntaxError, ValueError):
            return _as_typed(ast.literal_eval(cell.strip()))
    return cell
