import pytest
import torch
from devices import ForgivingTests

from noir_lens.instruments.direct import FrozenNorm


def test_a_test_may_mix_devices_and_the_package_may_not():
    here, elsewhere = torch.ones(2), torch.ones(2, device="meta")
    with ForgivingTests():
        assert (here * elsewhere).is_meta
        with pytest.raises(RuntimeError, match="device"):
            FrozenNorm(here, here, False, torch.ones(1, 1)).apply(elsewhere)
