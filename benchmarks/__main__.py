"""Time noir-lens on public data, and print Markdown tables."""

import argparse
import logging
import sys
from pathlib import Path

import transformers

from benchmarks import circuits, features, public_data, targets
from benchmarks.cases import Case
from benchmarks.peers import contest
from benchmarks.tables import Tables
from noir_lens.core.messages import log

MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
GROUPS = {
    "targets": {
        "passes": targets.passes,
        "routes": targets.routes,
        "arithmetic": targets.arithmetic,
        "overhead": targets.overhead,
        "scaling": targets.scaling,
        "all-positions": targets.all_positions,
    },
    "features": {
        "calls": features.calls,
        "commands": features.commands,
        "variations": features.variations,
        "many": features.many,
    },
    "peers": {"circuits": circuits.circuits, "contest": contest.compete},
}


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    # Notices and loading bars would break up the tables.
    log.setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    sizes = (options.train_size, options.held_out, options.repeats)
    cases = [Case(options.folder.resolve(), name, *sizes) for name in options.model]
    tables = Tables(options.json)
    for group, parts in GROUPS.items():
        for name, measure in parts.items():
            if group in options.only or name in options.only:
                measure(cases, tables)
    if tables.failures:
        sys.exit("Failed:\n" + "\n".join(tables.failures))


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*GROUPS, *(name for parts in GROUPS.values() for name in parts)]
    add = parser.add_argument
    add("folder", type=Path, help="holds sms_spam.csv and the other public sets")
    add("--only", nargs="+", choices=names, default=GROUPS, metavar="NAME", help=", ".join(names))
    add("--model", nargs="+", default=MODELS, help="the first is the starting case")
    add("--train-size", type=int, default=Case.train_size)
    add(
        "--held-out", type=int, default=Case.held_out_size, help="examples that peers are scored on"
    )
    add("--repeats", type=int, default=Case.repeats, help="of each short job")
    add("--json", type=Path, help="also save the tables here")
    options = parser.parse_args(arguments)
    if not (start := public_data.path(options.folder, Case.data)).is_file():
        parser.error(f"{start} is missing; benchmarks/README.md lists the data to put there.")
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    return options


if __name__ == "__main__":
    main()
