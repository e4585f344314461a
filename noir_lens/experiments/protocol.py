"""The protocol that every experiment follows: split the task, fit on each train set, score.

Nothing that is fitted sees a held-out example, and all rows are scored on the same ones.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from noir_lens.core.messages import NoirLensError, listing, log, notify
from noir_lens.core.sampling import round_robin, seeded
from noir_lens.engine import Trace
from noir_lens.engine.recording import Recording
from noir_lens.methods import Discovery, Method
from noir_lens.methods.fitting import record_for
from noir_lens.steering.base import Steering
from noir_lens.steering.evaluation import Evaluation, evaluate_each
from noir_lens.steering.origin import Origin
from noir_lens.tasks.task import Task, check_task

Readout = Callable[[Sequence[str], Trace], Float[np.ndarray, "example label"]]
"""Label scores for some texts from outside the model, which may look at their unsteered trace."""
Watcher = Callable[[Sequence[str], Trace], None]
"""Is shown the held-out texts and their unsteered trace, batch by batch."""
Rows = Mapping[str, Sequence[Steering | Readout]]
"""By the name of a table's row, what to score for it: as a rule, one thing for each train set."""
Scores = dict[str, tuple[Evaluation, ...]]

_FEWEST_BALANCED = 60


@dataclass(frozen=True)
class Split:
    """Disjoint train sets, and the examples on which all that they fit is scored."""

    trains: Sequence[Task]
    held_out: Task
    seed: int

    @classmethod
    def draw(
        cls, task: Task, train_size: int, train_sets: int, max_held_out: int, seed: int
    ) -> "Split":
        check_task(task)
        trains, rest = task.folds(train_size, train_sets, seed)
        return cls(trains, held_out_sample(rest, max_held_out, seed), seed)

    def fits(
        self,
        model: Any,
        methods: Mapping[str, Method],
        harden: bool = False,
        recording: Recording | None = None,
    ) -> Iterator[tuple[dict[str, Discovery], Recording]]:
        """Each train set's discoveries and recording. A given `recording` is of the first."""
        for number, train in enumerate(self.trains):
            which = f"train set {number + 1}, of " if len(self.trains) > 1 else ""
            log.info(f"Fitting {listing(methods)} on {which}{len(train)} examples.")
            seed, given = self.seed + number, None if number else recording
            own = record_for(model, train, methods.values(), seed, harden, given)
            yield {name: method.find(own, name) for name, method in methods.items()}, own
            del own  # or two recordings would be in memory at once


def held_out_sample(rest: Task, at_most: int, seed: int) -> Task:
    """A class-balanced sample of what a split left. Says how many examples it has."""
    sample, how = rest.balanced(at_most, seed), "balanced by class"
    if len(sample) < min(_FEWEST_BALANCED, at_most // 2, len(rest) // 2):
        sample = rest[round_robin(rest.targets, at_most, seeded(seed))]
        how = "with classes weighted equally. One is rare, so cross-validation would tell more"
    notify(f"Scoring {len(sample)} of the {len(rest)} held-out examples, {how}.")
    return sample


def unseen(model: Any, task: Task, origins: Sequence[Origin]) -> Task:
    """The task without the train examples of some steerings, and without copies of them."""
    tokens = origins[0].formatted(task).tokens(model)
    seen = np.any([origin.seen(task, tokens) for origin in origins], 0)
    if len(set(task.targets[~seen])) < min(2, len(set(task.targets))):
        raise NoirLensError(
            "Fewer than two classes have held-out texts that are not train texts, or copies of "
            "them; give other texts, divide the data with task.split(n), or raise max_text_tokens."
        )
    if seen.any():
        notify(f"Set aside {seen.sum()} held-out text(s) that are train texts, or copies of them.")
    return task[~seen]


def by_name[Entry](fits: Sequence[Mapping[str, Entry]]) -> dict[str, tuple[Entry, ...]]:
    """From each train set's things by name, to each name's things by train set."""
    return {name: tuple(fit[name] for fit in fits) for name in fits[0]}


def score(
    model: Any,
    task: Task,
    rows: Rows,
    briefly: Collection[str] = (),
    watcher: Watcher | None = None,
) -> Scores:
    """An evaluation of each entry, and first one of the "unsteered" model, all from one pass.

    In the rows named in `briefly`, only the first entry gets the measures over the vocabulary.
    """
    entries = {(name, i): entry for name, row in rows.items() for i, entry in enumerate(row)}
    steerings = {key: entry for key, entry in entries.items() if isinstance(entry, Steering)}
    readouts = {key: entry for key, entry in entries.items() if not isinstance(entry, Steering)}
    outside = {key: np.empty((len(task), len(task.classes))) for key in readouts}

    def read_out(numbers: list[int], trace: Trace) -> None:
        texts = [task.texts[number] for number in numbers]
        for key, readout in readouts.items():
            outside[key][numbers] = readout(texts, trace)
        if watcher:
            watcher(texts, trace)

    brief = [(name, i) for name, i in steerings if name in briefly and i]
    order = [*(key for key in steerings if key not in brief), *brief]
    unsteered, *steered = evaluate_each(
        model,
        task,
        [None, *(steerings[key] for key in order)],
        in_full=1 + len(order) - len(brief),
        observer=read_out,
    )
    unmeasured: dict[str, Any] = dict.fromkeys(Evaluation.OVER_VOCABULARY, np.nan)
    scores = dict(zip(order, steered, strict=True))
    scores |= {key: replace(unsteered, logits=x, **unmeasured) for key, x in outside.items()}
    table = {name: tuple(scores[name, i] for i in range(len(row))) for name, row in rows.items()}
    return {"unsteered": (unsteered,) * min(map(len, rows.values()), default=1)} | table
