"""Commands that read a model and change nothing."""

from typing import Annotated

from typer import Option

import noir_lens as nl
from noir_lens.cli.options import (
    AsJson,
    DataOptions,
    ModelOptions,
    Seed,
    command,
)
from noir_lens.cli.output import OutFolder, results_folder, show
from noir_lens.core.messages import notify


@command
def chronometry(
    data: DataOptions,
    model: ModelOptions,
    examples: Annotated[int, Option(help="Read at most this many, balanced by class.")] = 200,
    seed: Seed = 0,
    out: OutFolder = None,
    as_json: AsJson = False,
) -> None:
    """Show at which layer the model's decision crystallizes."""
    from noir_lens.plots import save_figure

    task = data.load()
    folder = results_folder(out, task.name)
    sample = task.distinct().balanced(examples, seed)
    notify(f"Reading {len(sample)} of the {len(task)} examples, balanced by class.")
    curve = nl.chronometry(model.load(), sample)
    files = {
        "chronometry": curve.save(folder / "chronometry.safetensors"),
        "curve": save_figure(curve.plot(), folder / "crystallization.html"),
    }
    show(
        as_json,
        curve.summary(),
        curve.to_frame(),
        files,
        model=curve.model,
        task=task.name,
        n_examples=len(sample),
        crystallization_layer=curve.crystallization_layer,
        crystallization_interval=curve.crystallization_interval,
    )
