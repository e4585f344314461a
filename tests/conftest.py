from functools import partial

import jaxtyping
import pytest
import torch
from devices import DEVICE, ForgivingTests
from hypothesis import settings

import noir_lens as nl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# The tiny models gain nothing from a second thread, and lose much when the cores are shared.
torch.set_num_threads(1)


def _unless_nested(jaxtyped):
    """Checking a nested function, anew each time that it is made, doubles the suite's time."""

    def decorator(**options):
        return lambda x: x if "<locals>" in x.__qualname__ else jaxtyped(x, **options)

    return lambda x=None, **options: decorator(**options) if x is None else decorator(**options)(x)


jaxtyping.jaxtyped = _unless_nested(jaxtyping.jaxtyped)


def pytest_configure():
    try:
        torch.ones(1, device=DEVICE).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"The device {DEVICE!r} is not available here: {error}") from None


@pytest.fixture(scope="session", autouse=DEVICE != "cpu")
def forgiving_tests():
    with pytest.MonkeyPatch.context() as patch, ForgivingTests():
        anywhere = partial(torch.testing.assert_close, check_device=False)
        patch.setattr(torch.testing, "assert_close", anywhere)
        yield


@pytest.fixture(scope="session")
def gpt2():
    """The real model, shared by all tests: leave it as you found it."""
    return nl.load_model("gpt2", device=DEVICE)
