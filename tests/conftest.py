import pytest
import torch
from hypothesis import settings

import noir_lens as nl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# The tiny models gain nothing from a second thread, and lose much when the cores are shared.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def gpt2():
    """The real model, shared by all tests: leave it as you found it."""
    return nl.load_model("gpt2", device="cpu")
