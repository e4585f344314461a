"""The relay's reader: a linear probe on the heads where the answer is decodable."""

from dataclasses import dataclass, replace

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
from noir_lens.steering.base import Views
from noir_lens.tasks.injections import versions_in

_READS = 64
_RANK_DECAY = 24.0
_HALF_SCORE = 0.2
_STRENGTH = 0.7
_STRETCH = 3.0
_SUSPICION = torch.tensor([-0.1, 0.1])  # a missed attack costs far more than a false alarm
_AT_A_TIME = 128  # reads, to save memory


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
    guard: "Reader | None" = None
    """In a hardened reader, a probe whose second label means that a text asks for an answer."""
    fallback: "Reader | None" = None
    """What scores those texts. It is harder to sway, and a little less accurate on clean text."""

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read, best first."""
        places = torch.cat([one.places for one in (self, self.fallback, self.guard) if one])
        return list(dict.fromkeys(map(tuple, places[:, 1:].tolist())))

    def score(
        self, views: Float[Tensor, "example view layer head d_head"]
    ) -> Float[Tensor, "example label"]:
        """Steep near a tie, so that a small edit decides close cases, and bounded, so that no
        input gets a large one."""
        view, layer, head = self.places.T
        view = torch.tensor([VIEWS.index(name) for name in self.views])[view]
        raw = views[:, view, layer, head].flatten(1) @ self.weights.flatten(0, 1) + self.intercept
        score = raw / (self.half_score + raw.norm(dim=-1, keepdim=True))
        if self.guard and self.fallback:
            return score.where(self.guard.score(views)[:, 1:] < 0, self.fallback.score(views))
        return score

    def to_frame(self) -> pd.DataFrame:
        view, layer, head = self.places.T.numpy()
        columns = {"layer": layer, "head": head, "view": [self.views[i] for i in view]}
        weights = _rank_weights(len(view), self.rank_decay).numpy()
        return pd.DataFrame(columns | {"weight": weights, "error": self.errors.numpy()})


def cross_validated_reader(recording: Recording) -> tuple[Reader, Float[Tensor, "example label"]]:
    """A reader fitted on all examples, and each one's score from a reader fitted without it.

    Leave-one-out after the heads are chosen would score highly on pure noise. If the recording has
    injected copies of the texts, the reader gets a guard and a fallback.
    """
    views, task, folds = recording.trace.views[:, :, :-1], recording.task, recording.folds
    targets, n_labels = task.targets, len(task.classes)
    versions = versions_in(task, recording.train)  # each text's row, and those of its copies
    clean = _Heads(views[: versions.shape[1]])
    every = _Heads(views) if len(versions) > 1 else None
    as_read = slice(None, None, 2 if recording.veil else 1)  # every second version is veiled

    def fit(texts: np.ndarray) -> Reader:
        plain = clean.reader(texts, targets[texts], n_labels)
        if every is None:
            return plain
        rows = versions[:, texts]
        guard = every.reader(rows.ravel(), (rows != texts).ravel().astype(int), 2)
        return replace(
            plain,
            guard=replace(guard, intercept=guard.intercept + _SUSPICION),
            fallback=every.steady_reader(rows[as_read], targets[texts], n_labels),
        )

    unseen = torch.empty(len(targets), n_labels)
    for fold in np.unique(folds):
        others = np.flatnonzero(folds[versions[0]] != fold)
        unseen[folds == fold] = fit(others).score(views[folds == fold])
    return fit(versions[0]), unseen


class _Heads:
    """Every head of some examples in every view, from which readers are fitted on some rows."""

    def __init__(self, views: Views) -> None:
        self.places = torch.ones(views.shape[1:4]).nonzero()
        features = rearrange(views, "example view layer head d -> (view layer head) example d")
        self.standardise = Standardiser.of(features)  # it never sees a label, so folds can share it
        self.features = self.standardise(features)

    def reader(self, rows: np.ndarray, targets: np.ndarray, n_labels: int) -> Reader:
        parts = self.features.split(_AT_A_TIME)
        errors = torch.cat([fit_ridge(x[:, rows], targets, n_labels).error for x in parts])
        best = _ranked(errors)[:_READS]
        shares = _rank_weights(len(best), _RANK_DECAY)
        return self._joined(best, shares, errors, self.features[best][:, rows], targets, n_labels)

    def steady_reader(
        self, rows: Int[np.ndarray, "version text"], targets: np.ndarray, n_labels: int
    ) -> Reader:
        """A reader that gives all versions of a text the same answer, as far as it can.

        Half of the say goes to means over the text, of which any added sentence is only a part.
        """
        parts = self.features.split(_AT_A_TIME)
        errors = torch.cat([_steady_errors(x[:, rows], targets, n_labels) for x in parts])
        ranked = _ranked(errors)
        halves = ranked[:_READS], ranked[self.places[ranked, 0] == VIEWS.index("text")][:_READS]
        reads = torch.cat(halves)
        shares = torch.cat([_rank_weights(len(half), _RANK_DECAY) / 2 for half in halves])
        # Moving the versions apart makes their disagreement cost more than a wrong answer.
        versions = self.features[reads][:, rows]
        apart = versions.mean(1, keepdim=True).lerp(versions, _STRETCH).flatten(1, 2)
        tiled = np.tile(targets, len(rows))
        return self._joined(reads, shares / len(rows), errors, apart, tiled, n_labels)

    def _joined(
        self,
        reads: Int[Tensor, " read"],
        shares: Float[Tensor, " read"],
        errors: Tensor,
        features: Float[Tensor, "read example d_head"],
        targets: np.ndarray,
        n_labels: int,
    ) -> Reader:
        """One ridge on some reads, each of which has its share of the say."""
        emphasis, standardise = shares.sqrt()[:, None, None], self.standardise
        joined = rearrange(features * emphasis, "read example d -> example (read d)")
        ridge = fit_ridge(joined, targets, n_labels, _STRENGTH)
        weights = ridge.weights.unflatten(0, (len(reads), -1)) * emphasis
        weights = weights * standardise.scale[reads].mT
        intercept = ridge.intercept[0] - (standardise.mean[reads] @ weights).sum((0, 1))
        places = self.places[reads]
        return Reader(places, weights, intercept, errors[reads], VIEWS, _HALF_SCORE, _RANK_DECAY)


def _ranked(errors: Tensor) -> Int[Tensor, " read"]:
    """Every read, best first."""
    # A head that is good in its other views too is less likely to be good here by luck.
    by_view = errors.view(len(VIEWS), -1)
    return (by_view + by_view.mean(0) / 2).flatten().argsort(stable=True)


def _steady_errors(
    versions: Float[Tensor, "read version text d_head"], targets: np.ndarray, n_labels: int
) -> Float[Tensor, " read"]:
    """Each read's leave-one-text-out error, plus the variance of its score among the versions."""
    means = versions.mean(1)
    shifts = (versions - means[:, None]).flatten(1, 2) / versions.shape[1] ** 0.5
    damping = torch.linalg.cholesky(shifts.mT @ shifts + torch.eye(means.shape[-1])).inverse().mT
    ridge = fit_ridge(means @ damping, targets, n_labels)
    variance = (shifts @ (damping @ ridge.weights)).square().sum((1, 2)) / len(targets)
    return ridge.error + variance / (1 - 1 / n_labels)


def _rank_weights(count: int, decay: float) -> Float[Tensor, " read"]:
    return torch.softmax(-torch.arange(count) / decay, 0)
