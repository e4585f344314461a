"""LayerNorm washout: Deep Noir's vector as a weight update, beside the same one as an activation.

The paper finds that updates of 0.01% to 0.1% of a weight's norm barely move the logits, and blames
the norms. But an update that small also writes only a small share of the vector. So each is set
beside that same share added as an activation, which meets the same norms.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, check_whole, log, notify
from noir_lens.core.result import Result
from noir_lens.engine import Trace
from noir_lens.experiments.protocol import Split, by_name, unseen
from noir_lens.experiments.verdicts import caveat_on
from noir_lens.methods.deep_noir import DeepNoir
from noir_lens.model import Network, as_network
from noir_lens.model.steerable import on_output
from noir_lens.plots import experiments as figures
from noir_lens.plots import sized
from noir_lens.steering.base import Steering
from noir_lens.steering.constant import ConstantSteering
from noir_lens.steering.evaluation import Evaluation, evaluate_each
from noir_lens.tasks.task import Task


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Washout(Result, tag="washout"):
    measures: pd.DataFrame
    """`to_frame` for each train set, before averaging."""
    evaluations: dict[str, tuple[Evaluation, ...]]
    """Unsteered, the activation, and each weight update; for each train set with a vector."""

    def to_frame(self) -> pd.DataFrame:
        """A row per update, with each measure's median over the train sets.

        `size` is the update's Frobenius norm over the weight's, and `share` how much of the vector
        it is meant to write. A shift is the mean absolute change of the held-out margin, in logits.
        `attenuation`, the whole vector's shift over the update's, is `by_size * by_route`: the loss
        from adding only that share as an activation, and the further loss from going through the
        weights. `by_norm` is the stream's relative change over that which is left after the
        model's next norm.
        """
        updates = self.measures.drop(columns="fold").groupby("update", sort=False)
        return updates.median().sort_values("size").reset_index()

    def summary(self) -> str:
        table = self.to_frame().set_index("update")
        small, full = table.iloc[0], table.loc["full"]
        return (
            f"an update of {100 * small['size']:.2g}% of the weight's norm shifts the margin by "
            f"{small['weight_shift']:.2g} logits, {small['attenuation']:.3g} times less than the "
            f"vector as an activation: {small['by_size']:.3g} times for its size, and "
            f"{small['by_route']:.2g} for being in the weights. Normalising shrinks it "
            f"{small['by_norm']:.2g} times. The whole vector takes an update of "
            f"{100 * full['size']:.2g}%, which scores {full['weight_accuracy']:.1%} against "
            f"{full['activation_accuracy']:.1%} as an activation."
            f"{caveat_on(self.evaluations, ['unsteered', 'activation'])}"
        )

    @sized
    def plot(self) -> Any:
        return figures.washout(self.to_frame())


def measure_washout(
    model: Any,
    task: Task,
    *,
    sizes: Sequence[float] = (1e-4, 1e-3, 1e-2),
    rank: int = 4,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Washout:
    """Write Deep Noir's vector v into the MLP output weights just before its place in the stream.

    The update dW solves dW h = v on the top `rank` singular directions of the train examples' MLP
    activations h. It is tried in full, and rescaled to each of `sizes`, as shares of the weight's
    Frobenius norm. Each costs a pass over the held-out examples. The weights are restored exactly.

    Args:
        model: A TransformerLens model.
        task: Labelled texts.
        sizes: The updates to try, as shares of the weight's norm.
        rank: How many singular directions the update may use.
        train_size: How many class-balanced examples each train set has.
        folds: How many disjoint train sets to fit on.
        max_held_out: The most other examples to score.
        seed: Decides every random draw.
    """
    check_whole("rank", rank, 1)
    sizes = np.atleast_1d(sizes).tolist()
    if not all(0 < size < np.inf for size in sizes):
        raise NoirLensError(f"The sizes {list(sizes)} are out of range; use shares above 0.")
    net = as_network(model)
    _output_weight(net, 0)  # an unsuitable model should not wait for a discovery
    split = Split.draw(task, train_size, folds, max_held_out, seed)
    fits = split.fits(model, {DeepNoir.name: DeepNoir()})
    steerings = [found[DeepNoir.name].steering for found, _ in fits]
    held_out = unseen(model, split.held_out, [steering.origin for steering in steerings])
    rows, scores = [], []
    for number, (train, steering) in enumerate(zip(split.trains, steerings, strict=True)):
        assert isinstance(steering, ConstantSteering)
        if not steering.relative_norm:
            notify(f"Deep Noir found no vector on train set {number + 1}, which is left out.")
            continue
        log.info(f"Updating the weights for train set {number + 1} of {folds}.")
        measures, evaluations = _try_updates(net, train, held_out, steering, sizes, rank)
        rows += [{"fold": number, **row} for row in measures]
        scores.append(evaluations)
    if not rows:
        raise NoirLensError("Deep Noir found no vector to write; try more folds or another task.")
    return Washout(measures=pd.DataFrame(rows), evaluations=by_name(scores))


def weight_update(
    inputs: Float[Tensor, "example d_mlp"], vector: Float[Tensor, " d_model"], rank: int
) -> Float[Tensor, "d_mlp d_model"]:
    """The least-squares dW for `inputs @ dW = vector`, on the inputs' top singular directions."""
    left, values, right = torch.linalg.svd(inputs.double(), full_matrices=False)
    rank = min(rank, int((values > 1e-6 * values[0]).sum()))
    reader = right[:rank].T @ (left[:, :rank].sum(0) / values[:rank])
    return torch.outer(reader.float(), vector)


