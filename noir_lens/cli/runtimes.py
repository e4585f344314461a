"""Commands that take a steering to other runtimes."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from noir_lens.cli.options import AsJson, Overwrite, command
from noir_lens.cli.output import show
from noir_lens.cli.places import check_file
from noir_lens.cli.steering import SavedSteering


@command
def export(
    steering: SavedSteering,
    gguf: Annotated[Path, Option(help="The control vector to write.")],
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a steering found with --positions all as a control vector for llama.cpp."""
    from noir_lens.core.storage import load
    from noir_lens.steering.base import steering_of
    from noir_lens.steering.export import export_gguf

    check_file(gguf, overwrite, [steering])
    saved = steering_of(load(steering))
    written, origin = export_gguf(saved, gguf), saved.origin
    chat = ", in the chat format" if origin.format.chat else ""
    show(
        as_json,
        f"Run a GGUF of {origin.model} with --control-vector {shlex.quote(str(written))}.\n"
        f"The vector was fitted on the prompt {origin.format.template!r}{chat}.",
        saved.to_frame().assign(tensor=lambda rows: [f"direction.{n - 1}" for n in rows["layer"]]),
        {"gguf": written},
        model=origin.model,
        prompt_format=origin.format.options(),
    )
