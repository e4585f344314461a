"""The speed that the project promises, each figure beside its target."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

import noir_lens as nl
from benchmarks import baselines
from benchmarks.cases import Case, without_onednn
from benchmarks.measures import (
    Job,
    best_seconds,
    median_interval,
    seconds,
    seconds_and_growth,
    share_in_products,
)
from benchmarks.tables import Tables, at_least, at_most
from noir_lens.engine import Edit
from noir_lens.experiments.fingerprints.flow import Flow

_MOST_PASSES = {"chronometry": 1.0, "relay": 0.8, "Deep Noir": 1.5, "distance": 1.0}
_MOST_OVERHEAD = 2  # per cent
_OVERHEAD_ROUNDS = {8: 6, 1: 20}  # for each repeat, by batch size


def passes(cases: Sequence[Case], tables: Tables) -> None:
    columns = ("seconds", "passes", "target", "passes, first call", "passes, oneDNN off")
    tables.start("Cost in passes", "model", "job", *columns)
    for case in cases:
        with tables.attempt(case.name):
            ours = case.fits() | {"distance": partial(_profiles, case)}
            first = {name: _first_call(case, job) for name, job in ours.items()}
            jobs = {"one pass": case.plain_pass(), **ours, **_also_without_onednn(ours)}
            times = best_seconds(jobs, case.repeats)
            unit = times["one pass"]
            tables.add(case.name, "one pass", unit, 1.0)
            for name, target in _MOST_PASSES.items():
                warm, cold, off = times[name] / unit, first[name] / unit, times[_off(name)] / unit
                tables.add(case.name, name, times[name], warm, at_most(warm, target), cold, off)


def routes(cases: Sequence[Case], tables: Tables) -> None:
    columns = ("ms", "ms, TransformerLens", "times faster", "target", "times faster, oneDNN off")
    tables.start("Against TransformerLens alone", "model", "job", *columns)
    for case in cases:
        for name, (route, target) in _ROUTES.items():
            with tables.attempt(case.name, name):
                ours, count, theirs = route(case)
                jobs = {"theirs": theirs, "ours": ours, **_also_without_onednn({"ours": ours})}
                ms = {job: 1000 * s for job, s in best_seconds(jobs, case.repeats).items()}
                gain, off = (ms["theirs"] * count / ms[job] for job in ("ours", _off("ours")))
                cells = (ms["ours"] / count, ms["theirs"], gain, at_least(gain, target), off)
                tables.add(case.name, name, *cells)


def arithmetic(cases: Sequence[Case], tables: Tables) -> None:
    """The share of a job that is spent multiplying matrices, by torch's profiler."""
    columns = ("job", "% in matrix products", "% in matrix products, oneDNN off")
    tables.start("Where the time goes", "model", *columns)
    for case in cases:
        for name, job in case.fits().items():
            with tables.attempt(case.name, name):
                job()
                shares = (100 * share_in_products(one) for one in (job, without_onednn()(job)))
                tables.add(case.name, name, *shares)


def all_positions(cases: Sequence[Case], tables: Tables) -> None:
    columns = ("seconds", "extra GB", "candidates", "seconds, a hooked pass each", "times faster")
    tables.start('The search with positions="all"', "model", *columns, "target")
    case = cases[0]
    with tables.attempt(case.name):
        hooked = best_seconds({"hooked": _hooked_pass(case)}, case.repeats)["hooked"]
        search, found = partial(nl.discover, case.model, case.train, positions="all"), []
        taken, growth = seconds_and_growth(lambda: found.append(search()))
        count = int((found[0].trials["stage"] != "unsteered").sum())
        gain = count * hooked / taken
        tables.add(case.name, taken, growth, count, count * hooked, gain, at_least(gain, 3))


def overhead(cases: Sequence[Case], tables: Tables) -> None:
    columns = ("method", "prompts", "ms unsteered", "% more", "95% interval", "target")
    tables.start("A steered forward pass", "model", *columns)
    for case in cases:
        with tables.attempt(case.name):
            steerings = {name: case.fits()[name]().steering for name in ("Deep Noir", "relay")}
            for size, rounds in _OVERHEAD_ROUNDS.items():
                plain, *steered = _forward_seconds(case, steerings.values(), size, rounds).T
                for name, times in zip(steerings, steered, strict=True):
                    more = 100 * (times / plain - 1)
                    low, high = median_interval(more)
                    median, unit = float(np.median(more)), 1000 * float(np.median(plain))
                    doubt = ", within the noise" if low < _MOST_OVERHEAD < high else ""
                    verdict = at_most(median, _MOST_OVERHEAD) + doubt
                    interval = f"{low:.1f} to {high:.1f}"
                    tables.add(case.name, name, size, unit, median, interval, verdict)


