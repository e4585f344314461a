"""Commitment: how much of the answer follows when the stream is swapped for another example's.

The lens shows what a layer would say. This is the causal check: it shows what the layers after it
go on to do with what they are handed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.core.sampling import seeded
from noir_lens.engine import Edit, Keep, Trace, traces
from noir_lens.engine.packed import record_packed
from noir_lens.engine.passes import choose_engine
from noir_lens.engine.recording import SAMPLE_SIZE
from noir_lens.model import Network
from noir_lens.tasks.objectives import AmongLabels
from noir_lens.tasks.prompts import Prompts

_MOST_TOKENS = 2**14  # whose keys and values are held at once
_FEWEST_SWAPS = 16  # also the most, where each swap takes an ordinary pass

Streams = Float[Tensor, "example layer d_model"]


@dataclass(frozen=True)
class Swap:
    """Some recorded examples, each with a donor that the model answers differently."""

    trace: Trace
    donors: Streams
    margins: Callable[[list[int], Tensor], Tensor]
    """From some rows and their final streams to their margins."""
    partners: Tensor | None
    """The row that is each example's donor, unless the donors are corrupted prompts."""

    @classmethod
    def of(cls, net: Network, prompts: Prompts, trace: Trace) -> "Swap":
        """Call it inside `net.evaluating()`, with a trace that can be replayed from any layer."""
        objective, everyone = prompts.objective, list(range(len(prompts.tokens)))
        axis = None
        if isinstance(objective, AmongLabels):  # no example's own label may set the margin's sign
            axis = _main_axis(objective.read(net.logits, trace.resid[:, -1]))

        def margins(rows: list[int], final: Tensor) -> Tensor:
            own = objective.take(rows)
            scores = own.read(net.logits, final)
            return own.margins(scores) if axis is None else scores @ axis

        if prompts.corrupted:
            others = traces(net, replace(prompts, tokens=prompts.corrupted), Keep())
            return cls(trace, Trace.join(others, len(everyone)).resid, margins, None)
        order = margins(everyone, trace.resid[:, -1]).argsort(stable=True)
        partners = order.roll(len(order) // 2)[order.argsort()]
        return cls(trace, trace.resid[partners], margins, partners)

    def commitment(self) -> Float[np.ndarray, " layer"]:
        """The slope of the margin's change, after a swap at each layer, on its change at the last.

        It is not a number if the donors' margins are the examples' own.
        """
        gaps, everyone = self.donors - self.trace.resid, list(range(len(self.donors)))
        swaps = [Edit({layer + 1: gap}) for layer, gap in enumerate(gaps.unbind(1))]
        swapped = torch.stack([self.margins(everyone, x) for x in self.trace.what_if(swaps)])
        changes = (swapped - self.margins(everyone, self.trace.resid[:, -1])).double()
        if changes[-1].abs().max() < 1e-4:
            return np.full(len(changes), np.nan)
        return (changes @ changes[-1] / changes[-1].square().sum()).numpy()


def rows_to_swap(net: Network, prompts: Prompts, rows: Int[np.ndarray, " row"]) -> list[int]:
    """As many of the rows as can be swapped cheaply, drawn at random."""
    most = SAMPLE_SIZE if choose_engine(net, prompts) is record_packed else _FEWEST_SWAPS
    drawn = seeded(0).permutation(rows)[:most]
    fitting = np.cumsum([len(prompts.tokens[row]) for row in drawn]) <= _MOST_TOKENS
    return sorted(drawn[: max(fitting.sum(), _FEWEST_SWAPS)].tolist())


def _main_axis(logits: Float[Tensor, "example label"]) -> Float[Tensor, " label"]:
    """The contrast of the labels that varies most. For two, it is the second less the first."""
    centred = logits - logits.mean(0) - logits.mean(1, keepdim=True) + logits.mean()
    axis = torch.linalg.svd(centred, full_matrices=False).Vh[0]
    return axis * 2**0.5 * (1 if axis[-1] >= 0 else -1)
