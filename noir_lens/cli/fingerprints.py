"""Commands for architecture fingerprints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import noir_lens as nl
from noir_lens.cli.options import (
    DataOptions,
    ModelOptions,
    OutputOptions,
    Seed,
    TrainSize,
    command,
    parse_template,
)
from noir_lens.cli.output import show
from noir_lens.core.messages import NoirLensError


@dataclass(frozen=True)
class BatteryOptions(DataOptions):
    data: Annotated[
        str, Argument(help="A file or folder, hf:NAME, or a built-in task.  [default: all those]")
    ] = ""


@command
def fingerprint(
    data: BatteryOptions,
    model: ModelOptions,
    output: OutputOptions,
    other_template: Annotated[
        list[str] | None,
        Option(help="Another wording; may be repeated.  [default: an added instruction]"),
    ] = None,
    seeds: Annotated[int, Option(help="Repeat on this many disjoint train sets.")] = 3,
    train_size: TrainSize = 50,
    corrections: Annotated[
        bool, Option(help="Also run both methods and steer along each head, which is slow.")
    ] = True,
    magnitude: Annotated[
        float, Option(help="Steer along each head by this many tenths of the stream's norm.")
    ] = 5.0,
    seed: Seed = 0,
) -> None:
    """Map where a model forms a decision and can be corrected, across seeds and templates."""
    from noir_lens.experiments.fingerprints.one_model import plan
    from noir_lens.plots import save_figure

    task = data.load().distinct() if data.data else None
    if task is None and data != BatteryOptions():
        raise NoirLensError("The options that describe data need some; name a file or a task.")
    folder = output.folder(
        task.name if task else "built-in",
        {"fingerprint": "fingerprint.safetensors", "figure": "fingerprint.html"},
    )
    templates = other_template and list(map(parse_template, other_template))
    options: dict[str, Any] = {"templates": templates, "seeds": seeds, "train_size": train_size}
    options |= {"magnitude": magnitude, "seed": seed}
    plan(task, **options)  # a mistake in these should not wait for the model
    found = nl.fingerprint(model.load(), task, corrections=corrections, **options)
    files = folder.write(
        {"fingerprint": found.save, "figure": lambda path: save_figure(found.plot(), path)}
    )
    agreement = found.agreement()
    alike = agreement.to_string(index=False, float_format="{:.2f}".format, na_rep="-")
    show(
        output.as_json,
        found.summary()
        if output.as_json
        else f"Agreement between runs:\n{alike}\n\n{found.summary()}",
        found.to_frame(),
        files,
        model=found.model,
        task=found.tasks[0],
        crystallization_depth=found.crystallization_depth(),
        agreement=agreement.to_dict("records"),
    )


@command
def compare_fingerprints(
    files: Annotated[list[Path], Argument(help="Two or more files that `fingerprint` saved.")],
    output: OutputOptions,
) -> None:
    """Compare saved fingerprints by relative depth. Loads no model."""
    from noir_lens.report import write_figures

    names = {"comparison": "fingerprints.safetensors", "figures": "fingerprints.html"}
    folder = output.folder("fingerprints", names, *files)
    result = nl.compare_fingerprints(files)
    views = (result.plot, result.plot_profiles, result.plot_correlations)
    figures = [result.plot_tree()] if result.has_distances else []
    figures += [view(task) for task in result.tasks for view in views]
    written = folder.write(
        {
            "comparison": result.save,
            "figures": lambda path: write_figures(path, "Architecture fingerprints", figures),
        }
    )
    table = result.to_frame() if output.as_json else result.overview()
    pairs = result.pairs().to_dict("records") if result.has_distances else []
    show(
        output.as_json, result.summary(), table, written, mismatches=result.mismatches, pairs=pairs
    )
