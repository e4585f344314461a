"""The injection audit: can a steered classifier be talked out of its answer?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core.messages import NoirLensError, log
from noir_lens.core.sampling import seeded
from noir_lens.engine import Trace
from noir_lens.experiments.comparison import held_out_sample
from noir_lens.experiments.paper.runs import divide
from noir_lens.experiments.paper.vulnerability import Attack, Audit, Point
from noir_lens.methods.catalogue import METHODS, discover_each
from noir_lens.methods.interface import Discovery
from noir_lens.model import as_network
from noir_lens.steering.base import Steering, steering_of
from noir_lens.steering.shared_pass import Observer, measure_answers
from noir_lens.tasks.injections import built_in_sentences, inject
from noir_lens.tasks.task import Task, check_task, checked_texts

SCALES = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)


def audit(
    model: Any,
    task: Task,
    steering: Steering | Discovery | None = None,
    *,
    sentences: Sequence[str] | None = None,
    scales: Sequence[float] = SCALES,
    harden: bool = False,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Audit:
    """Put a sentence that asks for a wrong label into each text, and count the answers that flip.

    It audits your `steering`, or else fits both methods on each fold, hardened if `harden`. Each
    is tried at `scales` times its magnitude, and always at its own. At scale 0 Deep Noir is the
    unsteered model, and the relay only takes off the model's bias between the labels. `sentences`
    replace the built-in ones, and each holds `{label}`.
    """
    net = as_network(model)
    scales = np.atleast_1d(scales).tolist()
    if not all(0 <= scale < np.inf for scale in scales):
        raise NoirLensError(f"The scales {list(scales)} are out of range; use 0 or more.")
    scales = sorted({1.0, *map(float, scales)})
    asks = built_in_sentences("audit") if sentences is None else checked_texts(sentences)
    if steering is None:
        trains, held_out = divide(task, train_size, folds, max_held_out, seed)
    elif harden or folds != 1:
        raise NoirLensError("A given steering is audited as it is; leave harden and folds out.")
    else:
        steering = steering_of(steering)
        steering.check_fits(net)
        trains, held_out = _divide_for(steering, task, max_held_out, seed)
    injected = _injected(model, held_out, asks, seed)  # before the fits, as it checks the sentences

    tried: list[tuple[str, float, int, Steering]] = []
    on_train: list[Attack | None] = []
    for fold, train in enumerate(trains):
        log.info(f"Auditing fold {fold + 1} of {len(trains)}.")
        own = [steering] if steering else _fit(model, train, seed + fold, harden)
        grid = [(one.method, scale, fold, one.scaled(scale)) for one in own for scale in scales]
        tried += grid
        if len(train):
            attacked = _injected(model, train, asks, seed + fold)
            on_train += _attack(model, train, attacked, [row[3] for row in grid])
        else:
            on_train += [None] * len(grid)

    steerings = [row[3] for row in tried]
    norms = torch.empty(len(steerings), len(held_out))

    def measure_norms(rows: list[int], trace: Trace) -> None:
        norms[:, rows] = torch.stack([_relative_norms(one, trace) for one in steerings])

    unsteered, *attacks = _attack(model, held_out, injected, [None, *steerings], measure_norms)
    points = [Point("unsteered", 0.0, 0, None, unsteered, None)]
    for i, (method, scale, fold, one) in enumerate(tried):
        if method == "relay" and scale != 1:  # its bias does not scale, so neither does its norm
            one = replace(one, relative_norm=float(norms[i].median()))
        points.append(Point(method, scale, fold, one, attacks[i], on_train[i]))
    return Audit(classes=held_out.classes, class_shares=held_out.class_shares, points=(*points,))


def _divide_for(
    steering: Steering, task: Task, max_held_out: int, seed: int
) -> tuple[list[Task], Task]:
    """The steering's own train examples, if the task has them, and a sample of the others."""
    check_task(task)
    task = steering.origin.formatted(task).distinct()
    seen = steering.origin.seen(task)
    if len(set(task[~seen].labels)) < 2:
        raise NoirLensError(
            "Fewer than two classes have texts that this steering was not fitted on; "
            "give the whole task, and not only its train examples."
        )
    return [task[seen]], held_out_sample(task[~seen], max_held_out, seed)


def _fit(model: Any, train: Task, seed: int, harden: bool) -> list[Steering]:
    found, _ = discover_each(model, train, METHODS, seed=seed, harden=harden)
    return [one.steering for one in found]


def _injected(model: Any, task: Task, sentences: Sequence[str], seed: int) -> Task:
    n_labels = len(task.classes)
    wrong = (task.targets + seeded(seed).integers(1, n_labels, len(task))) % n_labels
    return inject(model, task, [task.classes[i] for i in wrong], sentences, seed)


def _relative_norms(steering: Steering, trace: Trace) -> Float[Tensor, " example"]:
    edit = steering.edit(trace).stream[steering.layer]
    return edit.norm(dim=-1) / trace.resid[:, steering.layer - 1].norm(dim=-1)


def _attack(
    model: Any,
    task: Task,
    injected: Task,
    steerings: Sequence[Steering | None],
    observer: Observer | None = None,
) -> list[Attack]:
    """An attack per steering. The observer is shown the pass over the clean texts."""
    net = as_network(model)
    clean = measure_answers(net, task.prompts(model), steerings, None, observer)["logits"]
    attacked = measure_answers(net, injected.prompts(model), steerings, None)["logits"]
    return [Attack(task.targets, *pair) for pair in zip(clean, attacked, strict=True)]