def scaling(cases: Sequence[Case], tables: Tables) -> None:
    few = cases[0].train_size
    columns = (f"seconds, {few}", f"seconds, {10 * few}", f"extra GB, {10 * few}", "times as long")
    tables.start("Ten times the train examples", "model", "job", *columns, "target")
    for case in cases:
        with tables.attempt(case.name):
            more = case.but(train_size=10 * few)
            small, large = _growing(case, more.new_examples), _growing(more, more.new_examples)
            small["chronometry"]()  # a model's first call would flatter the ratio
            for name in small:
                with tables.attempt(case.name, name):
                    short = best_seconds({name: small[name]}, min(case.repeats, 2))[name]
                    long, growth = seconds_and_growth(large[name])
                    cells = (short, long, growth, long / short, at_most(long / short, 12))
                    tables.add(case.name, name, *cells)


def _growing(case: Case, new: nl.Task) -> dict[str, Job]:
    """Every feature that takes train examples. `new` is what `compare` scores."""
    sizes = {"train_size": case.train_size, "max_held_out": len(new)}
    sides = [case.train[case.train.targets == label].texts for label in (0, 1)]
    return case.fits() | {
        "evaluate": partial(nl.evaluate, case.model, case.train),
        "head_scores": partial(nl.head_scores, case.model, case.train),
        "diff": partial(nl.diff, case.model, case.model, case.train),
        "gradient": partial(nl.discover, case.model, case.train, method="gradient"),
        "contrast": partial(nl.contrast, case.model, *sides),
        "compare": partial(nl.compare, case.model, case.train, new),
        "audit, of both methods": partial(nl.audit, case.model, case.task, **sizes),
        "fingerprint, one seed and template": case.fingerprint(),
    }


def _profiles(case: Case) -> None:
    """What a distance needs of one run of a fingerprint."""
    flow = Flow.of(nl.record(case.model, case.train))
    flow.profiles(), flow.influence()


def _first_call(case: Case, job: Job) -> float:
    case.forget_checks()
    return seconds(job)


def _off(name: str) -> str:
    return f"{name}, oneDNN off"


def _also_without_onednn(jobs: dict[str, Job]) -> dict[str, Job]:
    return {_off(name): without_onednn()(job) for name, job in jobs.items()}


def _hooked_pass(case: Case) -> Job:
    """What one candidate costs without a replay: the whole model, with a hook that adds to it."""
    model = case.model
    vector = torch.full((model.cfg.d_model,), 0.01)
    hooks = [("blocks.1.hook_resid_pre", lambda stream, hook: stream + vector)]
    return partial(baselines.hooked_pass, model, case.train.tokens(model), hooks)


def _lens_route(case: Case) -> tuple[Job, int, Job]:
    prompts = case.train.tokenized(case.model)
    theirs = partial(
        baselines.cached_lens, case.model, prompts.tokens, prompts.objective.candidates
    )
    return case.fits()["chronometry"], 1, theirs


def _candidate_route(case: Case) -> tuple[Job, int, Job]:
    """One step of the coarse scan: every direction of the default search, at one magnitude."""
    recording = nl.record(case.model, case.train)
    found = nl.discover(case.model, case.train, recording=recording, magnitude=1)
    edits = [Edit({direction.layer + 1: direction.unit}) for direction in found.directions]
    return partial(recording.what_if, edits), len(edits), _hooked_pass(case)


# Each gives our job, how many of their job it does, and their job.
_ROUTES = {
    "chronometry, against run_with_cache and the lens": (_lens_route, 2),
    "a replayed candidate, against a hooked pass": (_candidate_route, 50),
}


@torch.no_grad()
def _forward_seconds(case: Case, steerings, size: int, rounds: int) -> np.ndarray:
    """`[round, way]` times of an ordinary call: unsteered, then under each steering."""
    prompts = sorted(case.train.tokens(case.model), key=len)
    start = max(len(prompts) - size, 0) // 2
    tokens, mask = baselines.padded(prompts[start : start + size])
    call = partial(case.model, tokens, attention_mask=mask)
    ways = [nullcontext, *(partial(steering.apply, case.model) for steering in steerings)]
    times, rng = np.empty((1 + rounds * case.repeats, len(ways))), np.random.default_rng(0)
    for row in times:
        for way in rng.permutation(len(ways)):
            with ways[way]():
                row[way] = seconds(call)
    return times[1:]  # the first round is a warm-up
