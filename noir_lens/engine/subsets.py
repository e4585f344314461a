"""Some of a trace's examples as a trace of their own, so that a fit can be repeated on them."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from noir_lens.engine.trace import Edit, Replay, Trace


def subset(trace: Trace, rows: Sequence[int]) -> Trace:
    rows = list(rows)
    replay = trace.replay and _SubsetReplay(trace.replay, rows, len(trace.resid))
    return Trace(trace.resid[rows], None if trace.heads is None else trace.heads[rows], replay)


class _SubsetReplay(Replay):
    """Prompts are packed together, so all are replayed and the others' results are dropped."""

    def __init__(self, whole: Replay, rows: list[int], total: int) -> None:
        self.whole, self.places = whole, np.full(total, -1)
        self.places[rows] = np.arange(len(rows))

    def run(self, edits: Sequence[Edit]) -> Iterator[tuple[list[int], Tensor]]:
        spread = [edit.take(self.places.tolist()) for edit in edits]
        for rows, finals in self.whole.run(spread):
            places = self.places[rows]
            if (wanted := places >= 0).any():
                yield places[wanted].tolist(), finals[:, np.flatnonzero(wanted)]
