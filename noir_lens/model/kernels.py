"""Faster routes to the same arithmetic, for the passes that this package runs itself."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from noir_lens.model.steerable import shadowed

_SPELLED_OUT_GELUS = ("gelu_new", "NewGELUActivation")
_SMALLEST_WEIGHT = 2**16  # below this, choosing a kernel takes longer than running any

# oneDNN keeps a kernel for each of the last 1,024 shapes, and every packed batch has a new one, so
# memory would creep up with the number of examples. These are read at its first use.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "32")


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """Send float32 matrix products on an x86 CPU to oneDNN, while no gradient is needed.

    PyTorch ships both oneDNN and MKL and uses MKL, which on AMD processors is half as fast.
    """
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    wanted = torch.backends.mkldnn.enabled and os.environ.get("NOIR_LENS_ONEDNN") != "0"
    suitable = device.type == "cpu" and not torch.is_grad_enabled()
    return _OneDnn() if available and wanted and suitable else nullcontext()


def fused_gelu(mlp: nn.Module | None) -> AbstractContextManager[None]:
    """Both libraries compute GPT-2's GELU in eight steps, each a trip through memory. Use one."""
    for name in ("act_fn", "act"):
        activation = getattr(mlp, name, None)
        if getattr(activation, "__name__", type(activation).__name__) in _SPELLED_OUT_GELUS:
            return shadowed(mlp, name, partial(nn.functional.gelu, approximate="tanh"))
    return nullcontext()


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs:
            if func is nn.functional.linear and _suits(*args[:2]):
                return _linear(*args)
            if func is torch.addmm and args[0].ndim == 1 and _suits(*args[1:]):
                return _linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    plain = all(x.is_cpu and x.dtype == torch.float32 for x in (inputs, weight))
    dense = weight.ndim == 2 and (weight.is_contiguous() or weight.T.is_contiguous())
    return plain and dense and inputs.ndim > 1 and weight.numel() >= _SMALLEST_WEIGHT


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
