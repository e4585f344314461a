"""Scores, intervals and tests. Classes count equally unless a function says otherwise."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import optimize, special, stats

Logits = Float[np.ndarray, "*batch example label"]
Targets = Int[np.ndarray, " example"]
Weights = Float[np.ndarray, " example"]
Scores = Float[np.ndarray, "*batch"] | float

Z95 = 1.959964


def class_weights(targets: Targets) -> Weights:
    """Weights that sum to 1 and give every class the same share."""
    counts = np.bincount(targets)
    return 1 / (counts[targets] * np.count_nonzero(counts))


def chance(targets: Targets) -> float:
    """The balanced accuracy of any answer that ignores the text."""
    return 1 / len(np.unique(targets))


def balanced_accuracy(logits: Logits, targets: Targets, weights: Weights | None = None) -> Scores:
    weights = class_weights(targets) if weights is None else weights
    # Rounded, so that equal scores tie whatever the order of the sum.
    return np.round((logits.argmax(-1) == targets) @ weights, 12)


def log_loss(logits: Logits, targets: Targets, weights: Weights | None = None) -> Scores:
    """In nats, with the softmax taken over the labels."""
    weights = class_weights(targets) if weights is None else weights
    return -special.log_softmax(logits, axis=-1)[..., np.arange(len(targets)), targets] @ weights


def mean_logits(logits: Logits, targets: Targets) -> Float[np.ndarray, "*batch label"]:
    """The bias between the labels: their mean logits, centred."""
    mean = class_weights(targets) @ logits
    return mean - mean.mean(-1, keepdims=True)


def counters(logits: Float[np.ndarray, "example label"], targets: Targets) -> Targets:
    """Each example's best rival to its own label."""
    return np.where(np.eye(logits.shape[-1], dtype=bool)[targets], -np.inf, logits).argmax(-1)


def margins(
    logits: Float[np.ndarray, "example label"], targets: Targets, counters: Targets
) -> Float[np.ndarray, " example"]:
    """Each example's logit for its own label, less that for its counter."""
    rows = np.arange(len(targets))
    return logits[rows, targets] - logits[rows, counters]


def auroc(logits: Logits, targets: Targets) -> Scores:
    """Each class against the rest, averaged. No constant shift of the logits changes it."""
    classes = np.unique(targets)
    if len(classes) < 2:
        return np.full(logits.shape[:-2], np.nan)
    # With two classes a shift changes no rank, and taking it off would only break ties.
    bias = mean_logits(logits, targets)[..., None, :] if len(classes) > 2 else 0
    unbiased = (logits - bias)[..., classes]
    rivals = [np.delete(unbiased, i, axis=-1) for i in range(len(classes))]
    log_odds = unbiased - np.stack([special.logsumexp(x, axis=-1) for x in rivals], -1)
    inside = targets[:, None] == classes
    n_in, n_out = inside.sum(0), (~inside).sum(0)
    rank_sums = (stats.rankdata(log_odds, axis=-2) * inside).sum(-2)
    return ((rank_sums - n_in * (n_in + 1) / 2) / (n_in * n_out)).mean(-1)


def auroc_noise(targets: Targets) -> float:
    """The standard deviation of `auroc` when the logits know nothing."""
    counts = np.unique(targets, return_counts=True)[1]
    variances = (len(targets) + 1) / (12 * counts * np.maximum(len(targets) - counts, 1))
    return float(np.sqrt(variances.mean() / max(len(counts) - 1, 1)))


def effective_size(targets: Targets) -> float:
    """How many class-balanced examples would measure balanced accuracy as well as these."""
    return float(1 / np.square(class_weights(targets)).sum())


def wilson(share: float, n: float, z: float = Z95) -> tuple[float, float]:
    """Wilson's interval for a share of `n`: 95% by default."""
    centre = share + z**2 / (2 * n)
    spread = z * np.sqrt(max(share * (1 - share), 0) / n + z**2 / (4 * n**2))
    low, high = np.clip(np.array([centre - spread, centre + spread]) / (1 + z**2 / n), 0, 1)
    return float(low), float(high)


def mcnemar(
    first: Bool[np.ndarray, "*fold example"],
    second: Bool[np.ndarray, "*fold example"],
    targets: Targets,
) -> float:
    """The two-sided p-value that two methods, given as right or wrong, are equally accurate.

    It is exact for one fold of balanced examples. Otherwise each example's difference is averaged
    over the folds, which share it, and weighted by class, and the normal approximation is used.
    """
    gains = (first.astype(float) - second).reshape(-1, len(targets)).mean(0)
    weighted = gains * class_weights(targets)
    if not (sizes := np.abs(weighted[weighted != 0])).size:
        return 1.0
    if np.allclose(sizes, sizes[0], rtol=1e-9, atol=0):
        return float(stats.binomtest(int((gains > 0).sum()), len(sizes)).pvalue)
    return float(2 * stats.norm.sf(abs(weighted.sum()) / np.linalg.norm(weighted)))


def fit_temperature(logits: Float[np.ndarray, "example label"], targets: Targets) -> float:
    """The divisor that makes the softmax of out-of-fold logits a calibrated probability."""
    n, k = logits.shape
    # As in Platt scaling, targets are softened, so that a few right answers are not certainty.
    soft = (np.eye(k)[targets] * n + 1) / (n + k)

    def loss(log_temperature: float) -> float:
        log_probabilities = special.log_softmax(logits / np.exp(log_temperature), axis=-1)
        return float(-(soft * log_probabilities).sum(-1) @ class_weights(targets))

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-7, 9), method="bounded").x))
