"""The main command: find steerings, score them beside their controls, and report."""

from typing import Annotated, Any

from typer import Option

import noir_lens as nl
from noir_lens.cli.options import (
    DataOptions,
    MaxHeldOut,
    Methods,
    ModelOptions,
    OutputOptions,
    Seed,
    TrainSize,
    command,
)
from noir_lens.cli.output import show
from noir_lens.core.messages import NoirLensError

_TRAIN_SIZE, _MAX_HELD_OUT = 50, 500


@command
def discover(
    data: DataOptions,
    model: ModelOptions,
    output: OutputOptions,
    method: Methods = None,
    train_size: TrainSize = _TRAIN_SIZE,
    max_held_out: MaxHeldOut = _MAX_HELD_OUT,
    folds: Annotated[
        int | None, Option(min=1, help="This many disjoint train sets, or folds to cross-validate.")
    ] = None,
    cross_validate: Annotated[
        bool, Option("--cross-validate", help="Score all rows in 5 folds, then train on all.")
    ] = False,
    mask: Annotated[
        str | None, Option(help="Deep Noir's mask: heads, slices or none.  [default: heads]")
    ] = None,
    positions: Annotated[
        str | None, Option(help="Where to steer: answer or all.  [default: the method's]")
    ] = None,
    rounds: Annotated[int | None, Option(help="Deep Noir's rounds, 1 to 5.  [default: 1]")] = None,
    harden: Annotated[bool, Option("--harden", help="Also fit on injected copies.")] = False,
    seed: Seed = 0,
) -> None:
    """Find steerings, score them beside their controls, and write a report."""
    if cross_validate and (
        (train_size, max_held_out) != (_TRAIN_SIZE, _MAX_HELD_OUT) or folds == 1
    ):
        raise NoirLensError(
            "--cross-validate trains on and scores every row, in 2 folds or more; leave out "
            "--train-size, --max-held-out and --folds 1."
        )
    task = data.load()

    from noir_lens.experiments.comparison import compare_split
    from noir_lens.experiments.protocol import Split
    from noir_lens.instruments.task_reading import TaskReading
    from noir_lens.methods import choose_methods
    from noir_lens.methods.fitting import record_for
    from noir_lens.plots import save_figure
    from noir_lens.report import score_table, write_report

    settings = {"mask": mask, "positions": positions, "rounds": rounds}
    methods = choose_methods(method, **{k: v for k, v in settings.items() if v is not None})
    saved = {name: f"{name}.safetensors" for name in (*methods, "chronometry", "comparison")}
    pages = {"curve": "crystallization.html", "report": "report.html"}
    folder = output.folder(task.name, saved | pages)
    split = None if cross_validate else Split.draw(task, train_size, folds or 1, max_held_out, seed)
    train = split.trains[0] if split else task.distinct()

    loaded = model.load()
    recording = None if harden else record_for(loaded, train, methods.values(), seed)
    reading = TaskReading(loaded, _joined(train, split.held_out) if split else train)
    if recording:
        reading.add_recording(recording)
    if split:
        result = compare_split(loaded, split, methods, harden, recording, reading.add_texts)
    else:
        result = nl.cross_validate(
            loaded,
            train,
            methods=methods.values(),
            folds=folds or 5,
            seed=seed,
            harden=harden,
            recording=recording,
        )

    curve = reading.finish()
    found = {method: discoveries[0] for method, discoveries in result.discoveries.items()}
    results = {**found, "chronometry": curve, "comparison": result}
    loading = {k: v for k, v in vars(model).items() if v and k not in ("model", "device")}
    files = folder.write(
        {name: one.save for name, one in results.items()}
        | {
            "curve": lambda path: save_figure(curve.plot(), path),
            "report": lambda path: write_report(path, result, curve, model.model, **loading),
        }
    )
    lines = [
        result.scope,
        result.verdict,
        f"Chronometry: {curve.summary()}",
        *(f"{method}: {one.summary()}" for method, one in found.items()),
        result.recommendation,
    ]
    show(
        output.as_json,
        "\n".join(lines),
        result.to_frame() if output.as_json else score_table(result),
        files,
        model=curve.model,
        task=task.name,
        classes=task.classes,
        n_train=len(train),
        n_held_out=len(result.targets),
        crystallization_layer=curve.crystallization_layer,
        crystallization_depth=curve.crystallization_depth,
        verdict=result.verdict,
        recommended=result.recommended,
        recommendation=result.recommendation,
        chosen={method: one.chosen.to_dict("records") for method, one in found.items()},
    )


def _joined(first: Any, second: Any) -> Any:
    return first.replace(texts=first.texts + second.texts, labels=first.labels + second.labels)
