"""Commands that read a model and change nothing."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import noir_lens as nl
from noir_lens.cli.options import (
    ExampleOptions,
    ModelOptions,
    OutputOptions,
    Seed,
    command,
)
from noir_lens.cli.output import show
from noir_lens.cli.places import RunFolder
from noir_lens.core.messages import NoirLensError, check_choice

Examples = Annotated[int, Option(min=1, help="Read at most this many, balanced by class.")]


@command
def chronometry(
    data: ExampleOptions,
    model: ModelOptions,
    output: OutputOptions,
    lens: Annotated[Path | None, Option(help="A tuned lens that `fit-lens` saved.")] = None,
    examples: Examples = 200,
    seed: Seed = 0,
) -> None:
    """Show at which layer the model's decision crystallizes."""
    from noir_lens.plots import save_figure

    task, tuned = data.load(), nl.load(lens) if lens else None
    names = {"chronometry": "chronometry.safetensors", "curve": "crystallization.html"}
    folder = output.folder(task.name, names, lens)
    loaded = model.load(getattr(tuned, "model", "gpt2"))
    curve = nl.chronometry(loaded, sample := data.sample(task, loaded, examples, seed), lens=tuned)
    files = folder.write(
        {"chronometry": curve.save, "curve": lambda path: save_figure(curve.plot(), path)}
    )
    show(
        output.as_json,
        curve.summary(),
        curve.to_frame() if output.as_json else curve.overview(),
        files,
        model=curve.model,
        task=task.name,
        n_examples=len(sample),
        crystallization_layer=curve.crystallization_layer,
        crystallization_interval=curve.crystallization_interval,
        crystallization_depth=curve.crystallization_depth,
        depth_interval=curve.depth_interval,
    )


@command
def fit_lens(
    model: ModelOptions,
    output: OutputOptions,
    texts: Annotated[
        str | None, Argument(help="A file of prose.  [default: the model writes its own]")
    ] = None,
    max_tokens: Annotated[int, Option(help="Read at most this many tokens.")] = 20_000,
    seed: Seed = 0,
) -> None:
    """Fit a tuned lens, for `chronometry --lens`."""
    from noir_lens.readers import load_texts

    prose = load_texts(texts) if texts else None
    folder = output.folder("lens", _files("lens"))
    lens = nl.fit_lens(model.load(), prose, max_tokens=max_tokens, seed=seed)
    _finish(lens, folder, output, n_tokens=lens.n_tokens)


@command
def diff(
    data: ExampleOptions,
    model: ModelOptions,
    output: OutputOptions,
    after: Annotated[str, Option(help="The fine-tuned or edited copy of --model.")],
    examples: Examples = 50,
    seed: Seed = 0,
) -> None:
    """Find the heads and MLPs that differ between two models, and what that does to a task."""
    task = data.load()
    folder = output.folder(f"{task.name}-diff", _files("diff"))
    sample = data.sample(task, before := model.load(), examples, seed)
    result = nl.diff(before, replace(model, model=after, revision=None).load(), sample)
    _finish(result, folder, output, n_examples=len(sample))


@command
def heads(
    data: ExampleOptions,
    model: ModelOptions,
    output: OutputOptions,
    examples: Examples = 200,
    seed: Seed = 0,
) -> None:
    """Map what each attention head does to the answer, by attribution patching."""
    task = data.load()
    folder = output.folder(f"{task.name}-heads", _files("heads"))
    sample = data.sample(task, loaded := model.load(), examples, seed)
    _finish(nl.head_scores(loaded, sample), folder, output, n_examples=len(sample))


@command
def patch(
    data: ExampleOptions,
    model: ModelOptions,
    output: OutputOptions,
    at: Annotated[str, Option(help="heads, queries, keys, values, mlps or stream.")] = "heads",
    by_position: Annotated[bool, Option("--by-position", help="One position at a time.")] = False,
    head: Annotated[
        list[str] | None, Option(help="Patch these together, as in --head 9.9 --head 9.6.")
    ] = None,
    direction: Annotated[
        str, Option(help="noise patches the clean run, and denoise the corrupted one.")
    ] = "noise",
    examples: Examples = 16,
    seed: Seed = 0,
) -> None:
    """Swap each head, MLP or layer for that of a corrupted prompt, and measure the effect."""
    from noir_lens.instruments.patching import DIRECTIONS, SITES

    check_choice("--at", at, SITES)
    check_choice("--direction", direction, DIRECTIONS)
    together = None if head is None else list(map(_head, head))
    task = data.load()
    folder = output.folder(f"{task.name}-patch", _files("patch"))
    sample = data.sample(task, loaded := model.load(), examples, seed)
    result = nl.patch(
        loaded, sample, at=at, by_position=by_position, heads=together, direction=direction
    )
    _finish(result, folder, output, n_examples=len(sample))


def _head(name: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"L?(\d+)[.H](\d+)", name, re.IGNORECASE)):
        raise NoirLensError(f"Cannot read --head {name!r}; write the layer and head, as in 9.6.")
    return int(match[1]), int(match[2])


def _files(name: str) -> dict[str, str]:
    return {"result": f"{name}.safetensors", "figure": f"{name}.html"}


def _finish(result: Any, folder: RunFolder, output: OutputOptions, **facts: int) -> None:
    from noir_lens.plots import save_figure

    files = folder.write({"result": result.save, "figure": lambda x: save_figure(result.plot(), x)})
    table = result.to_frame() if output.as_json else result.overview()
    show(output.as_json, result.summary(), table, files, **facts)
