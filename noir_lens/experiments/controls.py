"""What a steering has to beat. Every control is fitted on the same train examples."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float

from noir_lens.core import stats
from noir_lens.core.ridge import Ridge, Standardiser, fit_ridge
from noir_lens.core.sampling import seeded
from noir_lens.engine import Trace
from noir_lens.engine.recording import Recording
from noir_lens.steering.constant import ConstantSteering, constant_steering
from noir_lens.tasks.task import Task


def label_bias(recording: Recording) -> Float[np.ndarray, " label"]:
    """The bias control: subtract this from the label logits, and leave the model alone."""
    logits = recording.label_logits(recording.trace.resid[:, -1])
    return stats.mean_logits(logits, recording.task.targets)


def random_like(steering: ConstantSteering, recording: Recording, seed: int) -> ConstantSteering:
    """Vectors of the same norms in the same places, pointing anywhere."""
    rng, vectors = seeded(seed), {}
    for layer, vector in steering.vectors.items():
        noise = torch.from_numpy(rng.standard_normal(len(vector))).float()
        vectors[layer] = noise * (vector.norm() / noise.norm())
    return constant_steering(recording, vectors, steering.positions)


@dataclass(frozen=True)
class LinearProbe:
    """A probe on the stream at the answer position, at the layer of least leave-one-out error."""

    layer: int
    standardise: Standardiser
    ridge: Ridge

    @classmethod
    def fit(cls, recording: Recording) -> "LinearProbe":
        task, probes = recording.task, []
        for layer, stream in enumerate(recording.trace.resid.unbind(1)):
            standardise = Standardiser.of(stream)
            ridge = fit_ridge(standardise(stream), task.targets, len(task.classes))
            probes.append(cls(layer, standardise, ridge))
        return min(probes, key=lambda probe: float(probe.ridge.error))

    def scores(self, trace: Trace) -> Float[np.ndarray, "example label"]:
        return self.ridge.scores(self.standardise(trace.resid[:, self.layer])).numpy()


def tfidf_scores(train: Task, held_out: Task) -> Float[np.ndarray, "example label"]:
    """What needs no model at all: logistic regression on character n-grams within words."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    classifier = make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
        LogisticRegression(C=10, class_weight="balanced", max_iter=1000),
    )
    return classifier.fit(train.texts, train.targets).predict_log_proba(held_out.texts)
