"""Commands that take a steering to other runtimes."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from noir_lens.cli.options import AsJson, command
from noir_lens.cli.output import show
from noir_lens.cli.places import check_file
from noir_lens.cli.steering import SavedSteering
from noir_lens.core.messages import NoirLensError


@command
def export(
    steering: SavedSteering,
    model: Annotated[
        Path | None, Option(help="A new folder, for a copy of the model with the steering in it.")
    ] = None,
    source: Annotated[
        str | None, Option(help="The checkpoint that --model copies.  [default: the steering's]")
    ] = None,
    gguf: Annotated[Path | None, Option(help="A control vector to write, for llama.cpp.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the --gguf file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a vector that acts at every position into a model, or for llama.cpp."""
    if (model is None) == (gguf is None):
        raise NoirLensError("Say what to write; give either --model FOLDER or --gguf FILE.")
    from noir_lens.core.storage import load
    from noir_lens.steering.baking import export_model
    from noir_lens.steering.base import steering_of
    from noir_lens.steering.export import export_gguf

    saved = steering_of(load(steering))
    origin, table = saved.origin, saved.to_frame()
    if model:
        files = {"model": export_model(saved, model, source=source)}
        said = f"Load {model} with from_pretrained. Its README.md says what was changed."
    elif gguf:
        check_file(gguf, overwrite, [steering])
        files = {"gguf": export_gguf(saved, gguf)}
        quoted = shlex.quote(str(files["gguf"]))
        said = f"Run a GGUF of {origin.model} with --control-vector {quoted}."
        table["tensor"] = [f"direction.{layer - 1}" for layer in table["layer"]]
    if saved.classes:
        chat = ", in the chat format" if origin.format.chat else ""
        said += f"\nThe vector was fitted on the prompt {origin.format.template!r}{chat}."
    show(as_json, said, table, files, model=origin.model, prompt_format=origin.format.options())
