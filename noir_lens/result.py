"""What every result can do: describe, tabulate, draw and save itself."""

from abc import ABC, abstractmethod
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens import storage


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

    def overview(self) -> pd.DataFrame:
        """The few rows and columns that are printed under the summary."""
        return self.to_frame()

    def save(self, path: storage.StrPath) -> Path:
        """Write one safetensors file, atomically. `noir_lens.load` reads it back."""
        return storage.save(self, path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}: {self.summary()}"

    def _repr_html_(self) -> str:
        table = self.overview().to_html(index=False, max_rows=14, float_format="{:.3g}".format)
        return f"<p><b>{type(self).__name__}</b>: {escape(self.summary())}</p>{table}"
