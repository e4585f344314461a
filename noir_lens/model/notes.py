"""Remembering what has been checked of a model, for as long as its weights stay the same."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from noir_lens.model.steerable import Steerable

_by_model: WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = WeakKeyDictionary()
_by_net: WeakKeyDictionary[Steerable, dict[str, Any]] = WeakKeyDictionary()
_ROW_BYTES = 8 * 1021


def notes_on(net: Steerable) -> dict[str, Any]:
    """A place for facts about a model, emptied whenever its weights change.

    Writing through `.data` leaves no trace but the values, so all of them are read. That is done
    once for each `net`, and each public function wraps the model in a new one.
    """
    if net not in _by_net:
        weights = weights_of(getattr(net.model, "original_model", net.model))
        stamp = [(w.device, w.dtype, w.stride(), w.is_meta or _digest(w.data)) for w in weights]
        if net.model not in _by_model or _by_model[net.model][0] != stamp:
            _by_model[net.model] = (stamp, {})
        _by_net[net] = _by_model[net.model][1]
    return _by_net[net]


def weights_of(model: nn.Module) -> Iterator[Tensor]:
    """As `model.parameters()`, which spends most of its time on building names."""
    modules, seen = [model], set()
    weights: dict[int, Tensor] = {}
    for module in modules:
        if module is not None and (key := id(module)) not in seen:
            seen.add(key)
            state = module.__dict__
            modules += state["_modules"].values()
            weights |= {id(w): w for w in state["_parameters"].values() if w is not None}
    return iter(weights.values())


def _digest(values: Tensor) -> int:
    as_stored = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    raw = as_stored.contiguous().view(-1).view(torch.uint8)
    return xxh3_64_intdigest((raw if raw.is_cpu else _condensed(raw).cpu()).numpy().data)


def _condensed(raw: Tensor) -> Tensor:
    """Sums by row and by column, which change if values move too, and are quick to fetch."""
    whole, rest = raw.tensor_split([len(raw) - len(raw) % _ROW_BYTES])
    aligned = whole.clone() if whole.storage_offset() % 8 else whole
    words = aligned.view(-1, _ROW_BYTES).view(torch.int64)
    return torch.cat([words.sum(0), words.sum(1), rest.long()])
