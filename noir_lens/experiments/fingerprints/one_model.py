"""A model's fingerprint: the same measurements on several train sets and in several templates."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from statistics import median, median_high
from typing import Any

import numpy as np
import pandas as pd

from noir_lens import __version__
from noir_lens.core.messages import NoirLensError, check_choice, check_whole, listing, log, progress
from noir_lens.core.result import Result
from noir_lens.engine.recording import check_trainable
from noir_lens.experiments.fingerprints import distances
from noir_lens.experiments.fingerprints.gains import MAGNITUDE, check_measurable
from noir_lens.experiments.fingerprints.one_run import Run
from noir_lens.experiments.fingerprints.profiles import rank_correlation
from noir_lens.experiments.fingerprints.topology import Topology
from noir_lens.instruments.crystallization import FEWEST_EXAMPLES
from noir_lens.instruments.tuned import TunedLens
from noir_lens.plots import fingerprints as plots
from noir_lens.plots import sized
from noir_lens.readers import BUILT_IN_TEMPLATES, load_task
from noir_lens.tasks.copies import digests
from noir_lens.tasks.prompts import PromptFormat
from noir_lens.tasks.task import Task
from noir_lens.tasks.templates import Template, checked_template, escaped

Templates = Sequence[Template] | Mapping[str, Sequence[Template]] | None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fingerprint(Result, tag="fingerprint"):
    """A run for each task, template and seed. Where `task` may be left out, it is the first."""

    model: str
    runs: tuple[Run, ...]
    settings: dict[str, dict[str, Any]]
    """By task, all that decided its runs apart from the model."""

    @property
    def tasks(self) -> tuple[str, ...]:
        return tuple(self.settings)

    @property
    def n_layers(self) -> int:
        return len(self.runs[0].lens)

    def runs_of(self, task: str | None = None) -> list[Run]:
        task = self.tasks[0] if task is None else task
        check_choice("task", task, self.tasks)
        return [run for run in self.runs if run.task == task]

    def topology(self, task: str | None = None) -> Topology:
        """The correction topology, averaged over a task's runs."""
        runs = self.runs_of(task)
        repeats = {name: _alike(runs, name, "template") for name in runs[0].topology.maps}
        return Topology.mean([run.topology for run in runs], repeats)

    def distance(self, other: "Fingerprint") -> float:
        """How far apart the two models' profiles are, whatever their depths and tasks.

        It is about 1 between one model's fingerprints on two tasks. If the fingerprints have tasks
        in common, only those count.
        """
        if not isinstance(other, Fingerprint):
            raise NoirLensError(
                f"Expected a fingerprint, not this {type(other).__name__}; make one with "
                "noir_lens.fingerprint, or open its file with noir_lens.load."
            )
        shared = set(self.tasks) & set(other.tasks)
        return distances.distance(*(one.runs_among(shared or one.tasks) for one in (self, other)))

    def runs_among(self, tasks: Collection[str]) -> list[Run]:
        return [run for run in self.runs if run.task in tasks]

    def curves(self, task: str | None = None) -> pd.DataFrame:
        """Every curve by layer: the runs' mean, lowest and highest."""
        columns = {"layer": np.arange(self.n_layers)}
        for name in self.runs[0].curves:
            values = np.stack([run.measures[name] for run in self.runs_of(task)])
            columns |= {name: values.mean(0), f"{name}_low": values.min(0)}
            columns[f"{name}_high"] = values.max(0)
        return pd.DataFrame(columns)

    def crystallization_depth(self, task: str | None = None) -> float | None:
        """The runs' median, as a share of the blocks. `None` if half never crystallize."""
        runs = self.runs_of(task)
        middle = median if runs[0].profiles else median_high  # format 1 has only whole layers
        depth = middle(run.crystallization_depth or np.inf for run in runs)
        return None if depth == np.inf else depth

    def agreement(self) -> pd.DataFrame:
        """How alike two runs are, on average, when only the seed or only the template differs.

        1 is the same. Curves and maps are compared by rank correlation, chosen heads by their
        overlap (Jaccard's), and layers by how often they are the same one.
        """
        measures = [*self.runs[0].measures, "crystallization layer"]
        measures += ["chosen layer", "chosen heads"] if "gain" in measures else []
        rows = [
            (task, measure, *(_alike(self.runs_of(task), measure, x) for x in ("template", "seed")))
            for task, measure in product(self.tasks, measures)
        ]
        return pd.DataFrame(rows, columns=["task", "measure", "across_seeds", "across_templates"])

    def summary(self) -> str:
        return " ".join([f"{self.model}, {self.n_layers} layers.", *map(self._told, self.tasks)])

    def to_frame(self) -> pd.DataFrame:
        """A row per run. Accuracies are balanced, and on its train examples."""
        names = ("task", "template", "seed", "crystallization_layer", "layer", "heads")
        rows = [{name: getattr(run, name) for name in names} | run.accuracies for run in self.runs]
        return pd.DataFrame(rows).astype({"crystallization_layer": "Int64", "layer": "Int64"})

    @sized
    def plot(self, task: str | None = None) -> Any:
        """The curves above the maps, for one task or side by side for the first few."""
        tasks = self.tasks[: plots.MOST_COLUMNS] if task is None else [task]
        return plots.fingerprint(self.model, [self.column(one, one) for one in tasks])

    def column(self, task: str, title: str) -> plots.Column:
        """What a figure shows of one task."""
        depth, topology = self.crystallization_depth(task), self.topology(task)
        return plots.Column(title, self.curves(task), depth, topology.maps, topology.unsteady)

    def _told(self, task: str) -> str:
        runs, depth = self.runs_of(task), self.crystallization_depth(task)
        last, each = self.curves(task).iloc[-1], [run.crystallization_depth or 0 for run in runs]
        when = f"crystallizes {depth:.0%} of the way through" if depth else "does not crystallize"
        spread = (
            f"{min(each):.0%} to {max(each):.0%}" if all(each) else f"never {each.count(0)} time(s)"
        )
        return (
            f"On {task} the decision {when} ({spread} over {len(runs)} run(s)); the last layer's "
            f"AUROC is {last['lens']:.2f} by the lens and {last['probe']:.2f} by a linear probe."
        )


