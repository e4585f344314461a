"""From a model and a few labelled examples to a steering."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from noir_lens.core.messages import NoirLensError, check_choice, listing
from noir_lens.engine import Keep
from noir_lens.engine.recording import Recording, check_trainable, record_keeping
from noir_lens.methods.deep_noir import Settings, find_vector
from noir_lens.methods.interface import Discovery
from noir_lens.methods.relay import fit_relay
from noir_lens.model import as_network
from noir_lens.tasks.injections import with_injected_copies
from noir_lens.tasks.task import Task

_FITS: dict[str, Callable[[Recording, Settings], Discovery]] = {
    "deep-noir": find_vector,
    "relay": lambda recording, _: fit_relay(recording),
}
METHODS = tuple(_FITS)


def discover(
    model: Any,
    train: Task,
    *,
    method: str = "deep-noir",
    seed: int = 0,
    harden: bool = False,
    recording: Recording | None = None,
    **options: Any,
) -> Discovery:
    """Find the steering that makes the model answer `train` best.

    `method="deep-noir"` finds a constant vector, and takes the `options` of `deep_noir.Settings`:
    `mask`, `positions`, `rounds` and more. `method="relay"` finds an edit that depends on the
    input. `harden=True` also fits on copies of the texts that ask for some label. A `recording`
    from `record` saves the pass over `train`, and brings its own seed.
    """
    check_choice("method", method, METHODS)
    if method == "relay" and options:
        raise NoirLensError(f"The relay has no option {listing(options)}; leave it out.")
    options |= {"seed": seed, "harden": harden, "recording": recording}
    (found,), _ = discover_each(model, train, (method,), **options)
    return found


def discover_each(
    model: Any,
    train: Task,
    methods: tuple[str, ...],
    *,
    seed: int = 0,
    harden: bool = False,
    recording: Recording | None = None,
    **options: Any,
) -> tuple[list[Discovery], Recording]:
    """Several methods' discoveries, and the one recording that they share."""
    check_trainable(train)
    for option in options:
        check_choice("option", option, [field.name for field in fields(Settings)])
    settings, net = Settings(**options), as_network(model)
    everywhere = settings.positions == "all"
    if recording is not None:
        recording.check_fits(model, train)
        if harden or everywhere > recording.keep.everywhere:
            raise NoirLensError(
                "This recording lacks what harden=True or positions='all' needs; leave it out."
            )
    else:
        keep = Keep(True, 0 if "deep-noir" in methods else net.n_layers - 1, everywhere)
        task, groups = with_injected_copies(model, train, seed) if harden else (train, train.groups)
        recording = replace(record_keeping(net, task, keep, seed), train=train, groups=groups)
    with net.evaluating():
        found = [_FITS[method](recording, settings) for method in methods]
    return [replace(one, hardened=harden) for one in found], recording
