"""Some of a trace's examples as a trace of their own, so that a fit can be repeated on them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from noir_lens.engine.trace import Edit, Groups, Replay, Trace


def subset(trace: Trace, rows: Sequence[int]) -> Trace:
    rows = list(rows)
    replay = trace.replay and _SubsetReplay(trace.replay, rows, len(trace.resid))
    return Trace(trace.resid[rows], None if trace.heads is None else trace.heads[rows], replay)


class _SubsetReplay(Replay):
    """Other prompts may be replayed along with these, and their results are dropped."""

    def __init__(self, whole: Replay, rows: list[int], total: int) -> None:
        self.whole, self.rows, self.places = whole, rows, np.full(total, -1)
        self.places[rows] = np.arange(len(rows))

    def run(self, edits: Sequence[Edit], wanted: Sequence[int] | None = None) -> Groups:
        spread = [
            Edit(self._spread(e.stream, 1), self._spread(e.z, 2), e.everywhere) for e in edits
        ]
        asked = self.rows if wanted is None else [self.rows[place] for place in wanted]
        for rows, finals in self.whole.run(spread, asked):
            places = self.places[rows]
            if (ours := places >= 0).any():
                yield places[ours].tolist(), finals[:, np.flatnonzero(ours).tolist()]

    def _spread(self, additions: Mapping[int, Tensor], ndim: int) -> dict[int, Tensor]:
        """With a row for each of the whole's examples, if they have rows at all.

        Indexing would save its indices for one backward pass, and every group makes its own.
        """
        rows = {layer: x.unbind() for layer, x in additions.items() if x.ndim > ndim}
        stacked = {layer: torch.stack([x[i] for i in self.places]) for layer, x in rows.items()}
        return {**additions, **stacked}
