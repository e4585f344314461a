"""The main commands: look, discover, evaluate, predict."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import noir_lens as nl
from noir_lens.cli.options import (
    AsJson,
    DataOptions,
    MaxHeldOut,
    ModelOptions,
    Seed,
    TextColumn,
    TrainSize,
    command,
)
from noir_lens.cli.output import OutFolder, check_writable, results_folder, show
from noir_lens.messages import NoirLensError, notify

_TRAIN_SIZE, _MAX_HELD_OUT = 50, 500

SavedSteering = Annotated[Path, Argument(help="A steering that `discover` saved.")]
Strict = Annotated[bool, Option(help="Refuse other weights than the steering was found on.")]


@command
def discover(
    data: DataOptions,
    model: ModelOptions,
    train_size: TrainSize = _TRAIN_SIZE,
    max_held_out: MaxHeldOut = _MAX_HELD_OUT,
    folds: Annotated[
        int | None, Option(min=1, help="This many disjoint train sets, or folds to cross-validate.")
    ] = None,
    cross_validate: Annotated[
        bool, Option("--cross-validate", help="Score all rows in 5 folds, then train on all.")
    ] = False,
    mask: Annotated[str, Option(help="Deep Noir's mask: heads, slices or none.")] = "heads",
    positions: Annotated[str, Option(help="Where Deep Noir steers: answer or all.")] = "answer",
    rounds: Annotated[int, Option(help="Deep Noir's rounds, at most 5.")] = 1,
    harden: Annotated[bool, Option("--harden", help="Also fit on injected copies.")] = False,
    seed: Seed = 0,
    out: OutFolder = None,
    as_json: AsJson = False,
) -> None:
    """Find both steerings, score them beside their controls, and write a report."""
    if cross_validate and (
        (train_size, max_held_out) != (_TRAIN_SIZE, _MAX_HELD_OUT) or folds == 1
    ):
        raise NoirLensError(
            "--cross-validate trains on and scores every row, in 2 folds or more; leave out "
            "--train-size, --max-held-out and --folds 1."
        )
    task = data.load()
    folder = results_folder(out, task.name)
    if cross_validate:
        train = task.distinct()
    else:
        (train, *_), _ = split = task.folds(train_size, folds or 1, seed)

    from noir_lens.deep_noir import Settings
    from noir_lens.experiments.comparison import compare_split
    from noir_lens.plots import save_figure
    from noir_lens.report import write_report

    options: dict[str, Any] = {"mask": mask, "positions": positions, "rounds": rounds}
    Settings(**options)  # a mistake in these should not wait for the model
    options |= {"seed": seed, "harden": harden}
    loaded = model.load()
    recording = None if harden else nl.record(loaded, train, positions=positions, seed=seed)
    curve = nl.chronometry(loaded, train, recording=recording)
    if cross_validate:
        result = nl.cross_validate(loaded, train, folds=folds or 5, recording=recording, **options)
    else:
        result = compare_split(loaded, *split, max_held_out, recording=recording, **options)

    found = {method: discoveries[0] for method, discoveries in result.discoveries.items()}
    results = {**found, "chronometry": curve, "comparison": result}
    files = {name: one.save(folder / f"{name}.safetensors") for name, one in results.items()}
    files["curve"] = save_figure(curve.plot(), folder / "crystallization.html")
    files["report"] = write_report(folder / "report.html", result, curve)
    scored = "cross-validated" if cross_validate else "held-out"
    lines = [
        f"Scores are on {len(result.targets)} {scored} examples. {result.verdict}",
        f"Chronometry: {curve.summary()}",
        *(f"{method}: {one.summary()}" for method, one in found.items()),
        f"Recommended, from the train examples alone: {result.recommended}.",
    ]
    show(
        as_json,
        "\n".join(lines),
        result.to_frame() if as_json else result.overview(),
        files,
        model=curve.model,
        task=task.name,
        classes=task.classes,
        n_train=len(train),
        n_held_out=len(result.targets),
        crystallization_layer=curve.crystallization_layer,
        verdict=result.verdict,
        recommended=result.recommended,
        chosen={method: one.chosen.to_dict("records") for method, one in found.items()},
    )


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


@command
def evaluate(
    steering: SavedSteering,
    data: DataOptions,
    model: ModelOptions,
    strict: Strict = True,
    as_json: AsJson = False,
) -> None:
    """Score a saved steering on labelled data, leaving out its train examples."""
    import pandas as pd

    from noir_lens.evaluation import evaluate_each
    from noir_lens.steering import steering_of

    saved = steering_of(nl.load(steering))
    task = data.load(**saved.origin.format.options())
    seen = saved.origin.seen(task)
    if seen.all():
        raise NoirLensError("Every text here is a train example of this steering; give new data.")
    if seen.any():
        notify(f"Set aside {seen.sum()} text(s) that the steering was fitted on.")
    loaded = model.load(saved.origin.model)
    unsteered, steered = evaluate_each(loaded, task[~seen], [None, saved], strict=strict)
    scores = {"unsteered": unsteered, "steered": steered}
    table = pd.DataFrame([{"method": name, **one.measures()} for name, one in scores.items()])
    show(
        as_json,
        f"Steered: {steered.summary()}\n\n{steered.confusion}",
        table,
        {},
        n_held_out=len(steered.targets),
        confusion=steered.confusion.to_dict("index"),
        precision=steered.precision,
    )


@command
def predict(
    steering: SavedSteering,
    data: Annotated[str, Argument(help="A file of texts.")],
    model: ModelOptions,
    text: TextColumn = None,
    strict: Strict = True,
    out: Annotated[
        Path | None, Option(help="A .csv, .tsv or .jsonl file.  [default: CSV on stdout]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Label texts with a saved steering, with calibrated probabilities."""
    import pandas as pd

    from noir_lens.readers import load_texts
    from noir_lens.steering import steering_of
    from noir_lens.tables import table_text, write_table

    saved, texts = steering_of(nl.load(steering)), load_texts(data, text=text)
    if out:
        check_writable(out)
        table_text(pd.DataFrame(), out)  # an unknown suffix should not wait for the model
        if out.resolve() == Path(data).resolve():
            raise NoirLensError(f"--out would replace the texts in {data}; name another file.")
    table = nl.predict(model.load(saved.origin.model), texts, saved, strict=strict)
    files = {"predictions": write_table(table, out)} if out else {}
    if out or as_json:
        rows = table if as_json else table["label"].value_counts().reset_index()
        show(as_json, f"Labelled {len(table)} texts.", rows, files)
    else:
        print(table_text(table), end="")
