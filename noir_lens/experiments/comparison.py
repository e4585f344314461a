"""Methods beside their controls, on the same held-out examples, with a recommendation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
from jaxtyping import Int

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, log
from noir_lens.core.sampling import fold_numbers, seeded
from noir_lens.engine import Trace
from noir_lens.engine.recording import Recording
from noir_lens.experiments import controls
from noir_lens.experiments.protocol import Readout, Rows, Split, Watcher, by_name, score, unseen
from noir_lens.experiments.verdicts import Comparison
from noir_lens.methods import Discovery, Method, MethodChoice, choose_methods
from noir_lens.methods.discoveries import OutOfFold
from noir_lens.model import as_network
from noir_lens.plots.scores import CONTROL_TITLES
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.evaluation import Evaluation
from noir_lens.tasks import copies
from noir_lens.tasks.task import Task, check_task

_RANDOM_PAIRS = 8  # over all train sets together


def compare(
    model: Any,
    task: Task,
    held_out: Task | None = None,
    *,
    methods: MethodChoice = None,
    steerings: Mapping[str, Steering | HoldsSteering] | None = None,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 500,
    seed: int = 0,
    harden: bool = False,
    recording: Recording | None = None,
    **settings: Any,
) -> Comparison:
    """Fit some methods and every control, then score them all in one pass over held-out data.

    Args:
        model: A TransformerLens model.
        task: Labelled texts, from which the train sets are drawn.
        held_out: The examples to score. If they are given, all of `task` is trained on, in `folds`
            equal parts. By default they are a balanced sample of the rest of `task`.
        methods: The names of the methods to fit. By default, Deep Noir and the relay.
        steerings: Steerings from elsewhere, by name, to score beside the rest.
        train_size: How many class-balanced examples each train set has.
        folds: How many disjoint train sets to fit on.
        max_held_out: The most other examples to score.
        seed: Decides every random draw.
        harden: Whether to fit also on copies of the texts that try to talk the model into a label.
        recording: What `record` gave for the train examples, which saves the pass over them.
        settings: Settings of the methods, as for `discover`.
    """
    chosen = choose_methods(methods, **settings)
    if held_out is None:
        split = Split.draw(task, train_size, folds, max_held_out, seed)
    else:
        split = _given_split(task, held_out, folds, seed)
    return compare_split(model, split, chosen, harden, recording, brought=steerings)


def compare_split(
    model: Any,
    split: Split,
    methods: Mapping[str, Method],
    harden: bool = False,
    recording: Recording | None = None,
    watcher: Watcher | None = None,
    brought: Mapping[str, Steering | HoldsSteering] | None = None,
) -> Comparison:
    """`compare`, on data that is already divided. A `recording` is of the first train set."""
    given = _checked(model, split.trains[0], brought or {}, methods)
    fits: list[dict[str, Discovery]] = []
    entries = []
    for found, own in split.fits(model, methods, harden, recording):
        fits.append(found if fits else _cross_validated(methods, found, own))
        entries.append(_rows(fits[-1], own, ceil(_RANDOM_PAIRS / len(split.trains)), given))
        del own
    origins = [next(iter(found.values())).steering.origin for found in fits]
    held_out = unseen(model, split.held_out, origins + [one.origin for one in given.values()])
    log.info(f"Scoring {len(held_out)} held-out examples.")
    rows = {name: [entry for own in row for entry in own] for name, row in by_name(entries).items()}
    return Comparison(
        evaluations=score(model, held_out, rows, ["random"], watcher),
        discoveries=by_name(fits),
        recommended=_recommended(fits[0].values()),
        brought={name: one.relative_norm for name, one in given.items()},
    )


def cross_validate(
    model: Any,
    task: Task,
    *,
    methods: MethodChoice = None,
    folds: int = 5,
    seed: int = 0,
    harden: bool = False,
    recording: Recording | None = None,
    **settings: Any,
) -> Comparison:
    """Score every example by fits on the other folds, and fit each method on all examples too.

    Args:
        model: A TransformerLens model.
        task: Labelled texts.
        methods: The names of the methods to fit. By default, Deep Noir and the relay.
        folds: How many parts to divide the examples into.
        seed: Decides every random draw.
        harden: Whether to fit also on copies of the texts that try to talk the model into a label.
        recording: What `record` gave for the train examples, which saves the pass over them.
        settings: Settings of the methods, as for `discover`.
    """
    if folds < 2:
        raise NoirLensError(f"Cross-validation cannot work with folds={folds}; use 2 or more.")
    check_task(task)
    task, chosen = task.distinct(), choose_methods(methods, **settings)
    ((on_all, recording),) = Split([task], task[:0], seed).fits(model, chosen, harden, recording)
    groups = recording.groups[: len(task)]
    fold_of, parts = _partition(task, groups, folds, seed), []
    for fold in range(folds):
        split = Split([task[fold_of != fold]], task[fold_of == fold], seed)
        ((found, recording),) = split.fits(model, chosen, harden)
        rows = _rows(found, recording, _RANDOM_PAIRS, {})
        parts.append(score(model, split.held_out, rows, briefly=["random"]))
    evaluations = {
        name: tuple(_pooled(one, fold_of, groups) for one in zip(*row, strict=True))
        for name, row in by_name(parts).items()
    }
    for name, one in on_all.items():
        (pooled,) = evaluations[name]
        scored = OutOfFold(pooled.logits[pooled.counted], pooled.targets[pooled.counted])
        on_all[name] = one.calibrated(scored)
    return Comparison(
        evaluations=evaluations,
        discoveries=by_name([on_all]),
        recommended=_recommended(on_all.values()),
        cross_validated=True,
    )


def _rows(
    found: Mapping[str, Discovery],
    recording: Recording,
    random_pairs: int,
    given: Mapping[str, Steering],
) -> Rows:
    """All that is fitted on one train set. It holds no recording, so train sets do not add up."""
    steerings = {name: one.steering for name, one in found.items()}
    own = {name: read for one in found.values() for name, read in one.readouts().items()}
    largest_first = sorted(given.values(), key=lambda one: -one.relative_norm)
    return {
        "bias": [controls.label_bias(recording)],
        "random": controls.random_directions(
            [*largest_first, *steerings.values()], recording, random_pairs
        ),
        **{name: [steering] for name, steering in (steerings | dict(given)).items()},
        **{name: [_from_trace(read)] for name, read in own.items()},
        "probe": [controls.linear_probe(recording)],
        "tf-idf": [controls.tfidf(recording.task)],
    }


def _checked(
    model: Any, train: Task, brought: Mapping[str, Any], methods: Mapping[str, Method]
) -> dict[str, Steering]:
    """The user's own steerings, once it is known that each can share the comparison's pass."""
    if not isinstance(brought, Mapping):
        raise NoirLensError('Each steering needs a name; give them as steerings={"mine": mine}.')
    given = {str(name): steering_of(one) for name, one in brought.items()}
    for name, steering in given.items():
        if name in {*CONTROL_TITLES, *methods}:
            raise NoirLensError(f"The table has a row {name!r} already; rename that steering.")
        steering.check_fits(as_network(model))
        if steering.classes and steering.origin.format != train.format.for_model(model):
            raise NoirLensError(
                f"The steering {name!r} was fitted with other labels or another prompt; give the "
                "task its settings, or score it alone with evaluate."
            )
    return given


def _from_trace(read: Callable[[Trace], np.ndarray]) -> Readout:
    return lambda _texts, trace: read(trace)


def _cross_validated(
    methods: Mapping[str, Method], found: dict[str, Discovery], recording: Recording
) -> dict[str, Discovery]:
    """A fit at all positions is slow to repeat, so it waits to see if the others fall short."""
    slow = {name: one.needs(recording.net.n_layers).everywhere for name, one in methods.items()}
    for name in sorted(methods, key=slow.__getitem__):
        if found[name].helps and not (slow[name] and any(map(_is_proven, found.values()))):
            found = found | {name: methods[name].cross_validated(found[name], recording)}
    return found


def _is_proven(found: Discovery) -> bool:
    if not (found.helps and (scored := found.out_of_fold)):
        return False
    beats_unsteered = scored.accuracy > found.unsteered_train_accuracy
    return beats_unsteered and stats.above_chance(scored.correct, scored.targets)


def _recommended(discoveries: Iterable[Discovery]) -> str:
    """By calibrated log loss, which on few examples is steadier than accuracy."""
    losses = {
        found.method: float(
            stats.log_loss(scored.logits / found.steering.temperature, scored.targets)
        )
        for found in discoveries
        if _is_proven(found) and (scored := found.out_of_fold)
    }
    return min(losses, key=losses.__getitem__, default="unsteered")


def _given_split(train: Task, held_out: Task, train_sets: int, seed: int) -> Split:
    check_task(train)
    check_task(held_out)
    if held_out.template not in (None, train.template):
        raise NoirLensError("The train and held-out tasks have different templates; use one.")
    part_of = _partition(train, train.groups, train_sets, seed)
    trains = [train[part_of == part] for part in range(train_sets)]
    return Split(trains, held_out.in_format(train.format), seed)


def _partition(
    task: Task, groups: copies.Groups, parts: int, seed: int
) -> Int[np.ndarray, " example"]:
    """Each example's part. Every part has every class, and copies stay together."""
    rarest = np.bincount(task.targets[stats.firsts(groups)], minlength=len(task.classes)).min()
    if not 1 <= parts <= rarest:
        raise NoirLensError(
            f"Too few examples for {parts} fold(s): the rarest class has {rarest}; "
            "use fewer folds or add examples."
        )
    return fold_numbers(task.targets, parts, seeded(seed), groups)


def _pooled(parts: Sequence[Evaluation], fold_of: np.ndarray, groups: copies.Groups) -> Evaluation:
    """The evaluations of the folds, as one in row order."""
    order, sizes = fold_of.argsort(kind="stable").argsort(), np.bincount(fold_of)
    changes: dict[str, Any] = {
        name: float(np.average([getattr(part, name) for part in parts], weights=sizes))
        for name in Evaluation.OVER_VOCABULARY
    }
    for name in ("targets", "logits"):
        changes[name] = np.concatenate([getattr(part, name) for part in parts])[order]
    for name in ("n_cut", "n_seen"):
        changes[name] = sum(getattr(part, name) for part in parts)
    same = groups * len(parts[0].classes) + changes["targets"]
    return replace(parts[0], groups=same, folds=fold_of, **changes)
