"""Markdown tables that are printed, and saved as JSON, a row at a time."""

import json
import platform
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from noir_lens.core.messages import first_line
from noir_lens.core.storage import write_atomically

_LIBRARIES = ("noir-lens", "torch", "transformers", "transformer-lens")


class Tables:
    """All that one run has measured, and all that it failed to."""

    def __init__(self, json_file: Path | None = None) -> None:
        self.json_file = json_file
        self.machine = _machine()
        self.rows: dict[str, list[dict]] = {}
        self.failures: list[str] = []
        self._title, self._columns = "", ()
        print(self.machine, flush=True)

    def start(self, title: str, *columns: str) -> None:
        self._title, self._columns = title, columns
        self.rows[title] = []
        print(f"\n## {title}\n")
        print_row(columns)
        print_row(["---"] * len(columns))

    def add(self, *cells: object) -> None:
        """A row of the current table. Cells that are left off, or None, stay empty."""
        cells = (*cells, *[None] * (len(self._columns) - len(cells)))
        self.rows[self._title].append(dict(zip(self._columns, cells, strict=True)))
        print_row(cells)
        if self.json_file:
            saved = {"machine": self.machine, "tables": self.rows, "failures": self.failures}
            write_atomically(self.json_file, json.dumps(saved, indent=1).encode())

    @contextmanager
    def attempt(self, *first_cells: str) -> Iterator[None]:
        """An error in here becomes a row that says so, and the run goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(file=sys.stderr)
            self.failures.append(f"{self._title}: {', '.join(first_cells)}")
            self.add(*first_cells, f"failed: {first_line(error)}")


def check_exit(status: int, errors: str) -> None:
    """If a process failed, raise an error whose first line is the last that it wrote."""
    if status:
        last = errors.strip().rpartition("\n")[2] or f"exit status {status}"
        raise RuntimeError(f"{last}\n{errors}")


def at_most(value: float, target: float) -> str:
    return f"at most {target:g}: {'met' if value <= target else 'missed'}"


def at_least(value: float, target: float) -> str:
    return f"at least {target:g}: {'met' if value >= target else 'missed'}"


def print_row(cells) -> None:
    print("|", " | ".join(map(_shown, cells)), "|", flush=True)


def _shown(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.{2 if abs(cell) < 10 else 1}f}"
    return "" if cell is None else str(cell).replace("|", r"\|")


def _machine() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    return (
        f"{processor}, threads: {torch.get_num_threads()}, cores: {psutil.cpu_count()}, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB, float32. "
        f"Python {platform.python_version()}, {libraries}."
    )
