"""Refusing a job that cannot fit, before the system ends it halfway."""

import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from noir_lens.core.messages import NoirLensError

_CGROUP = Path("/sys/fs/cgroup")


def check_room(needed: float, device: torch.device, way_out: str) -> None:
    """Refuse a job that needs more bytes than the device has free."""
    if needed > (free := free_bytes(device)):
        raise NoirLensError(
            f"This run needs about {needed / 1e9:.1f} GB on the {device.type.upper()}, and "
            f"{free / 1e9:.1f} GB is free; {way_out}."
        )


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return float(torch.cuda.mem_get_info(device)[0] + cached)
    return float(min(psutil.virtual_memory().available, _free_in_container()))


def _free_in_container() -> float:
    """psutil sees the host's memory, of which a container may get only a part."""
    with suppress(OSError, ValueError, KeyError):  # no container, or no limit
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return limit - int(usage["anon"])
    return math.inf
