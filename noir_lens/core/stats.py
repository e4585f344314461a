"""Scores, intervals and tests. Classes count equally unless a function says otherwise."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import optimize, special, stats

Logits = Float[np.ndarray, "*batch example label"]
Targets = Int[np.ndarray, " example"]
Weights = Float[np.ndarray, " example"]
Correct = Bool[np.ndarray, "..."]
"""Whether each example was answered rightly. The last axis is the example's; any other, a fit's."""
Scores = Float[np.ndarray, "*batch"] | float


def class_weights(targets: Targets) -> Weights:
    """Weights that sum to 1 and give every class the same share."""
    counts = np.bincount(targets)
    return 1 / (counts[targets] * np.count_nonzero(counts))


def counted_weights(targets: Targets, groups: Int[np.ndarray, " example"] | None) -> Weights:
    """`class_weights` for the first row of each group of copies, and 0 for the others."""
    weights, rows = (
        np.zeros(len(targets)),
        np.arange(len(targets)) if groups is None else firsts(groups),
    )
    weights[rows] = class_weights(targets[rows])
    return weights


def chance(targets: Targets) -> float:
    """The balanced accuracy of any answer that ignores the text.

    Completions have one target, the answer, which a coin would choose over its rival half the time.
    """
    return 1 / max(len(np.unique(targets)), 2)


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


def auroc_within(logits: Logits, targets: Targets, folds: Int[np.ndarray, " example"]) -> Scores:
    """The mean AUROC of the folds. Each fold's fit has its own bias, so they cannot be pooled."""
    inside = [folds == fold for fold in np.unique(folds)]
    mixed = [rows for rows in inside if len(set(targets[rows])) > 1] or inside[:1]
    return np.asarray([auroc(logits[..., rows, :], targets[rows]) for rows in mixed]).mean(0)


def auroc_noise(targets: Targets) -> float:
    """The standard deviation of `auroc` when the logits know nothing."""
    counts = np.unique(targets, return_counts=True)[1]
    variances = (len(targets) + 1) / (12 * counts * np.maximum(len(targets) - counts, 1))
    return float(np.sqrt(variances.mean() / max(len(counts) - 1, 1)))


def effective_size(targets: Targets) -> float:
    """How many class-balanced examples would measure balanced accuracy as well as these."""
    return float(1 / np.square(class_weights(targets)).sum())


def firsts(groups: Int[np.ndarray, " example"]) -> Int[np.ndarray, " row"]:
    """The first row of each group of copies. Statistics count these, and no others."""
    return np.sort(np.unique(groups, return_index=True)[1])


def accuracy_interval(
    correct: Correct, targets: Targets, level: float = 0.95
) -> tuple[float, float]:
    """The interval of the balanced accuracy, averaged over any fits that share the examples.

    Each class's recall gets Clopper and Pearson's interval, and the distances to their ends add in
    quadrature (Zou and Donner's MOVER). So a small class brings its own, lopsided doubt.
    """
    sizes = np.bincount(targets)
    right, sizes = np.bincount(targets, _mean_over_fits(correct))[sizes > 0], sizes[sizes > 0]
    recalls, tail = right / sizes, (1 - level) / 2
    below, above = (
        np.linalg.norm(hits / sizes - np.nan_to_num(special.betaincinv(hits, misses + 1, tail)))
        for hits, misses in ((right, sizes - right), (sizes - right, right))
    )
    return float((recalls.sum() - below) / len(sizes)), float((recalls.sum() + above) / len(sizes))


def above_chance(correct: Correct, targets: Targets, level: float = 0.99) -> bool:
    """Whether the balanced accuracy's whole interval, at that level, lies above chance."""
    return accuracy_interval(correct, targets, level)[0] > chance(targets)


def mcnemar(first: Correct, second: Correct, targets: Targets) -> float:
    """The two-sided p-value that two methods, given as right or wrong, are equally accurate.

    It is exact for one fit and balanced examples. Otherwise each example's difference is averaged
    over the fits, which share it, and weighted by class, and the normal approximation is used.
    """
    gains = _mean_over_fits(first) - _mean_over_fits(second)
    weighted = gains * class_weights(targets)
    if not (sizes := np.abs(weighted[~np.isclose(gains, 0)])).size:
        return 1.0
    if np.allclose(sizes, sizes[0], rtol=1e-9, atol=0):
        return float(stats.binomtest(int((gains > 1e-8).sum()), len(sizes)).pvalue)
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


def _mean_over_fits(correct: Correct) -> Float[np.ndarray, " example"]:
    return correct.reshape(-1, correct.shape[-1]).mean(0)
