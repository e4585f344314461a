"""Commands that read a model and change nothing."""

from typing import Annotated

from typer import Option

import noir_lens as nl
from noir_lens.cli.options import DataOptions, ModelOptions, OutputOptions, Seed, command
from noir_lens.cli.output import show
from noir_lens.core.messages import notify


@command
def chronometry(
    data: DataOptions,
    model: ModelOptions,
    output: OutputOptions,
    examples: Annotated[int, Option(help="Read at most this many, balanced by class.")] = 200,
    seed: Seed = 0,
) -> None:
    """Show at which layer the model's decision crystallizes."""
    from noir_lens.plots import save_figure

    task = data.load()
    folder = output.folder(
        task.name, {"chronometry": "chronometry.safetensors", "curve": "crystallization.html"}
    )
    sample = task.distinct().balanced(examples, seed)
    notify(f"Reading {len(sample)} of the {len(task)} examples, balanced by class.")
    curve = nl.chronometry(model.load(), sample)
    files = folder.write(
        {"chronometry": curve.save, "curve": lambda path: save_figure(curve.plot(), path)}
    )
    show(
        output.as_json,
        curve.summary(),
        curve.to_frame(),
        files,
        model=curve.model,
        task=task.name,
        n_examples=len(sample),
        crystallization_layer=curve.crystallization_layer,
        crystallization_interval=curve.crystallization_interval,
    )
