"""Running the tests with their models on another device: `make test DEVICE=cuda`."""

import inspect
import os
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = os.environ.get("NOIR_LENS_TEST_DEVICE", "cpu")
_TAKE_TWO_DEVICES = ("to", "type_as", "__set__", "_has_compatible_shallow_copy_type")


class ForgivingTests(TorchFunctionMode):
    """Lets a test mix the CPU tensors that it makes with the model's, and hand those to NumPy.

    The package gets no such help and no default device, so its own mistakes still fail.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        devices = [x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        others = [device for device in devices if device.type != "cpu"]
        to_numpy = name in ("numpy", "__array__")
        mixed = len(others) < len(devices) and name not in _TAKE_TWO_DEVICES
        if others and (to_numpy or mixed) and _called_by_a_test():
            in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            target = "cpu" if to_numpy else devices[0] if in_place else others[0]
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(target), (args, kwargs))
        return func(*args, **(kwargs or {}))


def _called_by_a_test():
    """Whether a test is nearer on the stack than the package, with only libraries between."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__", "").startswith("noir_lens"):
            return False
        if file != __file__ and Path(file).is_relative_to(Path(__file__).parent):
            return True
    return False
