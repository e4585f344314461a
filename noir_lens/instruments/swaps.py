"""What swapping an activation does to the margin: exactly, and to first order.

The *recipient* is the run that is changed, and the *donor* what its activations are taken from:
another prompt of the same length, or the mean over the task.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError
from noir_lens.engine.packed import record_packed
from noir_lens.engine.packing import token_budget
from noir_lens.engine.passes import check_finite, choose_engine
from noir_lens.engine.reruns import Jobs, PackedReruns, Places, PlainReruns, Reruns, SiteHook
from noir_lens.model import Network
from noir_lens.tasks.objectives import Objective
from noir_lens.tasks.prompts import Prompts, common_start

Activations = Float[Tensor, "example pos unit width"]
Donation = tuple[dict[int, Activations], Tensor | None]
"""The donors' activations by layer, and their final streams if they are runs."""
Kept = TypeVar("Kept", bound="Store")


@dataclass
class Store:
    """A site's activations by layer, as a hook that collects them. Other places hold zeros."""

    shape: tuple[int, int]
    layers: dict[int, Activations] = field(default_factory=dict)

    @classmethod
    def of(cls: type[Kept], reruns: Reruns) -> Kept:
        return cls((len(reruns.lengths), int(reruns.lengths.max())))

    def __call__(self, layer: int, activation: Tensor, places: Places) -> Tensor | None:
        if layer not in self.layers:
            self.layers[layer] = activation.new_zeros(*self.shape, *activation.shape[1:])
        self.layers[layer][places.example, places.position] = activation.detach()
        return None

    def restore(self, layer: int, activation: Tensor, places: Places) -> Tensor:
        """A hook that puts what was collected into another run."""
        return self.layers[layer][places.example, places.position].to(activation)

    def on_cpu(self, layer: int) -> Activations:
        return self.layers[layer].float().cpu()


@dataclass
class Tap(Store):
    """A store that can also give the gradients at what it has collected."""

    nudges: dict[int, Activations] = field(default_factory=dict)

    def __call__(self, layer: int, activation: Tensor, places: Places) -> Tensor:
        super().__call__(layer, activation, places)
        if layer not in self.nudges:
            self.nudges[layer] = torch.zeros_like(self.layers[layer]).requires_grad_()
        return activation + self.nudges[layer][places.example, places.position]

    def slopes(self, total: Tensor) -> list[Activations]:
        """By layer, in float32 on the CPU. Unlike `backward`, it leaves no `.grad` on weights."""
        nudges = list(self.nudges.values())
        slopes = torch.autograd.grad(total, nudges, retain_graph=True, materialize_grads=True)
        return [slope.float().cpu() for slope in slopes]


@dataclass
class Batch:
    """Some examples, once both their runs have been made. Positions count from the left."""

    rows: list[int]
    site: str
    reruns: Reruns
    objective: Objective
    donors: dict[int, Activations]
    donor_margins: Float[Tensor, " example"]
    """Not a number if the donor is the mean."""
    own: dict[int, Activations] = field(init=False)
    final: Float[Tensor, "example d_model"] = field(init=False)
    attribution: Float[Tensor, "example layer unit pos"] = field(init=False)
    """The first-order effect of each swap."""

    def __post_init__(self) -> None:
        own = Tap.of(self.reruns)
        with torch.enable_grad():
            final = self.reruns.run(self.reruns.whole, {self.site: own}, keep=True)
            slopes = own.slopes(self.margins(final).sum())
        check_finite(self.reruns.net, final)
        self.own, self.final = own.layers, final.detach()
        parts = [
            ((self.donors[layer].float().cpu() - own.on_cpu(layer)) * slope).sum(-1)
            for layer, slope in enumerate(slopes)
        ]
        self.attribution = torch.stack(parts, 1).mT

    def margins(self, finals: Tensor, examples: Tensor | None = None) -> Float[Tensor, " job"]:
        objective = self.objective if examples is None else self.objective.take(examples.tolist())
        return objective.margins(objective.read(self.reruns.net.logits, finals))

    def effects(
        self, sets: Bool[Tensor, "set layer unit"], where: Bool[Tensor, "#example span pos"]
    ) -> Float[Tensor, "example set span"]:
        """The exact change of the margin when each set of units is swapped, over each span."""
        reruns, positions = self.reruns, torch.arange(where.shape[-1])
        live = (positions >= reruns.whole.start[:, None]) & (positions < reruns.lengths[:, None])
        where = where & live[:, None]
        starts, first_layers = where.int().argmax(-1), sets.any(-1).int().argmax(-1)
        before, effects = (
            self.margins(self.final),
            torch.zeros(len(where), len(sets), where.shape[1]),
        )
        for layer in first_layers.unique().tolist():
            wanted = where.any(-1)[:, None] & (first_layers == layer)[:, None]
            todo = wanted.nonzero()
            widths = (reruns.lengths[:, None] - starts)[todo[:, 0], todo[:, 2]]
            for some in _chunks(widths, where.shape[-1], token_budget(reruns.net.device)):
                example, chosen, span = todo[some].T
                hook = self._swap(sets[chosen], where[example, span])
                finals = reruns.run(Jobs(example, starts[example, span], layer), {self.site: hook})
                effects[example, chosen, span] = self.margins(finals, example) - before[example]
        return effects

    def _swap(
        self, units: Bool[Tensor, "job layer unit"], positions: Bool[Tensor, "job pos"]
    ) -> SiteHook:
        def swap(layer: int, activation: Tensor, places: Places) -> Tensor | None:
            if not units[:, layer].any():
                return None
            chosen = units[places.job, layer] & positions[places.job, places.position, None]
            donor = self.donors[layer][places.example, places.position]
            return torch.where(chosen[..., None].to(donor.device), donor, activation)

        return swap