def fingerprint(
    model: Any,
    tasks: Task | Iterable[Task] | None = None,
    *,
    templates: Templates = None,
    seeds: int = 3,
    train_size: int = 50,
    corrections: bool = True,
    magnitude: float = MAGNITUDE,
    lens: TunedLens | None = None,
    seed: int = 0,
) -> Fingerprint:
    """Measure where a model forms a decision and can be corrected, across seeds and templates.

    Args:
        model: A TransformerLens model.
        tasks: One labelled task, or several of different names. By default, the built-in ones.
        templates: Wordings to try beside each task's own: a list, or a list for each task's name.
            By default there is one, the task's own behind a line that names the labels.
        seeds: How many disjoint sets of examples to repeat on.
        train_size: How many class-balanced examples each set has.
        corrections: Whether to run Deep Noir, the relay and steering along each head too. They
            take most of the time, and `distance` does not need them.
        magnitude: That of the steering along each head, in tenths of the stream's norm.
        lens: A tuned lens for the crystallization curves, in place of the logit lens.
        seed: The first of the seeds.
    """
    plans = plan(tasks, templates, seeds, train_size, corrections, magnitude, seed)
    jobs, settings = [], {}
    for trains, others in plans:
        own = trains[0].format.for_model(model)
        given = [own.template, *(_instructed(own) if others is None else others)]
        wordings = list({repr(one): one for one in map(checked_template, given)}.values())
        # Messages are always a chat, and a string is one if the task's own template is.
        formats = [
            own.options() | {"template": wording, "chat": own.chat or not isinstance(wording, str)}
            for wording in wordings
        ]
        for (number, options), (offset, train) in product(enumerate(formats), enumerate(trains)):
            jobs.append((train.replace(**options), number, seed + offset))
        settings[trains[0].name] = {
            **{name: value for name, value in own.options().items() if name != "template"},
            "templates": tuple(wordings),
            "seeds": seeds,
            "train_size": train_size,
            "examples": _checksum(trains),
            "magnitude": magnitude,
            "lens": "logit" if lens is None else "tuned",
            "version": __version__,
        }
    runs = []
    with progress("Fingerprinting", len(jobs), "run") as bar:
        for train, template, run_seed in jobs:
            log.info(f"Measuring {train.name} in template {template}, with seed {run_seed}.")
            runs.append(
                Run.of(model, train, template, run_seed, magnitude if corrections else None, lens)
            )
            bar.update()
    return Fingerprint(model=runs[0].topology.model, runs=tuple(runs), settings=settings)


