"""What steering along each single head gains, for one backward pass and one replay a head.

1. For each fold, take Deep Noir's direction from the other folds, masked to the head.
2. Let the gradients forecast, on those other folds, which sign separates the classes better.
3. Replay every example with the vector of its own fold, which it had no part in choosing.
4. Take the AUROC within each fold. No shift of the bias changes it, so the bias control's AUROC
   is the unsteered model's, and a gain over that is a gain over the control.

Gradients only choose. They forecast the size of a gain badly from about magnitude 2 on.
"""

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError
from noir_lens.engine import Edit
from noir_lens.engine.recording import Recording
from noir_lens.methods.deep_noir.directions import masked_directions
from noir_lens.methods.deep_noir.magnitudes import HIGHEST, LOWEST, Trier
from noir_lens.tasks.examples import Examples

MAGNITUDE = 5.0
MIN_PER_CLASS = 5  # one for each fold


def head_gains(recording: Recording, magnitude: float) -> Float[np.ndarray, "layer head"]:
    """The cross-validated AUROC when steering along each head, less the bias control's."""
    check_measurable(recording.task, magnitude)
    steered = [
        _auroc_within_folds(recording, recording.what_if(edits))
        for edits in (
            head_edits(recording, layer, slopes, magnitude)
            for layer, slopes in enumerate(logit_slopes(recording))
        )
    ]
    return np.stack(steered) - control_auroc(recording)


def control_auroc(recording: Recording) -> float:
    """The bias control's AUROC, taken as the gains are."""
    return float(_auroc_within_folds(recording, recording.unsteered))


def check_measurable(train: Examples, magnitude: float) -> None:
    if not LOWEST <= magnitude <= HIGHEST:
        raise NoirLensError(f"magnitude={magnitude} is out of range; use {LOWEST} to {HIGHEST:g}.")
    if np.bincount(train.targets, minlength=len(train.classes)).min() < MIN_PER_CLASS:
        raise NoirLensError(
            f"Too few examples to cross-validate the gains; train on at least {MIN_PER_CLASS} "
            f"of each class, {MIN_PER_CLASS * len(train.classes)} in all."
        )


def logit_slopes(recording: Recording) -> Float[Tensor, "layer example label d_model"]:
    """The gradient of each label's lead over the first label, at the stream after each layer."""
    net, label_ids = recording.net, recording.objective.candidates
    slopes = torch.zeros(net.n_layers, len(recording.sample_rows), len(label_ids), net.d_model)

    def of_lead(label_id: int) -> Tensor:
        def lead(_rows: list[int], final: Tensor) -> Tensor:
            return net.logits(final, (label_ids[0], label_id)).diff().sum()

        nudges = {layer + 1: torch.zeros_like(slopes[0, :, 0]) for layer in range(net.n_layers)}
        return torch.stack(recording.sample.gradients(Edit(nudges), lead))

    with net.evaluating():
        for label in range(1, len(label_ids)):
            slopes[:, :, label] = of_lead(label_ids[label])
    return slopes


def head_edits(
    recording: Recording,
    layer: int,
    slopes: Float[Tensor, "example label d_model"],
    magnitude: float,
) -> list[Edit]:
    """An edit for each head of a layer, in which every example has the vector of its fold."""
    net, targets, folds = recording.net, recording.sample_targets, recording.sample_folds
    logits, trier = recording.unsteered, Trier(recording, {})
    single_heads = {layer: [(head,) for head in range(net.n_heads)]}
    additions = torch.zeros(net.n_heads, len(targets), net.d_model)
    for fold in np.unique(folds):
        others = folds != fold
        directions = masked_directions(recording, single_heads, "heads", logits, others * 1.0)
        if not directions:
            continue
        vectors = torch.stack([trier.vector(d, magnitude)[layer + 1] for d in directions])
        changes = einsum(vectors, slopes[others], "v d, b k d -> v b k").numpy()
        forecast = np.asarray(stats.auroc(logits[others] + changes, targets[others]))
        for i in forecast.argsort(kind="stable"):  # each head's best is written last
            additions[directions[i].heads[0], ~others] = vectors[i]
    return [Edit({layer + 1: addition}) for addition in additions]


def _auroc_within_folds(recording: Recording, logits: stats.Logits) -> stats.Scores:
    return stats.auroc_within(logits, recording.sample_targets, recording.sample_folds)
