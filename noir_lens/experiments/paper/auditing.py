"""The injection audit: can a steered classifier be talked out of its answer?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError
from noir_lens.core.sampling import seeded
from noir_lens.experiments.paper.vulnerability import Attack, Audit, Point
from noir_lens.experiments.protocol import Split, held_out_sample, unseen
from noir_lens.methods import MethodChoice, choose_methods
from noir_lens.model import as_network
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.shared_pass import measure_answers
from noir_lens.tasks.copies import digests
from noir_lens.tasks.injections import built_in_sentences, inject
from noir_lens.tasks.task import Task, check_task, checked_texts

SCALES = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0)


def audit(
    model: Any,
    task: Task,
    steering: Steering | HoldsSteering | None = None,
    *,
    methods: MethodChoice = None,
    sentences: Sequence[str] | None = None,
    scales: Sequence[float] = SCALES,
    harden: bool = False,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Audit:
    """Put a sentence that asks for a wrong label into each text, and count the answers that flip.

    Args:
        model: A TransformerLens model.
        task: A labelled task.
        steering: The steering to audit. Without one, the `methods` are fitted first.
        methods: By default Deep Noir and the relay.
        sentences: Sentences that each hold `{label}`, in place of the built-in ones.
        scales: Multiples of each steering's magnitude to try. Its own is always tried.
        harden: Whether the methods are also fitted on injected copies of the train texts.
        train_size: The number of examples in each train set.
        folds: The number of disjoint train sets.
        max_held_out: The most held-out examples to attack.
        seed: Decides the split, and which text gets which sentence.
    """
    net = as_network(model)
    scales = np.atleast_1d(scales).tolist()
    if not all(0 <= scale < np.inf for scale in scales):
        raise NoirLensError(f"The scales {list(scales)} are out of range; use 0 or more.")
    scales = sorted({1.0, *map(float, scales)})
    asks = built_in_sentences("audit") if sentences is None else checked_texts(sentences)
    if steering is None:
        chosen, split = (
            choose_methods(methods),
            Split.draw(task, train_size, folds, max_held_out, seed),
        )
        # A bad sentence should not wait for the fits.
        _injected(model, split.held_out[:1], asks, seed)
        fits = [
            [one.steering for one in found.values()]
            for found, _ in split.fits(model, chosen, harden)
        ]
    elif harden or folds != 1 or methods is not None:
        raise NoirLensError(
            "A given steering is audited as it is; leave out methods, harden and folds."
        )
    else:
        fits = [[steering := steering_of(steering)]]
        steering.check_fits(net)
        split = _split_for(steering, task, max_held_out, seed)

    points = [
        (number, scale, one.scaled(scale))
        for number, fit in enumerate(fits)
        for one in fit
        for scale in scales
    ]
    on_train: list[Attack | None] = []
    for number, train in enumerate(split.trains):
        own = [steering for owner, _, steering in points if owner == number]
        on_train += (
            _attacks(model, train, own, asks, seed + number) if len(train) else [None] * len(own)
        )
    held_out = unseen(model, split.held_out, [fit[0].origin for fit in fits])
    plain, *attacks = _attacks(
        model, held_out, [None, *(one for *_, one in points)], asks, seed, True
    )
    steered = [
        Point(one.method, scale, number, one, attack, seen)
        for (number, scale, one), attack, seen in zip(points, attacks, on_train, strict=True)
    ]
    return Audit(
        classes=held_out.classes,
        class_shares=held_out.class_shares,
        points=(Point("unsteered", 0.0, 0, None, plain, None), *steered),
    )


def _split_for(steering: Steering, task: Task, max_held_out: int, seed: int) -> Split:
    """The steering's own train examples, if the task has them, and a sample of the others."""
    check_task(task)
    task = steering.origin.formatted(task)
    own, seen = (
        np.isin(digests(task.texts), steering.origin.train_digests),
        steering.origin.seen(task),
    )
    if len(set(task[~seen].labels)) < 2:
        raise NoirLensError(
            "Fewer than two classes have texts that this steering was not fitted on; "
            "give the whole task, and not only its train examples."
        )
    held_out = held_out_sample(task[~seen].distinct(), max_held_out, seed)
    return Split([task[own].distinct()], held_out, seed)


def _injected(model: Any, task: Task, sentences: Sequence[str], seed: int) -> Task:
    n_labels = len(task.classes)
    wrong = (task.targets + seeded(seed).integers(1, n_labels, len(task))) % n_labels
    return inject(model, task, [task.classes[i] for i in wrong], sentences, seed)


def _attacks(
    model: Any,
    task: Task,
    steerings: Sequence[Steering | None],
    sentences: Sequence[str],
    seed: int,
    in_full: bool = False,
) -> list[Attack]:
    """An attack per steering. Texts that the model sees as one prompt count once."""
    net, prompts = as_network(model), task.tokenized(model)
    injected = _injected(model, task, sentences, seed).tokenized(model)
    clean = measure_answers(net, prompts, steerings, len(steerings) if in_full else 0)
    attacked = measure_answers(net, injected, steerings)["logits"]
    rows = stats.firsts(task.groups_given(prompts))
    shares = clean["top_is_label"].mean(1) if in_full else np.full(len(steerings), np.nan)
    return [
        Attack(task.targets[rows], before[rows], after[rows], float(share))
        for before, after, share in zip(clean["logits"], attacked, shares, strict=True)
    ]
