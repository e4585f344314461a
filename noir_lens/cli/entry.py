"""The application, and how it starts and ends."""

import gc
import logging
import sys
from typing import Annotated

import typer

from noir_lens import __version__
from noir_lens.core.messages import NoirLensError, first_line, log

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> bool:
    if asked:
        print(f"noir-lens {__version__}")
        raise typer.Exit
    return asked


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """See where a language model's decision crystallizes, steer it, and prove the gain."""


def main() -> None:
    """Run a command. A user's mistake ends in one line on stderr and exit status 1."""
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # The libraries make a million objects that live to the end. Searching those for garbage during
    # the imports would take about a second.
    gc.set_threshold(50_000)
    try:
        app(prog_name="noir-lens")
    except NoirLensError as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error):
            raise
        sys.exit(
            f"Error: Out of memory ({first_line(error)}); lower --max-text-tokens, or use "
            "--dtype bfloat16 or a smaller model."
        )
