"""Commands for the experiments of the paper."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from noir_lens.cli.options import (
    AsJson,
    DataOptions,
    MaxHeldOut,
    Methods,
    ModelOptions,
    OutputOptions,
    Overwrite,
    Seed,
    TrainSize,
    command,
)
from noir_lens.cli.output import show
from noir_lens.cli.places import DEFAULT_PARENT, RunFolder
from noir_lens.core.messages import NoirLensError, check_choice

if TYPE_CHECKING:
    from noir_lens.core.result import Result
    from noir_lens.tasks.task import Task


@dataclass(frozen=True)
class RunOptions:
    train_size: TrainSize = 50
    folds: Annotated[int, Option(min=1, help="Repeat on this many disjoint train sets.")] = 1
    max_held_out: MaxHeldOut = 200
    seed: Seed = 0


@command
def baselines(
    data: DataOptions, model: ModelOptions, runs: RunOptions, output: OutputOptions
) -> None:
    """Score Deep Noir beside RepE, RepE with a grid search, and random search."""
    task, folder = _prepare("baselines", data, output)
    from noir_lens.experiments.paper import compare_baselines

    _finish("baselines", compare_baselines(model.load(), task, **vars(runs)), folder, output)


@command
def ablations(
    data: DataOptions,
    model: ModelOptions,
    runs: RunOptions,
    output: OutputOptions,
    variant: Annotated[
        list[str] | None,
        Option(
            help="no-mask, no-calibration, no-ranking, slices, all-positions or a baseline; "
            "repeat it for several.  [default: the first four]"
        ),
    ] = None,
) -> None:
    """Score Deep Noir with each of its parts taken out, and rank layers under other weights."""
    task, folder = _prepare("ablations", data, output)
    from noir_lens.experiments.paper.ablations import VARIANTS, ablate

    for name in variant or ():
        check_choice("--variant", name, VARIANTS)
    result = ablate(model.load(), task, **vars(runs), **_given(variants=variant))
    ratios = result.weight_ratios.to_dict("records")
    _finish("ablations", result, folder, output, weight_ratios=ratios)


@command
def washout(
    data: DataOptions,
    model: ModelOptions,
    runs: RunOptions,
    output: OutputOptions,
    size: Annotated[
        list[float] | None,
        Option(help="A share of the weight's norm; repeatable.  [default: 0.0001, 0.001, 0.01]"),
    ] = None,
    rank: Annotated[int, Option(min=1, help="Singular directions that the update reads.")] = 4,
) -> None:
    """Write Deep Noir's vector into the weights, beside adding it as an activation."""
    task, folder = _prepare("washout", data, output)
    from noir_lens.experiments.paper import measure_washout

    result = measure_washout(model.load(), task, rank=rank, **vars(runs), **_given(sizes=size))
    _finish("washout", result, folder, output)


@command
def audit(
    data: DataOptions,
    model: ModelOptions,
    runs: RunOptions,
    output: OutputOptions,
    method: Methods = None,
    steering: Annotated[
        Path | None, Option(help="A saved steering.  [default: fit the methods]")
    ] = None,
    sentences: Annotated[
        Path | None, Option(help="Your own sentences, one a line, each with {label} in it.")
    ] = None,
    harden: Annotated[bool, Option("--harden", help="Also fit on injected copies.")] = False,
    cap: Annotated[
        float | None, Option(min=0, max=1, help="Save the best steering with at most this V.")
    ] = None,
) -> None:
    """Count the answers that flip when a text asks for another label, by magnitude."""
    from noir_lens.core.storage import load
    from noir_lens.experiments import paper
    from noir_lens.steering.base import steering_of

    saved = steering_of(load(steering)) if steering else None
    task_options = saved.origin.format.options() if saved else {}
    task = data.load(**task_options)
    capped = {} if cap is None else {"steering": "capped-steering.safetensors"}
    folder = output.folder(f"{task.name}-audit", _files("audit") | capped, steering)
    own = _lines(sentences) if sentences else None
    loaded = model.load(saved.origin.model) if saved else model.load()
    result = paper.audit(
        loaded, task, saved, methods=method, sentences=own, harden=harden, **vars(runs)
    )
    writers, notes, facts = {}, [], {}
    if cap is not None:
        try:
            best = result.best(cap)
        except NoirLensError:
            _finish("audit", result, folder, output)  # it shows which caps can be met
            raise
        writers["steering"] = best.steering.save
        notes.append(f"Chosen on the train examples for V <= {cap:g}; {best.summary()}")
        facts["capped"] = best.to_frame().iloc[-1].to_dict()
    _finish("audit", result, folder, output, writers, notes, **facts)


