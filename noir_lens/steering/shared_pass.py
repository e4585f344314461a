"""One pass over some prompts, batch by batch, that serves any number of steerings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import resources

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core.messages import notify
from noir_lens.engine import Keep, Trace, traces
from noir_lens.model import Network
from noir_lens.steering.base import Steering
from noir_lens.tasks.objectives import AmongLabels, Objective, is_on_top, pooled
from noir_lens.tasks.prompts import SLOT, PromptFormat, Prompts

Observer = Callable[[list[int], Trace], None]
"""Shown each batch's row numbers and unsteered trace, so that the one pass can serve it too."""

_ROWS_TO_UNEMBED = 96


def measure_answers(
    net: Network,
    prompts: Prompts,
    steerings: Sequence[Steering | None],
    in_full: int = 0,
    observer: Observer | None = None,
) -> dict[str, np.ndarray]:
    """Measures as `[steering, example, ...]`.

    Every steering gets its label logits. The first `in_full` also get the measures that need the
    whole vocabulary.
    """
    given = {i: steering for i, steering in enumerate(steerings) if steering}
    for steering in given.values():
        prompts = steering.framed(prompts)
    measures: dict[str, np.ndarray] = {}
    with net.evaluating():
        for rows, trace in traces(net, prompts, _keep_for(given.values())):
            finals = trace.resid[:, -1].repeat(len(steerings), 1, 1)
            if given:
                finals[list(given)] = trace.what_if([s.edit(trace) for s in given.values()])
            _redo_veiled(net, prompts.take(rows), given, finals)
            objective = prompts.objective.take(rows)
            batch = {"logits": objective.read(net.logits, finals)}
            if in_full:
                batch |= _vocabulary(net, trace.resid[:, -1], finals[:in_full], objective)
            for name, values in batch.items():
                if name not in measures:
                    measures[name] = np.empty((len(values), len(prompts.tokens), *values.shape[2:]))
                measures[name][:, rows] = values.numpy()
            if observer:
                observer(rows, trace)
            del trace  # or two batches would be in memory at once
    return measures


def say_how_many_are_veiled(prompts: Prompts, steerings: Collection[Steering]) -> None:
    veils = {steering.veil for steering in steerings if steering.veil}
    if count := sum(any(veil.over(one) != one for veil in veils) for one in prompts.tokens):
        notify(
            f"{count} of {len(prompts.tokens)} texts name a label, and a hardened relay answers "
            "them without that word."
        )


def unrelated_kl(
    net: Network, like: Prompts, steerings: Sequence[Steering | None]
) -> Float[np.ndarray, " steering"]:
    """How far each steering moves the next token of sentences on other subjects, in nats."""
    texts = (resources.files("noir_lens") / "data/unrelated.txt").read_text("utf-8").splitlines()
    bare = PromptFormat(("a", "the"), SLOT).for_model(net.model).encode(net.model.tokenizer, texts)
    prompts = Prompts(bare.tokens, AmongLabels(()), like.frame)
    return measure_answers(net, prompts, steerings, len(steerings))["kl"].mean(1)


def _redo_veiled(
    net: Network,
    prompts: Prompts,
    steerings: Mapping[int, Steering],
    finals: Float[Tensor, "steering example d_model"],
) -> None:
    """Put right the `finals` of the prompts that a veil changes, with a pass over just those."""
    for veil in {steering.veil for steering in steerings.values() if steering.veil}:
        own = {i: steering for i, steering in steerings.items() if steering.veil == veil}
        if rows := [row for row, one in enumerate(prompts.tokens) if veil.over(one) != one]:
            veiled, keep = veil.over_all(prompts.take(rows)), _keep_for(own.values())
            ((_, trace),) = traces(net, veiled, keep, together=range(len(rows)))
            edits = [steering.edit(trace) for steering in own.values()]
            finals[torch.tensor(list(own))[:, None], rows] = trace.what_if(edits)


def _keep_for(steerings: Collection[Steering]) -> Keep:
    return Keep(
        heads=any(steering.keep.heads for steering in steerings),
        replay_from=min((steering.keep.replay_from or 0 for steering in steerings), default=None),
        everywhere=any(steering.keep.everywhere for steering in steerings),
    )


def _vocabulary(
    net: Network, unsteered: Tensor, finals: Tensor, objective: Objective
) -> dict[str, Tensor]:
    """The measures that need every token's logit, a few examples at a time to save memory."""
    changed = (finals != unsteered).flatten(1).any(1)
    streams, source = torch.cat([unsteered[None], finals[changed]]), changed.cumsum(0) * changed
    size, parts = max(1, _ROWS_TO_UNEMBED // len(streams)), []
    every_answer = objective.answers().expand(len(unsteered), -1)
    for some, answers in zip(streams.split(size, 1), every_answer.split(size), strict=True):
        logits = net.logits(some)
        mass, on_top = (
            (pooled(logits, answers) - logits.logsumexp(-1)).exp(),
            is_on_top(logits, answers),
        )
        others = logits.scatter_(-1, answers.expand(len(some), -1, -1), -1e9).log_softmax(-1)
        before = others[0].clone()
        kl = others.sub_(before).mul_(-before.exp()).sum(-1).clamp(min=0)
        parts.append(torch.stack([mass, on_top.float(), kl])[:, source])
    return dict(zip(("answer_mass", "top_is_label", "kl"), torch.cat(parts, -1), strict=True))
