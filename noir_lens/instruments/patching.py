"""Activation patching: what each head, MLP or layer of the stream really does to the margin."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, check_choice, progress
from noir_lens.core.result import Result
from noir_lens.instruments.heads import checked_heads, head_name
from noir_lens.instruments.swaps import Batch, swap_batches
from noir_lens.model import as_network
from noir_lens.model.memory import check_room
from noir_lens.plots import circuits, sized
from noir_lens.tasks.examples import Examples, check_examples
from noir_lens.tasks.tokenizing import readable

SITES = {
    "heads": "z",
    "queries": "q",
    "keys": "k",
    "values": "v",
    "mlps": "mlp",
    "stream": "stream",
}
_BY_HEAD = ("heads", "queries", "keys", "values")
DIRECTIONS = ("noise", "denoise")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Patching(Result, tag="patching"):
    """The change of each example's margin, in logits, with one part taken from another run."""

    model: str
    task: str
    at: str
    direction: str
    heads: tuple[tuple[int, int], ...] | None
    """The (layer, head) pairs that were patched together, if any were."""
    effects: Float[np.ndarray, "example *part"]
    """The axes after the example's are `axes`. Positions align on the right, padded with NaN."""
    attribution: Float[np.ndarray, "example *part"]
    """What attribution patching forecasts for `effects`: the same change, to first order."""
    margins: Float[np.ndarray, " example"]
    """Of the run that is patched, before it is."""
    donor_margins: Float[np.ndarray, " example"]
    """Of the run that the activations come from. NaN if they are means."""
    weights: Float[np.ndarray, " example"]
    """Each example's share in every mean. Classes count equally, and copies once."""
    tokens: tuple[str, ...] | None
    """If patched by position, the tokens of the longest prompt."""

    @property
    def axes(self) -> list[str]:
        parts = [] if self.heads else ["layer", "head"] if self.at in _BY_HEAD else ["layer"]
        return [*parts, "position"] if self.tokens else parts

    @property
    def mean_effect(self) -> np.ndarray:
        return self._mean(self.effects)

    @property
    def recovered(self) -> np.ndarray:
        """The mean effect as a share of the gap between the two runs' margins.

        At 0 the patch changes nothing, and at 1 it does all that changing the prompt does.
        """
        gap = self.weights @ (self.donor_margins - self.margins)
        return np.asarray(self.mean_effect / (gap or np.nan))

    @property
    def correlation(self) -> float:
        """Pearson's, over the parts, between the mean attribution and the mean effect."""
        table = self.to_frame()
        varies = (table[["effect", "attribution"]].nunique() > 1).all()
        return float(table["effect"].corr(table["attribution"])) if varies else np.nan

    def to_frame(self) -> pd.DataFrame:
        """A row per part: its mean effect with the standard error, and the mean attribution."""
        mean = self.mean_effect
        shares = self._shares(self.effects)
        squares = np.nansum((shares * (self.effects - mean)) ** 2, 0)
        spare = 1 - (shares**2).sum(0)
        columns: dict[str, Any] = dict(zip(self.axes, np.indices(mean.shape), strict=True))
        if self.tokens:
            columns["token"] = np.array(self.tokens)[columns["position"]]
        columns |= {
            "effect": mean,
            "error": np.sqrt(squares / np.where(spare > 1e-9, spare, np.nan)),
        }
        columns |= {"attribution": self._mean(self.attribution), "recovered": self.recovered}
        return pd.DataFrame({name: np.ravel(column) for name, column in columns.items()})

    def overview(self) -> pd.DataFrame:
        return self.to_frame().sort_values("effect", key=abs, ascending=False).head(12)

    def summary(self) -> str:
        top = self.overview().iloc[0]
        share = f", {top['recovered']:.0%} of the gap between the runs" * bool(
            np.isfinite(top["recovered"])
        )
        helps = (top["effect"] > 0) == (self.direction == "denoise")
        most = "" if len(self.axes) == 0 else "the largest effect is that of "
        said = (
            f"on {self.model}, with {self._swapped()}, {most}{self._part(top)}"
            f"{':' if most else ''} {'it ' if most else ''}changes the mean margin of "
            f"{self.weights @ self.margins:.2f} logits by {top['effect']:+.2f}{share}, so it "
            f"{'helps' if helps else 'works against'} the answer."
        )
        if np.isnan(correlation := self.correlation):
            return said
        return f"{said} Attribution correlates with the real effects at {correlation:.3f}."

    @sized
    def plot(self) -> Any:
        """How much each part helps the answer, by real patching and by attribution."""
        table, sign = self.to_frame(), 1 if self.direction == "denoise" else -1
        table[["effect", "attribution"]] *= sign
        table["part"] = [self._part(row, briefly=True) for _, row in table.iterrows()]
        subtitle = f"{self.model} on {self.task}, with {self._swapped()}"
        return circuits.patching(table, self.axes, self.at, subtitle, self.tokens)

    def _swapped(self) -> str:
        what = {"heads": "head outputs", "mlps": "MLP outputs", "stream": "the stream"}
        if np.isnan(self.donor_margins).all():
            return f"{what.get(self.at, self.at)} ablated to the mean"
        source = "clean" if self.direction == "denoise" else "corrupted"
        return f"{what.get(self.at, self.at)} from the {source} prompts"

    def _part(self, row: pd.Series, briefly: bool = False) -> str:
        if self.heads:
            name = f"{', '.join(head_name(*head) for head in self.heads)} together"
        elif "head" in row:
            name = head_name(int(row["layer"]), int(row["head"]))
        else:
            name = f"layer {row['layer']:.0f}"
        return f"{name} at {row['token']!r}" if self.tokens and not briefly else name

    def _shares(self, values: np.ndarray) -> np.ndarray:
        present = (np.isfinite(values).T * self.weights).T
        return present / np.where(present.any(0), present.sum(0), np.nan)

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.nansum(self._shares(values) * values, 0))


