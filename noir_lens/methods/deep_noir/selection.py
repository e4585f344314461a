"""Phase 5: choosing a trial, and how far to trust the logits that it gives."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from noir_lens.core import stats
from noir_lens.engine.recording import Recording
from noir_lens.methods.deep_noir.directions import masked_directions
from noir_lens.methods.deep_noir.magnitudes import Trial, Trier


def select(
    trials: Sequence[Trial],
    targets: Int[np.ndarray, " example"],
    weights: np.ndarray,
    forced: bool = False,
) -> Trial:
    """The most accurate trial; ties go to fewer heads, then to the lower magnitude.

    The first trial is the one to beat, and stays unless another beats both it and chance. If a
    change is `forced`, the best of the others wins whatever it scores.
    """
    if forced and len(trials) > 1:
        trials = trials[1:]
    logits = np.stack([trial.logits for trial in trials])
    accuracy = np.asarray(stats.balanced_accuracy(logits, targets, weights))
    heads = [len(trial.direction.heads) if trial.direction else 0 for trial in trials]
    best = np.lexsort(np.array([[trial.magnitude for trial in trials], heads, -accuracy]))[0]
    wins = forced or accuracy[best] > max(accuracy[0], stats.chance(targets) + 1e-9)
    return trials[best if wins else 0]


def rough_temperature(
    recording: Recording, trials: Sequence[Trial], mask: str, positions: str, forced: bool = False
) -> float:
    """A temperature for the chosen trial, for one more trial a fold.

    Each fold is scored by the trial that the others would select, along a direction taken from
    the others alone. The ranking is not repeated: `Method.cross_validated` repeats everything.
    """
    targets, folds = recording.sample_targets, recording.sample_folds
    logits, trier = recording.unsteered.copy(), Trier(recording, {}, positions)
    candidates, scored = [], []
    for fold in np.unique(folds):
        others, weights = folds != fold, np.zeros(len(targets))
        if len(set(targets[others])) < min(2, len(set(targets))):
            continue
        weights[others] = stats.class_weights(targets[others])
        trial = select(trials, targets, weights, forced)
        if (chosen := trial.direction) is None:
            continue
        for refitted in masked_directions(
            recording, {chosen.layer: [chosen.heads]}, mask, recording.unsteered, weights
        ):
            if (refitted.label, refitted.sign) == (chosen.label, chosen.sign):
                candidates.append((refitted, trial.magnitude))
                scored.append(~others)
    for tried, rows in zip(trier.attempt(candidates, "refitted"), scored, strict=True):
        logits[rows] = tried.logits[rows]
    return stats.fit_temperature(logits, targets)


def tabulate(
    trials: Sequence[Trial], chosen: Sequence[Trial], targets: Int[np.ndarray, " example"]
) -> pd.DataFrame:
    """A row per trial. No steering is layer -1, with no heads, and is chosen if no other is."""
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
        chosen=[trial in (chosen or trials[:1]) for trial in trials],
    )
