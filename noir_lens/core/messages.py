"""How the package speaks: errors for mistakes, notices for choices, bars for waits."""

import logging
import sys
from collections.abc import Collection, Iterable
from importlib import import_module
from itertools import islice
from numbers import Integral
from types import ModuleType
from typing import Any

log = logging.getLogger("noir_lens")


class NoirLensError(ValueError):
    """Something the user can put right. The message is one line: the cause, then the way out."""


def notify(message: str) -> None:
    """Tell the user of a choice made for them. Goes to stderr unless logging says otherwise.

    A notebook would show that in a red box, like an error, so there it is printed.
    """
    if in_notebook() and not log.handlers and log.isEnabledFor(logging.WARNING):
        print(message)
    else:
        log.warning(message)


def in_notebook() -> bool:
    return hasattr(sys.modules.get("IPython") and sys.modules["IPython"].get_ipython(), "kernel")


def progress(description: str, total: int, unit: str) -> Any:
    """A tqdm bar that shows in a terminal or notebook once the work has taken a second."""
    return passing_bar(desc=description, total=total, unit=unit, delay=1)


def passing_bar(*args: Any, **options: Any) -> Any:
    """A bar of plain text that leaves nothing behind. A widget would be saved as an error."""
    from tqdm import tqdm

    place = {"file": _CellLine(), "ncols": 72} if in_notebook() else {}
    return tqdm(*args, **options | place | {"leave": False, "disable": None})


class _CellLine:
    """A file whose latest line is one output of the running cell, and is gone once it is blank."""

    encoding = "utf-8"
    _output: Any = None

    def write(self, text: str) -> None:
        text = text.replace("\x1b[A", "").strip()  # with which a nested bar moves up a line
        line = {"text/plain": text} if text else {}
        if self._output:
            self._output.update(line, raw=True)
        elif line:
            self._output = import_module("IPython.display").display(line, raw=True, display_id=True)


def listing(names: Iterable[object], most: int = 8) -> str:
    """`'a', 'b', ...`: a few names, short enough for a one-line message."""
    shown = [repr(str(name)[:40]) for name in islice(names, most + 1)]
    return ", ".join([*shown[:most], "..."] if len(shown) > most else shown)


def short_name(model: str) -> str:
    """A model's name without its owner or parent folders."""
    return model.rstrip("/").rpartition("/")[2]


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise NoirLensError(f"{option}={value!r} is not known; use one of {listing(choices, 20)}.")


def check_whole(option: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise NoirLensError(f"{option}={value!r} will not do; use a whole number from {least} up.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise NoirLensError(
            f"This needs {module}, which is not installed; "
            f'run pip install ".[{extra}]" in the noir-lens folder.'
        ) from error


def sentence(text: str) -> str:
    """The text with a capital letter first, and the rest as it is."""
    return text[:1].upper() + text[1:]