def patch(
    model: Any,
    task: Examples,
    *,
    at: str = "heads",
    by_position: bool = False,
    heads: Iterable[tuple[int, int]] | None = None,
    direction: str = "noise",
) -> Patching:
    """Swap each part's activations for those of another run, and measure the margin's change.

    They come from the corrupted prompts, or are the mean over the task if it has none.

    Args:
        model: A TransformerLens model.
        task: `Completions`, or a labelled `Task`.
        at: "heads" patches each head's output, `hook_z`; "queries", "keys" and "values" its inputs;
            "mlps" each MLP's output; and "stream" `hook_resid_pre`, at the answer position.
        by_position: Patch one position at a time, which adds a last axis.
        heads: (layer, head) pairs to patch together, in place of each head alone.
        direction: "noise" puts corrupted activations into the clean run, which shows what is
            needed. "denoise" puts clean ones into the corrupted run, which shows what is enough.
    """
    check_choice("at", at, SITES)
    check_choice("direction", direction, DIRECTIONS)
    check_examples(task)
    net, prompts = as_network(model), task.tokenized(model)
    if direction == "denoise" and not prompts.corrupted:
        raise NoirLensError("Denoising needs corrupted prompts; give them, or leave out direction.")
    if heads is not None and at not in _BY_HEAD:
        raise NoirLensError(f"at={at!r} has no heads; leave out heads, or patch at='heads'.")
    units = net.n_units(SITES[at])
    together = None if heads is None else checked_heads(heads, net.n_layers, units)
    sets = _sets(net.n_layers, units, together)
    weights = stats.counted_weights(task.targets, task.swap_groups(prompts))
    longest = max(prompts.tokens, key=len)
    shape = (len(task), len(sets), len(longest) if by_position else 1)
    check_room(16 * np.prod(shape, dtype=float), torch.device("cpu"), "patch fewer examples")

    effects, attribution = np.full((2, *shape), np.nan, np.float32)
    margins, donor_margins = np.empty((2, len(task)))
    with net.evaluating(), progress("Patching", len(task), "example") as bar:
        for batch in swap_batches(net, prompts, weights, SITES[at], direction == "denoise"):
            spans = _spans(batch, by_position, at)
            forecast = torch.einsum(
                "elup,slu,etp->est", batch.attribution, sets.float(), spans.float()
            )
            for whole, part in ((effects, batch.effects(sets, spans)), (attribution, forecast)):
                for row, length, values in zip(batch.rows, batch.reruns.lengths, part, strict=True):
                    width = int(length) if by_position else 1
                    whole[row, :, -width:] = values[:, :width]
            margins[batch.rows] = batch.margins(batch.final)
            donor_margins[batch.rows] = batch.donor_margins
            bar.update(len(batch.rows))
            del batch  # or two would be in memory at once

    parts = () if together else (net.n_layers, units) if at in _BY_HEAD else (net.n_layers,)
    axes = (len(task), *parts, *([len(longest)] if by_position else []))
    return Patching(
        model=net.name,
        task=task.name,
        at=at,
        direction=direction,
        heads=together,
        effects=effects.reshape(axes),
        attribution=attribution.reshape(axes),
        margins=margins,
        donor_margins=donor_margins,
        weights=weights,
        tokens=readable(model.tokenizer, longest) if by_position else None,
    )


def _sets(
    n_layers: int, units: int, together: tuple[tuple[int, int], ...] | None
) -> Bool[Tensor, "set layer unit"]:
    if together is None:
        return torch.eye(n_layers * units, dtype=torch.bool).view(-1, n_layers, units)
    sets = torch.zeros(1, n_layers, units, dtype=torch.bool)
    sets[0, *torch.tensor(together).T] = True
    return sets


def _spans(batch: Batch, by_position: bool, at: str) -> Bool[Tensor, "example span pos"]:
    """The positions that each patch covers."""
    lengths = batch.reruns.lengths[:, None, None]
    positions = torch.arange(int(lengths.max()))
    if by_position:
        return (positions == positions[:, None]) & (positions < lengths)
    return positions == lengths - 1 if at == "stream" else positions < lengths
