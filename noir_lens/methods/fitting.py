"""From a model and a few labelled examples to a steering."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from noir_lens.core.messages import NoirLensError
from noir_lens.engine import Keep
from noir_lens.engine.recording import Recording, check_trainable, record_keeping
from noir_lens.methods.discoveries import Discovery
from noir_lens.methods.interface import Method, choose_methods
from noir_lens.model import as_network
from noir_lens.tasks import copies
from noir_lens.tasks.examples import Examples
from noir_lens.tasks.injections import half_veiled, with_injected_copies
from noir_lens.tasks.task import Task


def discover(
    model: Any,
    train: Examples,
    *,
    method: str | Method = "deep-noir",
    seed: int = 0,
    harden: bool = False,
    recording: Recording | None = None,
    **settings: Any,
) -> Discovery:
    """Find the steering that makes the model answer some examples best.

    Args:
        model: A TransformerLens model.
        train: A `Task` or some `Completions`. About 50 examples are often enough.
        method: "deep-noir" or "gradient" for a constant vector, "relay" for an edit that depends on
            the input, or a baseline.
        seed: Decides every random draw. A recording brings its own.
        harden: Whether to fit also on copies of the texts that try to talk the model into a label.
        recording: What `record` gave for the train examples, which saves the pass over them.
        settings: The method's own, such as Deep Noir's `mask`, `positions` and `rounds`.
    """
    ((name, chosen),) = choose_methods([method], **settings).items()
    return chosen.find(record_for(model, train, [chosen], seed, harden, recording), name)


def record_for(
    model: Any,
    train: Examples,
    methods: Collection[Method],
    seed: int,
    harden: bool = False,
    given: Recording | None = None,
) -> Recording:
    """One recording that serves all the methods: a new one, or the `given` one once checked."""
    check_trainable(train)
    if not isinstance(train, Task) and (harden or any(method.needs_labels for method in methods)):
        raise NoirLensError(
            "This needs labelled texts, and completions have no labels; give a Task, or use "
            "method='deep-noir' or 'gradient' without hardening."
        )
    net = as_network(model)
    needs = [method.needs(net.n_layers) for method in methods]
    everywhere = any(need.everywhere for need in needs)
    if given is not None:
        given.check_fits(model, train)
        if harden or everywhere > given.keep.everywhere:
            raise NoirLensError(
                "This recording lacks what harden=True or positions='all' needs; leave it out, or "
                "without hardening make it with record(..., positions='all')."
            )
        return given
    keep = Keep(True, min(need.replay_from or 0 for need in needs), everywhere)
    if not (harden and isinstance(train, Task)):
        return record_keeping(net, train, keep, seed)
    task, originals = with_injected_copies(model, train, seed)
    prompts, veil = half_veiled(model, task, train)
    recording = record_keeping(net, task, keep, seed, prompts)
    groups = copies.merged(recording.groups, originals)
    return replace(recording, train=train, groups=groups, veil=veil)
