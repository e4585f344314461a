"""What a fine-tune or an edit has changed, head by head.

A changed head also changes the input of every later one. To name the cause and not its echoes,
each part of the new model is given the very input that it had in the old one:

1. Run the old model, and keep each part's input and output, and the margin's gradient there.
2. Run the new model's parts on those inputs.
3. A part's effect is the change of its output along that gradient, over all positions.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, progress
from noir_lens.core.result import Result
from noir_lens.engine.passes import check_finite
from noir_lens.engine.reruns import Reruns
from noir_lens.instruments.direct import FrozenNorm
from noir_lens.instruments.heads import head_name
from noir_lens.instruments.swaps import Store, Tap, gradient_batches, reruns_for
from noir_lens.model import Network, as_network
from noir_lens.plots import sized
from noir_lens.plots.differences import differences
from noir_lens.tasks.examples import Examples, check_examples
from noir_lens.tasks.objectives import Objective

_ROUNDING = 1e-4  # logits


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Diff(Result, tag="diff"):
    """Two models on the same examples. Effects are in logits, and positive helps the answer."""

    models: tuple[str, str]
    task: str
    margins: Float[np.ndarray, "2 example"]
    """Before, and after."""
    heads: Float[np.ndarray, "example layer head"]
    """What each head's own change does to the margin, to first order."""
    mlps: Float[np.ndarray, "example layer"]
    weights: Float[np.ndarray, " example"]
    """Each example's share of a mean. Classes count equally, and copies once."""
    without_heads: tuple[int, ...] = ()
    """The layers of a hybrid model that have no attention. Their `mlps` stand for the block."""

    @property
    def top_heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that have changed, largest effect first."""
        changed = self.overview(None).dropna(subset="head")
        return list(zip(changed["layer"].tolist(), changed["head"].tolist(), strict=True))

    def to_frame(self) -> pd.DataFrame:
        """A row per head and MLP: the root mean square `size` of its effect, and its `mean`."""
        sizes, means = self._maps()
        layer, unit = (index.ravel() for index in np.indices(sizes.shape))
        head = pd.Series(unit, dtype="Int64").mask(unit == sizes.shape[1] - 1)
        pairs = zip(layer, head, strict=True)
        rest = {n: "block" if n in self.without_heads else "MLP" for n in layer}
        parts = [f"L{n} {rest[n]}" if pd.isna(h) else head_name(n, h) for n, h in pairs]
        columns = {"part": parts, "layer": layer, "head": head}
        return pd.DataFrame(columns | {"size": sizes.ravel(), "mean": means.ravel()})

    def overview(self, rows: int | None = 8) -> pd.DataFrame:
        """The parts that have changed, largest effect first."""
        table = self.to_frame().sort_values("size", ascending=False, kind="stable")
        return table[table["size"] > _ROUNDING][:rows]

    def summary(self) -> str:
        changed, gaps = self.overview(None), self.margins[1] - self.margins[0]
        if changed.empty and np.abs(gaps).max() <= _ROUNDING:
            return f"the two models do not differ on {self.task}."
        before, after = (self.margins > 0) @ self.weights
        mean = self.weights @ gaps
        doubt = ""
        if freedom := np.count_nonzero(self.weights) - 1:
            error = np.sqrt(self.weights @ np.square(gaps - mean) / freedom)
            doubt = f" (±{stdtrit(freedom, 0.975) * error:.2g} at 95%)"
        said = (
            f"on {self.task}, accuracy goes from {before:.1%} to {after:.1%}, and the margin "
            f"typically moves by {self._size(gaps):.2g} logits, with a mean of {mean:+.2g}{doubt}."
        )
        if not changed.empty:
            top = ", ".join(f"{x.part} ({x.size:.2g})" for x in changed.head(3).itertuples())
            said += f" {len(changed)} part(s) have changed; the largest effects are of {top}."
        missed = gaps - self.heads.sum((1, 2)) - self.mlps.sum(1)
        if self._size(missed) > self._size(gaps) / 2:
            said += (
                " The heads and MLPs explain under half of the move: "
                + "the edit is too large for first-order effects, or " * (not changed.empty)
                + "the cause lies in the embeddings, unembedding, a bias or a hook on the stream."
            )
        return said

    @sized
    def plot(self) -> Any:
        return differences(*self._maps(), self.margins, self.models, self.task)

    def _size(self, values: Float[np.ndarray, " example"]) -> float:
        return float(np.sqrt(self.weights @ np.square(values)))

    def _maps(self) -> tuple[np.ndarray, np.ndarray]:
        """By layer and head, with the MLP as one more head."""
        effects = np.concatenate([self.heads, self.mlps[..., None]], -1)
        squares, means = (np.tensordot(self.weights, x, 1) for x in (effects**2, effects))
        return np.sqrt(squares), means


def diff(before: Any, after: Any, task: Examples) -> Diff:
    """Find which heads and MLPs differ between two models, and what that does to a task.

    Args:
        before: A TransformerLens model.
        after: A fine-tuned, edited or hooked copy of it, loaded in the same way.
        task: A `Task` or some `Completions`, on which both are run.
    """
    check_examples(task)
    nets, prompts = (as_network(before), as_network(after)), task.tokenized(before)
    _check_alike(*nets)
    parts = []
    with nets[0].evaluating(), nets[1].evaluating():
        kind = reruns_for(nets, prompts)
        with progress("Comparing", len(task), "example") as bar:
            for rows in gradient_batches(prompts.tokens, nets[0].device):
                some, starts = prompts.take(rows), [0] * len(rows)
                old, new = (kind(net, some.tokens, starts) for net in nets)
                parts.append((torch.tensor(rows), *_effects(old, new, some.objective)))
                bar.update(len(rows))
    order, *columns = map(torch.cat, zip(*parts, strict=True))
    margins, heads, mlps = (column[order.argsort()].numpy() for column in columns)
    return Diff(
        models=(nets[0].name, nets[1].name),
        task=task.name,
        margins=margins.T,
        heads=heads,
        mlps=mlps,
        without_heads=tuple(n for n in range(nets[0].n_layers) if not nets[0].has_heads(n)),
        weights=stats.counted_weights(task.targets, task.groups_given(prompts)),
    )


def _effects(old: Reruns, new: Reruns, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """Both margins, the heads' effects and the MLPs', each with a row for each example."""

    def margins(reruns: Reruns, **hooks: Any) -> Tensor:
        check_finite(reruns.net, final := reruns.run(reruns.whole, hooks))
        return objective.margins(objective.read(reruns.net.logits, final))

    streams, old_z, new_z, new_mlp = (Store.of(old) for _ in range(4))
    attention, mlp = Tap.of(old), Tap.of(old)
    with torch.enable_grad():  # for both, so that equal weights meet the same kernels
        before = margins(old, stream=streams, z=old_z, attention=attention, mlp=mlp)
        attention_slopes, mlp_slopes = (tap.slopes(before.sum()) for tap in (attention, mlp))
        margins(new, stream=streams.restore, z=new_z, attention=attention.restore, mlp=new_mlp)
        after = margins(new).detach()

    def written(net: Network, z: Store, layer: int) -> Tensor:
        if not net.has_heads(layer):
            return torch.zeros(len(before), net.n_heads)
        reads = einsum(
            attention_slopes[layer], net.output_weights(layer), "b p u m, h d m -> b p h d"
        )
        return (reads * z.on_cpu(layer)).sum((1, 3))

    layers = range(old.net.n_layers)
    heads = [written(new.net, new_z, n) - written(old.net, old_z, n) for n in layers]
    mlps = [((new_mlp.on_cpu(n) - mlp.on_cpu(n)) * mlp_slopes[n]).sum((1, 2, 3)) for n in layers]
    return torch.stack([before.detach(), after], 1), torch.stack(heads, 1), torch.stack(mlps, 1)


def _check_alike(old: Network, new: Network) -> None:
    for net in (old, new):
        net.check_differentiable()
    shapes = [(net.n_layers, net.n_heads, net.d_head, net.d_model) for net in (old, new)]
    ours, theirs = (net.model.tokenizer.get_vocab() for net in (old, new))
    if shapes[0] != shapes[1] or any(theirs.get(token, i) != i for token, i in ours.items()):
        raise NoirLensError(
            f"{old.name} and {new.name} differ in shape or tokenizer, so their heads cannot be "
            "paired; compare their fingerprints instead."
        )
    gains = (FrozenNorm.at(x, x.final_norm, torch.ones(1, x.d_model)).gain for x in (old, new))
    if len({bool((gain - 1).abs().max() < 1e-4) for gain in gains}) > 1:
        raise NoirLensError(
            "One model has its norms folded into its weights and the other does not, which moves "
            "every head's output; load both in the same way."
        )
