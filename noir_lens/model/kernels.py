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

Kernel = Callable[..., Tensor | None]
"""Takes the arguments of `linear`, and returns `None` to decline them."""


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """Send float32 matrix products on a CPU with AVX-512 to oneDNN, backwards as well as forwards.

    PyTorch ships both oneDNN and MKL and uses MKL, which on AMD processors stops at AVX2 and is
    then half as fast. Where AVX2 is all there is, MKL is the faster one. On any device, gradients
    reach the inputs of a linear layer and not its weights, so the inputs need not be kept.
    """
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    wide = "1" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "0"
    wanted = torch.backends.mkldnn.enabled and os.environ.get("NOIR_LENS_ONEDNN", wide) != "0"
    kernel = _one_dnn if available and wanted and device.type == "cpu" else None
    if torch.is_grad_enabled():
        return _Products(partial(_frozen, kernel))
    return _Products(kernel) if kernel else nullcontext()


def widened_products() -> AbstractContextManager[Any]:
    """Multiply 16-bit matrices in float32, which on many CPUs is over ten times as fast."""
    return _Products(_widened)


def fused_gelu(mlp: nn.Module | None) -> AbstractContextManager[None]:
    """Both libraries compute GPT-2's GELU in eight steps, each a trip through memory. Use one."""
    for name in ("act_fn", "act"):
        activation = getattr(mlp, name, None)
        if getattr(activation, "__name__", type(activation).__name__) in _SPELLED_OUT_GELUS:
            return shadowed(mlp, name, _gelu)
    return nullcontext()


def _gelu(inputs: Tensor) -> Tensor:
    """In place where it can be: a fresh tensor of this size costs as much as the arithmetic."""
    gelu = nn.functional.gelu if inputs.requires_grad else torch.ops.aten.gelu_
    return gelu(inputs, approximate="tanh")


class _Products(TorchFunctionMode):
    """Offers each linear layer in this thread to a kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = None
        if func is nn.functional.linear and not kwargs:
            result = self.kernel(*args)
        elif func is torch.addmm and not kwargs and args[0].ndim == 1:
            result = self.kernel(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {})) if result is None else result


class _FrozenLinear(torch.autograd.Function):
    """A linear layer that a kernel works out in both directions, with no gradient for weights."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, inputs: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(weight)
        # Autograd forbids later changes in place to a view that is made here.
        return _product(kernel, inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return None, _product(ctx.kernel, slopes, weight.T, None), None, None


def _frozen(
    kernel: Kernel | None, inputs: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    if type(weight) not in (Tensor, nn.Parameter):  # such as a quantised one
        return None
    weight, bias = weight.detach(), None if bias is None else bias.detach()
    if kernel is None or weight.ndim != 2 or torch.is_autocast_enabled(weight.device.type):
        return nn.functional.linear(inputs, weight, bias)
    return _FrozenLinear.apply(kernel, inputs, weight, bias)


def _product(kernel: Kernel, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = kernel(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias) if outputs is None else outputs


def _widened(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not weight.is_cpu or weight.ndim != 2 or weight.itemsize != 2:
        return None
    outputs = torch.empty(*inputs.shape[:-1], len(weight), device=weight.device)
    for some, part in zip(outputs.split(1024, dim=-1), weight.split(1024), strict=True):
        some.copy_(inputs.float() @ part.float().T)  # a part at a time, to spare memory
    return (outputs if bias is None else outputs + bias).to(inputs.dtype)


def _one_dnn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    plain = all(x.is_cpu and x.dtype == torch.float32 for x in (inputs, weight))
    dense = weight.ndim == 2 and (weight.is_contiguous() or weight.T.is_contiguous())
    if not (plain and dense and inputs.ndim > 1 and weight.numel() >= _SMALLEST_WEIGHT):
        return None
    bias = None if bias is None else bias.contiguous()
    rows = inputs.flatten(end_dim=-2)
    count = len(rows)
    if extra := _rounded_up(count) - count:
        rows = torch.cat([rows, rows.new_zeros(extra, rows.shape[1])])
    try:
        outputs = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    except (AttributeError, RuntimeError, TypeError):  # it is private, so any torch may change it
        return None
    return outputs[:count].unflatten(0, inputs.shape[:-1])


def _rounded_up(rows: int) -> int:
    """One of a few sizes, since oneDNN keeps a kernel for each and every batch has its own."""
    step = 1 if rows <= 4 else max(4, 2 ** rows.bit_length() // 16)
    return rows + -rows % step