def _try_updates(
    net: Network,
    train: Task,
    held_out: Task,
    steering: ConstantSteering,
    sizes: Sequence[float],
    rank: int,
) -> tuple[list[dict[str, Any]], dict[str, Evaluation]]:
    block = steering.entry_layer - 1
    weight = _output_weight(net, block)
    update = weight_update(_mlp_activations(net, train, block), steering.vector, rank).to(weight)
    full_size = float(update.norm() / weight.norm())
    shares = {f"{100 * size:g}%": size / full_size for size in sizes} | {"full": 1.0}
    activations = [steering.scaled(share) for share in shares.values()]
    (unsteered, *matched), stream = _read(net, held_out, [None, *activations], block)

    rows, scores = [], {"unsteered": unsteered, "activation": matched[-1]}
    for (name, share), activation in zip(shares.items(), matched, strict=True):
        with _updated(weight, share * update):
            (updated,), moved = _read(net, held_out, [None], block)
        whole, alike, shift = (_shift(unsteered, x) for x in (matched[-1], activation, updated))
        scores[f"weights {name}"] = updated
        with np.errstate(divide="ignore", invalid="ignore"):  # a tiny update can round to nothing
            rows.append(
                {
                    "update": name,
                    "size": share * full_size,
                    "share": share,
                    "weight_shift": shift,
                    "activation_shift": alike,
                    "attenuation": whole / shift,
                    "by_size": whole / alike,
                    "by_route": alike / shift,
                    "by_norm": _shrinkage(net, block, stream, moved),
                    "weight_accuracy": updated.balanced_accuracy,
                    "activation_accuracy": activation.balanced_accuracy,
                }
            )
    return rows, scores


def _output_weight(net: Network, block: int) -> Float[Tensor, "d_mlp d_model"]:
    """A view of the weight, so that writing to it changes the model."""
    if net.norm_after_attention(block) is not None:  # such blocks normalise the MLP's output too
        raise NoirLensError(
            f"{net.name} has a norm between its MLPs and the stream, so no update can be made to "
            "write the vector; use a model that normalises only before each sublayer."
        )
    weight = None
    if all(w.dtype == torch.float32 for w in net.model.parameters()):
        weight = getattr(getattr(net.blocks[block], "mlp", None), "W_out", None)
    if weight is None or weight.ndim != 2:
        raise NoirLensError(
            f"Small updates need dense MLPs in float32, which {net.name} does not have; "
            "load it with dtype='float32', or use another model."
        )
    return weight.detach()


def _mlp_activations(net: Network, task: Task, block: int) -> Float[Tensor, "example d_mlp"]:
    """What the output weight multiplies, at the answer position."""
    seen: list[Tensor] = []

    def keep(activations: Tensor) -> None:
        seen.append(activations[0, -1].cpu().clone())

    with net.evaluating(), on_output(net.blocks[block].mlp.hook_post, keep):
        for tokens in task.tokens(net.model):
            net.run_blocks(tokens)
    return torch.stack(seen)


@contextmanager
def _updated(weight: Tensor, update: Tensor) -> Iterator[None]:
    original = weight.clone()  # subtracting the update again would leave rounding errors
    try:
        weight.add_(update)
        yield
    finally:
        weight.copy_(original)


def _read(
    net: Network, task: Task, steerings: Sequence[Steering | None], block: int
) -> tuple[list[Evaluation], Float[Tensor, "example d_model"]]:
    """The evaluations, and the unsteered stream after a block."""
    stream = torch.empty(len(task), net.d_model, dtype=torch.float64)

    def keep(rows: list[int], trace: Trace) -> None:
        stream[rows] = trace.resid[:, block].double()

    return evaluate_each(net.model, task, steerings, observer=keep), stream


def _shift(before: Evaluation, after: Evaluation) -> np.floating:
    counters = stats.counters(before.logits, before.targets)
    return np.abs(stats.margins(after.logits - before.logits, before.targets, counters)).mean()


def _shrinkage(net: Network, block: int, before: Tensor, after: Tensor) -> float:
    """The stream's relative change over that of the next norm's output: 1 if none is lost."""
    norm = net.final_norm if block + 1 == net.n_layers else net.blocks[block + 1].ln1
    with net.evaluating():
        normalised = [net.normalise(norm, stream.float()) for stream in (before, after)]
    raw, left = ((b - a).norm(dim=-1) / a.norm(dim=-1) for a, b in ((before, after), normalised))
    return float((raw / left).nanmedian())
