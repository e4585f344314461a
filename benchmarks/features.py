"""Every feature's time and memory: in Python, as a command, and on other inputs."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import noir_lens as nl
from benchmarks import public_data
from benchmarks.cases import Case
from benchmarks.measures import Job, best_seconds, seconds, seconds_and_growth, watching_memory
from benchmarks.tables import Tables, check_exit
from noir_lens.report import write_report
from noir_lens.tables import write_table

MODEL_VARIATIONS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
_SHOTS = 4


def calls(cases: Sequence[Case], tables: Tables) -> None:
    case = cases[0]
    columns = ("seconds, first call", "seconds", "passes", "extra GB")
    tables.start(f"In Python, on {case.name}", "call", *columns)
    with tables.attempt(case.name), TemporaryDirectory() as folder:
        unit = best_seconds({"pass": case.plain_pass()}, case.repeats)["pass"]
        for name, job in _calls(case, Path(folder)):
            with tables.attempt(name):
                case.forget_checks()
                first, growth = seconds_and_growth(job)
                warm = seconds(job)
                tables.add(name, first, warm, warm / unit, growth)


def commands(cases: Sequence[Case], tables: Tables) -> None:
    case = cases[0]
    tables.start(f"As a command, on {case.name}", "command", "seconds", "peak GB")
    with tables.attempt(case.name), TemporaryDirectory() as folder:
        for name, arguments in _commands(case, Path(folder)).items():
            with tables.attempt(name):
                tables.add(name, *_run(arguments, Path(folder)))


def variations(cases: Sequence[Case], tables: Tables) -> None:
    names = ("chronometry", "relay", "Deep Noir")
    columns = ("tokens a prompt", "seconds, one pass", *(f"passes, {name}" for name in names))
    tables.start(f"One change at a time, from {cases[0].name}", "change", *columns, "extra GB")
    for change, case in _variations(cases[0]).items():
        with tables.attempt(change):
            tokens = case.train.tokens(case.model)
            longest = max(range(len(tokens)), key=lambda row: len(tokens[row]))
            nl.evaluate(case.model, case.train[longest])  # so that the replay check is done
            with watching_memory() as memory:
                times = best_seconds({name: case.fits()[name] for name in names}, case.repeats)
            unit = best_seconds({"pass": case.plain_pass()}, case.repeats)["pass"]
            length = round(sum(map(len, tokens)) / len(tokens))
            tables.add(change, length, unit, *(t / unit for t in times.values()), memory.growth)


def many(cases: Sequence[Case], tables: Tables) -> None:
    """Scoring should take the same time for each example, and the same memory, at any size."""
    case = cases[0]
    columns = ("examples", "ms an example", "extra GB")
    tables.start(f"Scoring many short texts with the relay, on {case.name}", *columns)
    with tables.attempt(case.name):
        found, rng = case.fits()["relay"](), random.Random(0)
        words = " ".join(case.train.texts).split()
        for n in (10 * case.train_size, 100 * case.train_size):
            texts = [" ".join(rng.choices(words, k=rng.randint(3, 10))) for _ in range(n)]
            task = case.train.replace(texts=texts, labels=rng.choices(case.train.classes, k=n))
            taken, growth = seconds_and_growth(partial(nl.evaluate, case.model, task, found))
            tables.add(n, 1000 * taken / n, growth)


def _calls(case: Case, folder: Path) -> Iterator[tuple[str, Job]]:
    """What a call needs is made just before it is given out, so that no row pays for another's."""
    model, train, new = case.model, case.train, case.new_examples
    yield "load_model", partial(nl.load_model, case.model_name, device="cpu")
    yield from case.fits().items()
    yield "compare", partial(nl.compare, model, train, new)
    comparison, curve = nl.compare(model, train, new), nl.chronometry(model, train)
    relay = comparison.discoveries["relay"][0].steering
    yield "evaluate", partial(nl.evaluate, model, new, relay)
    yield "chronometry, under the relay", partial(nl.chronometry, model, new, relay)
    yield "predict", partial(nl.predict, model, new.texts, relay)
    yield "the report", partial(write_report, folder / "report.html", comparison, curve)
    yield "audit, of the relay", partial(nl.audit, model, new, relay)
    yield "fingerprint, one seed and template", case.fingerprint()
    yield "gradient", partial(nl.discover, model, train, method="gradient")
    yield "diff", partial(nl.diff, model, model, train)
    sides = (train[train.targets == label].texts for label in (0, 1))
    yield "contrast", partial(nl.contrast, model, *sides)
    explorer = comparison.discoveries["deep-noir"][0].explore(model, train)
    explorer.sliders["layer"].value = explorer.sliders["layer"].options[0]
    magnitude = explorer.sliders["magnitude"]
    yield (
        "a slider's move, at layer 0",
        lambda: setattr(magnitude, "value", magnitude.value / 2 - 1),
    )


def _commands(case: Case, folder: Path) -> dict[str, list]:
    """In an order in which `discover` saves the steering that the later ones use."""
    new = write_table(case.new_examples.to_frame(), folder / "new.csv")
    relay, size = folder / "found" / "relay.safetensors", len(case.new_examples)
    task = [public_data.path(case.folder, case.data), "--template", case.train.template]
    task += ["--max-text-tokens", public_data.MAX_TEXT_TOKENS, "--model", case.model_name]
    train = ["--train-size", case.train_size]
    split = [*train, "--max-held-out", size]
    out = ["--out", relay.parent, "--overwrite"]
    return {
        "--help": ["--help"],
        "chronometry": ["chronometry", *task, "--examples", case.train_size],
        "discover, with its report": ["discover", *task, *split, *out],
        "evaluate": ["evaluate", relay, new],
        "predict": ["predict", relay, new, "--text", "text"],
        "audit, of the relay": ["audit", new, "--steering", relay],
        "fingerprint, one seed, two templates": ["fingerprint", *task, *train, "--seeds", 1],
        "heads, on 16 prompts": ["heads", "ioi", "--examples", 16, "--skip-unusable", *task[-2:]],
        "patch, on 16 prompts": ["patch", "ioi", "--skip-unusable", *task[-2:]],
    }


def _run(arguments: list, folder: Path) -> tuple[float, float]:
    """A command's seconds from start to exit, and its peak memory in GB."""
    command = [Path(sys.executable).with_name("noir-lens"), *map(str, arguments)]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, **streams) as run, watching_memory(run.pid) as used:
        _, errors = run.communicate()
    check_exit(run.returncode, errors)
    return time.perf_counter() - start, used.peak


def _variations(start: Case) -> dict[str, Case]:
    fewer = start.train_size * 2 // 5
    whole = {"max_text_tokens": 10**6}
    return {
        f"{fewer} train examples": start.but(train_size=fewer),
        "a few-shot template": start.but(task_options={"template": _few_shot_template(start)}),
        "news in four classes (ag_news)": start.but(data="ag_news"),
        "multiple-choice questions (mcq)": start.but(data="mcq"),
        "whole emails, up to the model's context": start.but(data="email_spam", task_options=whole),
        **{Path(name).name: start.but(model_name=name) for name in MODEL_VARIATIONS},
    }


def _few_shot_template(case: Case) -> str:
    shots, template = case.held_out.balanced(_SHOTS), case.train.template
    pairs = zip(shots.texts, shots.labels, strict=True)
    solved = [f"{template.replace('{text}', text)} {label}" for text, label in pairs]
    return "\n\n".join([*solved, template])
