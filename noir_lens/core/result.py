"""What every result can do: describe, tabulate, draw and save itself."""

import re
from abc import ABC, abstractmethod
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core import storage

NOT_MATH = "tex2jax_ignore mathjax_ignore"
"""The classes that keep a notebook from typesetting a user's $...$."""
_NOTEBOOK_ROWS = 14


class Result(storage.Saved, ABC):
    """Base of the frozen dataclasses that functions return. None holds a model or a graph.

    Declare a subclass with `@dataclass(frozen=True, repr=False, eq=False)`.
    """

    @abstractmethod
    def summary(self) -> str:
        """The finding, in a sentence or two."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The numbers, as a table."""

    @abstractmethod
    def plot(self) -> Any:
        """A plotly figure. Runs no model."""

    @property
    def heading(self) -> str:
        """The kind of result, in words."""
        return re.sub("(?<=[a-z])(?=[A-Z])", " ", type(self).__name__)

    def overview(self) -> pd.DataFrame:
        """The few rows and columns that are printed under the summary."""
        return self.to_frame()

    def save(self, path: storage.StrPath) -> Path:
        """Write one safetensors file, atomically. `noir_lens.load` reads it back."""
        return storage.save(self, path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}: {self.summary()}"

    def _repr_html_(self) -> str:
        summary = f"<p><b>{escape(self.heading)}</b>: {escape(self.summary())}</p>"
        return (
            f'<div class="{NOT_MATH}">{summary}{html_table(self.overview(), _NOTEBOOK_ROWS)}</div>'
        )


def html_table(table: pd.DataFrame, max_rows: int | None = None) -> str:
    """A table's markup, with every cell as plain text and numbers to three digits."""
    markup = table.to_html(
        index=False, border=0, max_rows=max_rows, na_rep="-", float_format="{:.3g}".format
    )
    return f'<div class="table {NOT_MATH}">{markup}</div>'
