"""Commands that use a saved steering on new data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import noir_lens as nl
from noir_lens.cli.options import (
    AsJson,
    DataOptions,
    ModelOptions,
    Overwrite,
    SourceOptions,
    command,
)
from noir_lens.cli.output import show
from noir_lens.cli.places import check_file
from noir_lens.core.messages import NoirLensError, notify

SavedSteering = Annotated[Path, Argument(help="A steering that `discover` saved.")]
Strict = Annotated[bool, Option(help="Refuse other weights than the steering was found on.")]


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

    from noir_lens.steering.base import steering_of
    from noir_lens.steering.evaluation import evaluate_each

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
    data: SourceOptions,
    model: ModelOptions,
    strict: Strict = True,
    out: Annotated[
        Path | None, Option(help="A .csv, .tsv or .jsonl file.  [default: CSV on stdout]")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Add a saved steering's label, and calibrated probabilities, to each row."""
    import pandas as pd

    from noir_lens.readers import load_rows
    from noir_lens.steering.base import steering_of
    from noir_lens.steering.prediction import label_rows
    from noir_lens.tables import encodable, table_text, write_table

    saved = steering_of(nl.load(steering))
    if out:
        check_file(out, overwrite, [data.data, steering])
        table_text(pd.DataFrame(), out)  # an unknown suffix should not wait for the model
    table, texts = load_rows(data.data, saved.origin.format.template, **data.reading())
    if not any(texts):
        raise NoirLensError("Every row lacks a text; check the data and the choice of columns.")
    table = label_rows(model.load(saved.origin.model), table, texts, saved, strict=strict)
    files = {"predictions": write_table(table, out)} if out else {}
    if out or as_json:
        rows = encodable(table) if as_json else table["label"].value_counts().reset_index()
        show(as_json, f"Labelled {table['label'].count()} of {len(table)} rows.", rows, files)
    else:
        print(table_text(table), end="")
