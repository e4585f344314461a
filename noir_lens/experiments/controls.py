"""What a steering has to beat. Every control is fitted on the same train examples."""

from collections.abc import Sequence

import numpy as np
import torch

from noir_lens.core import stats
from noir_lens.core.ridge import Standardiser, fit_ridge
from noir_lens.core.sampling import seeded
from noir_lens.engine import Trace
from noir_lens.engine.recording import Recording
from noir_lens.experiments.protocol import Readout
from noir_lens.steering.base import Steering
from noir_lens.steering.constant import ConstantSteering, constant_steering
from noir_lens.tasks.examples import Examples


def label_bias(recording: Recording) -> Readout:
    """The model's label logits, less their mean over the train examples."""
    lens, objective = recording.net.logits, recording.prompts.objective

    @torch.no_grad()
    def own(trace: Trace) -> np.ndarray:
        return objective.read(lens, trace.resid[:, -1]).double().numpy()

    bias = stats.mean_logits(own(recording.trace), recording.task.targets)
    return lambda _texts, trace: own(trace) - bias


def random_directions(
    steerings: Sequence[Steering], recording: Recording, pairs: int
) -> list[Steering]:
    """Vectors that point anywhere, each with both signs, as large as the first constant steering.

    If no constant steering changes anything, they have the place and typical size of another.
    """
    like = min(
        steerings, key=lambda one: (not one.relative_norm, not isinstance(one, ConstantSteering))
    )
    norms = {like.entry_layer: like.relative_norm * recording.stream_norm(like.entry_layer)}
    if isinstance(like, ConstantSteering):
        norms = {layer: float(vector.norm()) for layer, vector in like.vectors.items()}
    rng, draws = seeded(recording.seed), []
    for _ in range(pairs):
        noise = torch.from_numpy(rng.standard_normal((len(norms), recording.net.d_model))).float()
        vectors = {
            layer: x * norms[layer] / x.norm() for layer, x in zip(norms, noise, strict=True)
        }
        one = constant_steering(
            recording, vectors, "all" if like.keep.everywhere else "answer", "random"
        )
        draws += [one, one.scaled(-1)]
    return draws


def linear_probe(recording: Recording) -> Readout:
    """A probe on the stream at the answer position, at the layer of least leave-one-out error."""
    task, streams = recording.task, recording.trace.resid.unbind(1)
    standardisers = [Standardiser.of(stream) for stream in streams]
    ridges = [
        fit_ridge(standardise(stream), task.targets, len(task.classes))
        for standardise, stream in zip(standardisers, streams, strict=True)
    ]
    layer = int(np.argmin([ridge.error for ridge in ridges]))
    ridge, standardise = ridges[layer], standardisers[layer]

    def scores(_texts: Sequence[str], trace: Trace) -> np.ndarray:
        return ridge.scores(standardise(trace.resid[:, layer])).numpy()

    return scores


def tfidf(train: Examples) -> Readout:
    """What needs no model at all: logistic regression on character n-grams within words."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    classifier = make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
        LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000),
    ).fit(train.texts, train.targets)
    return lambda texts, _trace: classifier.predict_log_proba(texts)