def swap_batches(
    net: Network, prompts: Prompts, weights: stats.Weights, site: str, denoise: bool = False
) -> Iterator[Batch]:
    """Batch by batch. The donors are the corrupted prompts, or the clean ones to `denoise`, or else
    the mean. Call it inside `net.evaluating()`."""
    net.check_differentiable()
    kind = PackedReruns if choose_engine(net, prompts) is record_packed else PlainReruns
    recipients, others = prompts.tokens, prompts.corrupted
    if others and denoise:
        recipients, others = others, recipients
    donors = _Prompted(others) if others else _Mean(net, prompts, weights, site, kind)
    for rows in gradient_batches(recipients, net.device):
        own, objective = [recipients[row] for row in rows], prompts.objective.take(rows)
        reruns = kind(net, own, donors.starts(own, rows))
        activations, final = donors.given_to(reruns, site, rows)
        margins = torch.full((len(rows),), torch.nan)
        if final is not None:
            margins = objective.margins(objective.read(net.logits, final))
        yield Batch(rows, site, reruns, objective, activations, margins)


@dataclass(frozen=True)
class _Prompted:
    """Donors that are other prompts. Nothing differs before the first token that does."""

    prompts: Sequence[list[int]]

    def starts(self, own: Sequence[list[int]], rows: list[int]) -> list[int]:
        pairs = zip(own, (self.prompts[row] for row in rows), strict=True)
        return [min(common_start(pair), len(pair[0]) - 1) for pair in pairs]

    def given_to(self, reruns: Reruns, site: str, rows: list[int]) -> Donation:
        store = Store.of(reruns)
        final = reruns.run(reruns.whole, {site: store}, [self.prompts[row] for row in rows])
        return store.layers, final


class _Mean:
    """A site's weighted mean activation at each position.

    Prompts are aligned on the right, apart from the start that all share. The first token always
    stands alone, since models park their attention there and its activations are huge.
    Positions that only the longest prompt has share the mean of the next one that another has.
    """

    def __init__(
        self, net: Network, prompts: Prompts, weights: stats.Weights, site: str, kind: type[Reruns]
    ) -> None:
        if np.count_nonzero(weights) < 2:
            raise NoirLensError(
                "The mean of one prompt is that prompt; give more, or give corrupted prompts."
            )
        lengths = np.sort(np.array(list(map(len, prompts.tokens)))[weights > 0])
        self.shared, self.width = common_start(prompts.tokens), max(map(len, prompts.tokens))
        self.leftmost = max(self.shared, 1) + self.width - int(lengths[-2])
        self.sums: dict[int, Tensor] = {}
        self.counts = torch.zeros(net.n_layers, self.width)
        self.like: dict[int, Tensor] = {}
        for rows in gradient_batches(prompts.tokens, net.device):
            own = [prompts.tokens[row] for row in rows]
            reruns = kind(net, own, self.starts(own, rows))
            reruns.run(reruns.whole, {site: partial(self._add, self._slots(own), weights[rows])})

    def starts(self, own: Sequence[list[int]], rows: list[int]) -> list[int]:
        return [min(self.shared, len(prompt) - 1) for prompt in own]

    def given_to(self, reruns: Reruns, site: str, rows: list[int]) -> Donation:
        slots, counts = self._slots(reruns.prompts), self.counts.clamp(min=1e-30)[..., None, None]
        return {n: (x / counts[n]).to(self.like[n])[slots] for n, x in self.sums.items()}, None

    def _add(
        self, slots: Tensor, weights: np.ndarray, layer: int, activation: Tensor, places: Places
    ) -> None:
        where = slots[places.example, places.position]
        shares = torch.from_numpy(weights).float()[places.example]
        total = self.sums.setdefault(layer, torch.zeros(self.width, *activation.shape[1:]))
        total.index_add_(0, where, activation.float().cpu() * shares[:, None, None])
        self.counts[layer].index_add_(0, where, shares)
        self.like[layer] = activation.new_empty(0)

    def _slots(self, prompts: Sequence[list[int]]) -> Int[Tensor, "example pos"]:
        lengths = torch.tensor([len(prompt) for prompt in prompts])[:, None]
        positions = torch.arange(int(lengths.max()))
        from_right = (positions + self.width - lengths).clamp(self.leftmost, self.width - 1)
        return torch.where(positions < max(self.shared, 1), positions, from_right)


def gradient_batches(prompts: Sequence[list[int]], device: torch.device) -> Iterator[list[int]]:
    """Half as many tokens as elsewhere, since each holds a gradient's graph at every layer."""
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    return (rows.tolist() for rows in _chunks(lengths, 0, token_budget(device) // 2))


def _chunks(widths: Int[Tensor, " job"], keys: int, budget: int) -> Iterator[Int[Tensor, " some"]]:
    """Even groups of jobs of similar width, widest first. Each job also copies its `keys`."""
    order = widths.argsort(descending=True, stable=True)
    while len(order):
        most = max(1, int(budget / max(float(widths[order[0]]), keys / 16)))
        size = int(np.ceil(len(order) / np.ceil(len(order) / most)))
        yield order[:size]
        order = order[size:]