def plan(
    tasks: Task | Iterable[Task] | None,
    templates: Templates,
    seeds: int,
    train_size: int,
    corrections: bool,
    magnitude: float,
    seed: int,
) -> list[tuple[list[Task], Sequence[Template] | None]]:
    """Each task's train sets and other templates. Refuses all that it can without a model."""
    if tasks is None:  # models differ in whether they get a BOS token, and the prompts should not
        tasks = [load_task(name, prepend_bos=True) for name in BUILT_IN_TEMPLATES]
    tasks = list(tasks) if isinstance(tasks, Iterable) else [tasks]
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise NoirLensError(
            "Expected one or more tasks with labels, and no completions; see noir_lens.load_task."
        )
    names = [task.name for task in tasks]
    if len(set(names)) < len(names):
        raise NoirLensError(
            f"Two tasks share a name in {listing(names)}; rename one with task.replace(name=...)."
        )
    if seeds < 1:
        raise NoirLensError(f"seeds={seeds} leaves nothing to measure; use 1 or more, better 3.")
    check_whole("train_size", train_size, FEWEST_EXAMPLES)
    by_name = templates if isinstance(templates, Mapping) else dict.fromkeys(names, templates)
    for name in by_name:
        check_choice("task", name, names)
    plans = []
    for task in tasks:
        others = by_name.get(task.name)
        if isinstance(others, str) or any(isinstance(one, Mapping) for one in others or ()):
            others = [checked_template(others)]
        trains, _ = task.folds(train_size, seeds, seed)
        check_trainable(trains[0])
        if corrections:
            check_measurable(trains[0], magnitude)
        for template in others or ():
            trains[0].replace(template=template)
        plans.append((trains, others))
    return plans


def _instructed(own: PromptFormat) -> list[Template]:
    """A rewording that keeps the meaning of any template, even one that explains its labels."""
    *others, last = map(escaped, own.classes)
    request = "with a label's code" if own.codes else f"{', '.join(others)} or {last}"
    line, template = f"Read the following, then answer {request}.\n\n", own.template or ""
    if isinstance(template, str):
        return [line + template]
    first, *rest = template
    return [[{**first, "content": line + first["content"]}, *rest]]


def _checksum(trains: Sequence[Task]) -> str:
    parts = (part for train in trains for part in (digests(train.texts), train.targets))
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]


def _alike(runs: Sequence[Run], measure: str, same: str) -> float:
    """The mean likeness of two runs that have the `same` seed, or the same template."""
    pairs = [pair for pair in combinations(runs, 2) if len({vars(run)[same] for run in pair}) == 1]
    return float(pd.Series([_likeness(*pair, measure) for pair in pairs], dtype=float).mean())


def _likeness(a: Run, b: Run, measure: str) -> float:
    match measure:
        case "crystallization layer":
            return float(a.crystallization_layer == b.crystallization_layer)
        case "chosen layer":
            return float(a.layer == b.layer)
        case "chosen heads":
            first, second = ({(run.layer, head) for head in run.heads} for run in (a, b))
            return len(first & second) / len(first | second) if first | second else 1.0
    return rank_correlation(a.measures[measure], b.measures[measure])
