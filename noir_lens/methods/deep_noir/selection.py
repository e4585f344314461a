"""Phase 5: choosing a trial, and an honest estimate of how good the choice is."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from noir_lens.core import stats
from noir_lens.methods.deep_noir.magnitudes import Trial


def select(
    trials: Sequence[Trial], targets: Int[np.ndarray, " example"], weights: np.ndarray
) -> Trial:
    """The most accurate trial; ties go to fewer heads, then to the lower magnitude.

    The first trial is the one to beat. It stays unless another beats both it and chance.
    """
    logits = np.stack([trial.logits for trial in trials])
    accuracy = np.asarray(stats.balanced_accuracy(logits, targets, weights))
    heads = [len(trial.direction.heads) if trial.direction else 0 for trial in trials]
    best = np.lexsort(np.array([[trial.magnitude for trial in trials], heads, -accuracy]))[0]
    return trials[best if accuracy[best] > max(accuracy[0], stats.chance(targets) + 1e-9) else 0]


def out_of_fold_logits(
    trials: Sequence[Trial], targets: Int[np.ndarray, " example"], folds: np.ndarray
) -> Float[np.ndarray, "example label"]:
    """Each example's logits under the trial that the other folds would select.

    The best of many trials flatters itself on the examples that chose it. This does not.
    """
    logits = np.empty_like(trials[0].logits)
    for fold in np.unique(folds):
        weights = np.zeros(len(targets))
        weights[folds != fold] = stats.class_weights(targets[folds != fold])
        logits[folds == fold] = select(trials, targets, weights).logits[folds == fold]
    return logits


def tabulate(trials: Sequence[Trial], targets: Int[np.ndarray, " example"]) -> pd.DataFrame:
    """A row per trial. No steering is layer -1, with no heads."""
    logits = np.stack([trial.logits for trial in trials])
    lines = [
        (d.layer, d.heads, len(d.heads), d.label, d.sign) if d else (-1, (), 0, "", 0)
        for d in (trial.direction for trial in trials)
    ]
    return pd.DataFrame(lines, columns=["layer", "heads", "n_heads", "label", "sign"]).assign(
        magnitude=[trial.magnitude for trial in trials],
        round=[trial.round for trial in trials],
        stage=[trial.stage for trial in trials],
        balanced_accuracy=stats.balanced_accuracy(logits, targets),
        log_loss=stats.log_loss(logits, targets),
    )
