"""What a peer is asked and what it answers: JSON on its standard input and output."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    """Two balanced classes, as token ids. The held-out labels stay with the caller."""

    model: str
    label_ids: list[int]
    train: list[list[int]]
    targets: list[int]
    held_out: list[list[int]]

    def pairs(self) -> list[tuple[list[int], list[int]]]:
        """Each prompt of class 1 with one of class 0, by length so that batches pad little."""
        rows = sorted(zip(self.train, self.targets, strict=True), key=lambda row: len(row[0]))
        sides = ([prompt for prompt, target in rows if target == side] for side in (1, 0))
        return list(zip(*sides, strict=True))

    def merit(self, logits: Tensor) -> tuple[float, float]:
        """Of the train prompts' logits: accuracy, then minus the log loss to break ties."""
        logits, targets = logits[:, self.label_ids], torch.tensor(self.targets)
        loss = torch.nn.functional.cross_entropy(logits, targets)
        return float((logits.argmax(-1) == targets).float().mean()), -float(loss)

    def answers(self, logits: Tensor) -> list[int]:
        return logits[:, self.label_ids].argmax(-1).tolist()


@dataclass(frozen=True)
class Entry:
    """One search by a peer."""

    search: str
    seconds: float
    chosen: str
    answers: list[int]
    """The steered model's class for each held-out prompt."""


def timed(search: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    found = search()
    return time.perf_counter() - start, found


def serve(solve: Callable[[Problem], Iterator[Entry]]) -> None:
    problem = Problem(**json.load(sys.stdin))
    with redirect_stdout(sys.stderr):
        entries = [asdict(entry) for entry in solve(problem)]
    json.dump(entries, sys.stdout)
