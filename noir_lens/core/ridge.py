"""Linear probes: class-balanced ridge regression onto centred one-hot labels."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.core import stats

_STRENGTH = 1.0  # for features whose squares sum to 1, on average over examples


@dataclass(frozen=True)
class Ridge:
    """Any number of fits at once. A score is `features @ weights + intercept`."""

    weights: Float[Tensor, "*fit feature label"]
    intercept: Float[Tensor, "*fit 1 label"]
    left_out: Float[Tensor, "*fit example label"]
    """Each example's score from a fit on all the others."""
    error: Float[Tensor, "*fit"]
    """The squared error of `left_out`: 0 is perfect, and 1 is no better than a constant."""

    def scores(
        self, features: Float[Tensor, "*fit row feature"]
    ) -> Float[Tensor, "*fit row label"]:
        return features @ self.weights + self.intercept


def fit_ridge(
    features: Float[Tensor, "*fit example feature"],
    targets: Int[np.ndarray, " example"],
    n_labels: int,
    strength: float = _STRENGTH,
) -> Ridge:
    """Ridge with a free intercept, and its leave-one-out scores in closed form."""
    n, width = features.shape[-2:]
    shares = torch.from_numpy(stats.class_weights(targets)).to(features)[:, None]
    codes = torch.eye(n_labels).to(features)[targets] - 1 / n_labels
    mean, mean_code = (shares.T @ values for values in (features, codes))
    root = (n * shares).sqrt()
    x, y = (features - mean) * root, (codes - mean_code) * root

    penalty = strength * torch.eye(min(n, width)).to(x)
    if n <= width:  # two routes to one solution: invert the smaller matrix
        inverse = torch.linalg.inv(x @ x.mT + penalty)
        weights = x.mT @ (inverse @ y)
        leverage = 1 - strength * inverse.diagonal(dim1=-2, dim2=-1)
    else:
        solved = x @ torch.linalg.inv(x.mT @ x + penalty)
        weights, leverage = solved.mT @ y, (solved * x).sum(-1)

    misses = (y - x @ weights) / root / (1 - shares - leverage[..., None]).clamp(min=1e-6)
    error = (shares * misses.square()).sum((-2, -1)) / (1 - 1 / n_labels)
    return Ridge(weights, mean_code - mean @ weights, codes - misses, error)


@dataclass(frozen=True)
class Standardiser:
    """Gives each feature mean 0 and the same spread, such that their squares sum to about 1."""

    mean: Float[Tensor, "*fit 1 feature"]
    scale: Float[Tensor, "*fit 1 feature"]

    @classmethod
    def of(cls, features: Float[Tensor, "*fit example feature"]) -> "Standardiser":
        mean = features.mean(-2, keepdim=True)
        spread = (features - mean).square().mean(-2, keepdim=True).sqrt()
        # A feature that varies only by rounding would be blown up into noise that looks real.
        varies = spread > 1e-4 * mean.square().mean(-1, keepdim=True).sqrt()
        return cls(mean, torch.where(varies, 1 / (spread * features.shape[-1] ** 0.5), 0))

    def __call__(self, features: Float[Tensor, "*fit row feature"]) -> Tensor:
        return (features - self.mean) * self.scale
