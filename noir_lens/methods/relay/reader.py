"""The relay's reader: a linear probe on the heads where the answer is decodable."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.core.ridge import Standardiser, fit_ridge
from noir_lens.core.storage import Saved
from noir_lens.engine import VIEWS
from noir_lens.engine.recording import Recording

_READS = 64
_RANK_DECAY = 24.0
_HALF_SCORE = 0.2
_STRENGTH = 0.7


@dataclass(frozen=True, eq=False)
class Reader(Saved, tag="relay-reader"):
    """A probe on some heads' `hook_z`. Its score is a vector over the labels, shorter than 1."""

    places: Int[Tensor, "read 3"]
    """The view, layer and head of each read, best first."""
    weights: Float[Tensor, "read d_head label"]
    intercept: Float[Tensor, " label"]
    errors: Float[Tensor, " read"]
    views: tuple[str, ...] = ("answer", "text", "question", "end")
    """The names of the views that `places` counts."""
    half_score: float = 0.2
    """The length of the probe's output at which the score's is a half."""
    rank_decay: float = 24.0
    """A read's weight in the fit falls by a factor of e over this many ranks."""

    def score(
        self, views: Float[Tensor, "example view layer head d_head"]
    ) -> Float[Tensor, "example label"]:
        """Steep near a tie, so that a small edit decides close cases, and bounded, so that no
        input gets a large one."""
        view, layer, head = self.places.T
        view = torch.tensor([VIEWS.index(name) for name in self.views])[view]
        raw = views[:, view, layer, head].flatten(1) @ self.weights.flatten(0, 1) + self.intercept
        return raw / (self.half_score + raw.norm(dim=-1, keepdim=True))

    def to_frame(self) -> pd.DataFrame:
        view, layer, head = self.places.T.numpy()
        columns = {"layer": layer, "head": head, "view": [self.views[i] for i in view]}
        weights = _rank_weights(len(view), self.rank_decay).numpy()
        return pd.DataFrame(columns | {"weight": weights, "error": self.errors.numpy()})


def cross_validated_reader(recording: Recording) -> tuple[Reader, Float[Tensor, "example label"]]:
    """A reader fitted on all examples, and each one's score from a reader fitted without it.

    Leave-one-out after the heads are chosen would score highly on pure noise.
    """
    views, targets, folds = (
        recording.trace.views[:, :, :-1],
        recording.task.targets,
        recording.folds,
    )
    n_labels = len(recording.task.classes)
    places = torch.ones(views.shape[1:4]).nonzero()
    features = rearrange(views, "example view layer head d -> (view layer head) example d")
    standardise = Standardiser.of(features)  # it never sees a label, so the folds can share it
    features = standardise(features)

    def fit(rows: np.ndarray) -> Reader:
        parts = features.split(128)
        errors = torch.cat([fit_ridge(x[:, rows], targets[rows], n_labels).error for x in parts])
        # A head that is good in its other views too is less likely to be good here by luck.
        by_view = errors.view(len(VIEWS), -1)
        best = (by_view + by_view.mean(0) / 2).flatten().argsort(stable=True)[:_READS]
        emphasis = _rank_weights(len(best), _RANK_DECAY).sqrt()[:, None, None]
        joined = rearrange(features[best][:, rows] * emphasis, "read example d -> example (read d)")
        ridge = fit_ridge(joined, targets[rows], n_labels, _STRENGTH)
        weights = (
            ridge.weights.unflatten(0, (len(best), -1)) * emphasis * standardise.scale[best].mT
        )
        intercept = ridge.intercept[0] - (standardise.mean[best] @ weights).sum((0, 1))
        return Reader(
            places[best], weights, intercept, errors[best], VIEWS, _HALF_SCORE, _RANK_DECAY
        )

    unseen = torch.empty(len(targets), n_labels)
    for fold in np.unique(folds):
        unseen[folds == fold] = fit(np.flatnonzero(folds != fold)).score(views[folds == fold])
    return fit(np.arange(len(targets))), unseen


def _rank_weights(count: int, decay: float) -> Float[Tensor, " read"]:
    return torch.softmax(-torch.arange(count) / decay, 0)
