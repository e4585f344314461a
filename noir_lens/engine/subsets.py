"""Some of a trace's examples as a trace of their own, so that a fit can be repeated on them."""

from collections.abc import Sequence

import numpy as np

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
        spread = [edit.take(self.places.tolist()) for edit in edits]
        asked = self.rows if wanted is None else [self.rows[place] for place in wanted]
        for rows, finals in self.whole.run(spread, asked):
            places = self.places[rows]
            if (ours := places >= 0).any():
                yield places[ours].tolist(), finals[:, np.flatnonzero(ours)]
