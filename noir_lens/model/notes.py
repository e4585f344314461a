"""Remembering what has been checked of a model, for as long as its weights stay the same."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from noir_lens.model.steerable import Steerable

_notes: WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = WeakKeyDictionary()


def notes_on(net: Steerable) -> dict[str, Any]:
    """A place for facts about a model, emptied whenever its weights change."""
    stamp = _stamp(getattr(net.model, "original_model", net.model))
    if net.model not in _notes or _notes[net.model][0] != stamp:
        _notes[net.model] = (stamp, {})
    return _notes[net.model][1]


def _stamp(model: nn.Module) -> list[Any]:
    """Changes when the weights do. Every `apply` waits for it, so it reads little of them."""
    stamp: list[Any] = []
    glimpses = defaultdict(list)
    for weight in weights_of(model):
        stamp.append((weight.data_ptr(), weight.is_inference() or weight._version))
        # Writing through `.data` leaves no trace but the values, so a few are compared too.
        values = weight.data
        if values.numel() and not values.is_meta:
            glimpse = values.as_strided((4,), _diagonal_step(values.shape, values.stride()))
            glimpses[values.device].append(glimpse)
    return stamp + [torch.cat(some).tolist() for some in glimpses.values()]


def weights_of(model: nn.Module) -> Iterator[Tensor]:
    """As `model.parameters()`, which spends most of its time on building names."""
    modules, seen = [model], set()
    for module in modules:
        if module is not None and (key := id(module)) not in seen:
            seen.add(key)
            state = module.__dict__
            modules += state["_modules"].values()
            if state["_parameters"]:
                yield from (w for w in state["_parameters"].values() if w is not None)


@cache
def _diagonal_step(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int]:
    return (sum((size - 1) // 3 * stride for size, stride in zip(shape, strides, strict=True)),)
