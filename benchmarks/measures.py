"""Time and memory."""

import ctypes
import gc
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from scipy.stats import bootstrap

Job = Callable[[], object]
_ENOUGH_SECONDS = 5.0  # a job that has had this long is not repeated
_PRODUCTS = re.compile("mm$|linear|dot_product")


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def best_seconds(jobs: Mapping[str, Job], repeats: int) -> dict[str, float]:
    """Each job's best time. They take turns, so that a slow spell falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            if sum(times[name]) < _ENOUGH_SECONDS:
                times[name].append(seconds(job))
    return {name: min(taken) for name, taken in times.items()}


def share_in_products(job: Job) -> float:
    """The share of a job's time, the profiler's own included, that is in matrix products."""
    with torch.profiler.profile() as profiled:
        taken = seconds(job)
    products = (event for event in profiled.key_averages() if _PRODUCTS.search(event.key))
    return sum(event.self_cpu_time_total for event in products) / 1e6 / taken


def median_interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% bootstrap interval of a median."""
    found = bootstrap((values,), np.median, method="percentile", random_state=0)
    return tuple(map(float, found.confidence_interval))


@dataclass
class Memory:
    """A process's resident memory, in GB."""

    start: float
    peak: float

    @property
    def growth(self) -> float:
        return self.peak - self.start


@contextmanager
def watching_memory(pid: int | None = None) -> Iterator[Memory]:
    """Sample a process, this one by default, every 20 ms."""
    if pid is None:
        _release_freed_memory()
    process, done = psutil.Process(pid), threading.Event()
    memory = Memory(*[process.memory_info().rss / 1e9] * 2)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while not done.wait(0.02):
                memory.peak = max(memory.peak, process.memory_info().rss / 1e9)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield memory
    finally:
        done.set()
        watcher.join()


def seconds_and_growth(job: Job) -> tuple[float, float]:
    """One run's time, and the most memory that it added to this process, in GB."""
    with watching_memory() as memory:
        taken = seconds(job)
    return taken, memory.growth


def _release_freed_memory() -> None:
    """glibc keeps what earlier jobs freed, which would hide the next job's growth."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
