"""Running a model in more bits than it is stored in, without a second copy of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from noir_lens.model.notes import weights_of
from noir_lens.model.steerable import Steerable

# These only pick values or describe a tensor, so a whole table need not be widened for them.
_NO_ARITHMETIC = ("__get__", "__getitem__", "embedding", "size", "dim")


def in_full_precision(net: Steerable) -> bool:
    """Whether the model computes with the 24 significant bits of float32, or more."""
    wide = all(weight.element_size() >= 4 for weight in weights_of(net.model))
    return wide and _products_are_exact(net.device)


def full_precision(net: Steerable) -> "Widened":
    """Make the model compute with at least those bits for now."""
    return Widened(torch.float32 if _products_are_exact(net.device) else torch.float64)


class Widened(TorchFunctionMode):
    """Every narrower float looks like `dtype`. A weight is converted only while it is used."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") not in _NO_ARITHMETIC:
            args, kwargs = tree_map(self._widen, (args, kwargs))
        return self._widen(func(*args, **(kwargs or {})))

    def _widen(self, value: Any) -> Any:
        kind = value.dtype if isinstance(value, Tensor) else value
        is_float = isinstance(kind, torch.dtype) and kind.is_floating_point
        if not is_float or kind.itemsize >= self.dtype.itemsize:
            return value
        return value.to(self.dtype) if isinstance(value, Tensor) else self.dtype


def _products_are_exact(device: torch.device) -> bool:
    # TF32 and autocast round the factors of a float32 product, so try one.
    fine = torch.full((64, 64), 1 + 2**-16, device=device)
    return torch.equal((fine @ torch.eye(64, device=device)).float(), fine)
