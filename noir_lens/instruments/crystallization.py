"""Where a decision crystallizes: the depth at which the lens is half-way to the final decision.

Every kind of chronometry gives its *progress*, a curve by layer that runs from 0 to 1. A rising fit
smooths that curve, so that no single layer's dip or spike decides where it passes a half.
"""

from abc import abstractmethod
from functools import cached_property
from math import ceil

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import isotonic_regression

from noir_lens.core.result import Result
from noir_lens.core.sampling import bootstrap

FEWEST_EXAMPLES = 8
"""Fewer have no correlation worth the name, and no bootstrap interval."""
_NOTHING = 1e-3  # logits
_FAINT = 0.05  # a layer whose margins vary by less than this share of the final ones says little
_IN_PLAY = 0.01  # the share of their final probability that the choices must hold for a lead
_LEAST_RISE = 0.2  # a lead that grows by less than this share was there from the start

Draws = Int[np.ndarray, "draw row"]
Progress = Float[np.ndarray, "draw layer"]
"""For each draw of the examples. It is not a number where the model decides nothing."""


class Crystallizing(Result):
    """What every chronometry says of where its decision forms."""

    @abstractmethod
    def _progress(self, draws: Draws) -> Progress: ...

    @property
    @abstractmethod
    def _counted(self) -> Int[np.ndarray, " row"]:
        """The rows that statistics count: the first of each example and its copies."""

    @property
    def progress(self) -> Float[np.ndarray, " layer"]:
        """How far each layer's lens has come towards the final decision, from 0 to about 1."""
        return self._drawn_progress[0]

    @property
    def crystallization_depth(self) -> float | None:
        """The share of the blocks that have run when `progress` passes a half.

        It falls between layers. It is `None` only if the model decides nothing.
        """
        return half_way(self.progress)

    @property
    def crystallization_layer(self) -> int | None:
        """The first layer at or past `crystallization_depth`."""
        depth = self.crystallization_depth
        return None if depth is None else self._layer_at(depth)

    @cached_property
    def depth_interval(self) -> tuple[float, float]:
        """The 95% bootstrap interval of the depth. With under 8 examples it is the whole model."""
        own, *drawn = map(half_way, self._drawn_progress)
        if own is None or not drawn:
            return 0.0, 1.0
        low, high = np.quantile([depth or 1.0 for depth in drawn], [0.025, 0.975]).tolist()
        return min(low, own), max(high, own)

    @property
    def crystallization_interval(self) -> tuple[int, int]:
        """`depth_interval`, in whole layers."""
        low, high = map(self._layer_at, self.depth_interval)
        return low, high

    @cached_property
    def _draws(self) -> Draws:
        """The counted rows themselves, and then their bootstrap draws. Labels play no part."""
        rows = self._counted
        drawn = rows[bootstrap(np.zeros_like(rows))]
        return np.vstack([rows, drawn if len(rows) >= FEWEST_EXAMPLES else drawn[:0]])

    @cached_property
    def _drawn_progress(self) -> Progress:
        return self._progress(self._draws)

    def _layer_at(self, depth: float) -> int:
        return max(ceil(depth * len(self.progress) - 1e-9) - 1, 0)

    def _where(self) -> str:
        if (depth := self.crystallization_depth) is None:
            return "no decision forms: the model's answer does not depend on the input"
        doubt = " (95% interval: {:.0%} to {:.0%})".format(*self.depth_interval)
        return (
            f"the decision crystallizes at layer {self.crystallization_layer}, {depth:.0%} of the "
            f"way through the model{doubt if len(self._draws) > 1 else ''}"
        )


def half_way(progress: Float[np.ndarray, " layer"]) -> float | None:
    """The depth at which a rising fit of the curve reaches a half. The embeddings count as 0."""
    if np.isnan(progress).any():
        return None
    rising = np.concatenate([[0], isotonic_regression(progress).x])
    after = int(np.argmax(rising >= 0.5)) or len(progress)
    step = rising[after] - rising[after - 1]
    return float(after - max(rising[after] - 0.5, 0) / (step or 1)) / len(progress)


def among_labels(
    logits: Float[np.ndarray, "example layer label"],
    mass: Float[np.ndarray, "example layer"],
    draws: Draws,
) -> Progress:
    """The agreement with the last layer or, of too few examples, the rise of each one's answer."""
    if draws.shape[1] >= FEWEST_EXAMPLES:
        return agreement(logits, draws)
    is_answer = np.eye(logits.shape[-1], dtype=bool)[logits[:, -1].argmax(-1), None]
    own, best_other = (np.where(x, logits, -np.inf).max(-1) for x in (is_answer, ~is_answer))
    return rise(own - best_other, mass, draws)


def agreement(logits: Float[np.ndarray, "example layer label"], draws: Draws) -> Progress:
    """The squared correlation, across examples, of each layer's label logits with the last one's.

    A negative correlation counts as 0, and so does any bias between the labels.
    """
    x = logits - logits.mean(-1, keepdims=True, dtype=float)
    x -= x.mean(0)
    shares = _shares(draws, len(x))
    means = np.tensordot(shares, x, 1)
    variances = shares @ np.square(x).sum(-1) - np.square(means).sum(-1)
    covariances = shares @ (x * x[:, -1:]).sum(-1) - (means * means[:, -1:]).sum(-1)
    final = np.where(variances[:, -1:] > _NOTHING**2, variances[:, -1:], np.nan)
    return covariances.clip(0) ** 2 / (np.maximum(variances, _FAINT**2 * final) * final)


def rise(
    margins: Float[np.ndarray, "example layer"],
    mass: Float[np.ndarray, "example layer"],
    draws: Draws,
) -> Progress:
    """The mean lead of each example's final choice, as a share of its whole rise.

    While the choices have next to none of their final probability, `mass`, a lead is only noise.
    The last layers often take some of the lead back, so the rise is that of a rising fit.
    """
    # An answer that has no rival starts far behind, and is chosen in so far as it catches up.
    leads = margins * np.sign(margins[:, -1:] - min(margins[:, 0].mean(), 0))
    leads = np.where(mass >= _IN_PLAY * mass[:, -1:], leads, leads.clip(max=0))
    means = _shares(draws, len(leads)) @ leads
    start, end = np.transpose([isotonic_regression(mean).x[[0, -1]] for mean in means])[..., None]
    start = np.where(end - start >= _LEAST_RISE * np.abs(end), start, 0)
    return (means - start) / np.where(np.abs(end - start) > _NOTHING, end - start, np.nan)


def _shares(draws: Draws, n_rows: int) -> Float[np.ndarray, "draw example"]:
    return np.stack([np.bincount(rows, minlength=n_rows) for rows in draws]) / draws.shape[1]