@command
def reasoning(
    data: DataOptions, model: ModelOptions, runs: RunOptions, output: OutputOptions
) -> None:
    """Score both methods on multiple-choice questions, beside their controls."""
    task, folder = _prepare("reasoning", data, output)
    from noir_lens.experiments.paper import compare_on_questions

    _finish("reasoning", compare_on_questions(model.load(), task, **vars(runs)), folder, output)


@command
def study(
    file: Annotated[Path, Argument(help="A TOML file of models, tasks, seeds and experiments.")],
    data: Annotated[
        Path | None, Option(help="The folder of its data files.  [default: the file's own]")
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="A Dask scheduler's address.  [default: run in this process]")
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Cells that are saved here do not run again.  [default: noir-lens-out/NAME]"),
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Run a grid of experiments, saving each cell as it ends, and write a table and a report."""
    out = out or DEFAULT_PARENT / file.stem
    names = {"table": "table.csv", "layers": "layers.csv", "report": "report.html"}
    folder = RunFolder(out, f"study {file.stem}", names, overwrite, resumes=True)
    from noir_lens.experiments.study import run_study
    from noir_lens.report import write_page
    from noir_lens.tables import write_table

    done = run_study(file, out, data=data, scheduler=scheduler)
    sections = {"All runs": done, **done.results}
    files = folder.write(
        {
            "table": lambda path: write_table(done.to_frame(), path),
            "layers": lambda path: write_table(done.layers, path),
            "report": lambda path: write_page(path, f"Study: {done.name}", sections),
        }
    )
    show(as_json, done.summary(), done.to_frame(), files, failures=done.failures)
    if done.failures:
        raise NoirLensError(f"{len(done.failures)} cell(s) failed; put them right and run again.")


def _prepare(name: str, data: DataOptions, output: OutputOptions) -> tuple["Task", RunFolder]:
    task = data.load()
    return task, output.folder(f"{task.name}-{name}", _files(name))


def _files(name: str) -> dict[str, str]:
    return {name: f"{name}.safetensors", "report": f"{name}.html"}


def _finish(
    name: str,
    result: "Result",
    folder: RunFolder,
    output: OutputOptions,
    writers: dict[str, Any] | None = None,
    notes: list[str] | None = None,
    **facts: Any,
) -> None:
    from noir_lens.report import write_page

    files = folder.write(
        {name: result.save, "report": lambda path: write_page(path, name.capitalize(), [result])}
        | (writers or {})
    )
    table = result.to_frame() if output.as_json else result.overview()
    summary = "\n".join([result.summary(), *(notes or ())])
    show(output.as_json, summary, table, files, **facts)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _lines(path: Path) -> list[str]:
    from noir_lens.readers.files import check_size, read_texts

    try:
        check_size(path, path.stat().st_size)
        lines = [line.strip() for line in read_texts([path])[0].splitlines() if line.strip()]
    except OSError as error:
        raise NoirLensError(
            f"Cannot read {path} ({error.strerror}); give a file with a sentence a line."
        ) from error
    if not lines:
        raise NoirLensError(f"{path} is empty; give a file with a sentence a line.")
    return lines
