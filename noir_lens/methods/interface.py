"""What a method is. Defining one is all that it takes for the rest of the package to use it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np

from noir_lens.core import limits, stats
from noir_lens.core.messages import NoirLensError, check_choice, listing
from noir_lens.engine import Keep
from noir_lens.engine.recording import Recording
from noir_lens.methods.discoveries import Discovery, OutOfFold
from noir_lens.plots import theme

METHODS: dict[str, type["Method"]] = {}
"""Every method that has been defined, by name."""


@dataclass(frozen=True)
class Method(ABC):
    """A way to find a steering. A subclass is a frozen dataclass, whose fields are its settings."""

    name: ClassVar[str]
    """What `method=` and `--method` call it, and the name of its row in every table."""
    title: ClassVar[str]
    """What a sentence calls it."""
    colour: ClassVar[str] = theme.INK
    by_default: ClassVar[bool] = False
    """Whether `compare` and the audit fit it when they are given no methods."""
    needs_labels: ClassVar[bool] = True
    """Whether it must have a labelled task, and refuses completions."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    def needs(self, n_layers: int) -> Keep:
        """What a recording must keep for `fit`."""
        return Keep(heads=True, replay_from=0)

    @abstractmethod
    def fit(self, recording: Recording) -> Discovery:
        """Find a steering from the recorded train examples."""

    def find(self, recording: Recording, name: str) -> Discovery:
        """`fit`, with the steering named and the facts added that every discovery reports."""
        with recording.net.evaluating():
            found = self.fit(recording)
        return replace(
            found,
            steering=replace(found.steering, method=name),
            hardened=len(recording.task) > len(recording.train),
            top_is_label=recording.answers(found.steering.edit(recording.sample))[1],
        )

    def cross_validated(self, found: Discovery, recording: Recording) -> Discovery:
        """What it `found`, scored and calibrated by repeating the whole fit without each fold."""
        folds, targets = recording.sample_folds, recording.sample_targets
        counted = stats.firsts(
            recording.groups[recording.sample_rows] * (targets.max() + 1) + targets
        )
        spans = [len(set(folds[targets == label])) for label in np.unique(targets)]
        if min(spans) < limits.MIN_TRAIN_PER_CLASS:  # some fit would lack a class
            return found
        logits = np.empty_like(recording.unsteered)
        with recording.net.evaluating():
            for fold in np.unique(folds):
                steering = self.fit(recording.only(recording.folds != fold)).steering
                replayed = recording.what_if([steering.edit(recording.sample)])[0]
                logits[folds == fold] = replayed[folds == fold]
        return found.calibrated(OutOfFold(logits[counted], targets[counted]))

    def with_settings(self, settings: Mapping[str, Any]) -> "Method":
        """This method with those of the settings that it has."""
        return replace(self, **{key: settings[key] for key in self.settings() if key in settings})

    def settings(self) -> list[str]:
        return [field.name for field in fields(self)]


MethodChoice = Iterable[str | Method] | str | Method | None


def choose_methods(methods: MethodChoice = None, **settings: Any) -> dict[str, Method]:
    """By name, the methods that were asked for, or the default ones. Each takes its `settings`."""
    if methods is None:
        methods = [name for name, kind in METHODS.items() if kind.by_default]
    chosen: dict[str, Method] = {}
    for method in [methods] if isinstance(methods, str | Method) else methods:
        if not isinstance(method, Method):
            check_choice("method", method, METHODS)
            method = METHODS[method]()
        if chosen.setdefault(method.name, method) != method:
            raise NoirLensError(f"The method {method.name!r} is given twice; keep one.")
    if not chosen:
        raise NoirLensError(f"No method is given; choose among {listing(METHODS)}.")
    known = [setting for method in chosen.values() for setting in method.settings()]
    if unknown := [setting for setting in settings if setting not in known]:
        way_out = f"use one of {listing(known, 20)}" if known else "leave it out"
        raise NoirLensError(
            f"There is no option {listing(unknown)} in {listing(chosen)}; {way_out}."
        )
    return {name: method.with_settings(settings) for name, method in chosen.items()}


def title_of(name: str) -> str:
    """What a sentence calls a row. A saved result may name a method that is not defined here."""
    return METHODS[name].title if name in METHODS else name


def looks() -> theme.Looks:
    """Each method's title and colour, for figures."""
    return {name: theme.Look(kind.title, kind.colour) for name, kind in METHODS.items()}
