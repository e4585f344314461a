"""Labelling new texts with a steered model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from noir_lens.core.messages import NoirLensError, listing
from noir_lens.model import as_network
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.shared_pass import measure_answers
from noir_lens.tasks.task import Task, checked_texts, prompts_for


def predict(
    model: Any,
    texts: Iterable[str] | Task,
    steering: Steering | HoldsSteering,
    *,
    class_shares: Mapping[str, float] | pd.Series | None = None,
    strict: bool = True,
) -> pd.DataFrame:
    """A row per text: the steered model's label, and a calibrated probability of each class.

    The probabilities take all classes to be equally common, unless `class_shares` says otherwise.
    """
    net, steering = as_network(model), steering_of(steering)
    steering.check_fits(net, strict)
    classes = steering.classes
    shares = dict.fromkeys(classes, 1.0) if class_shares is None else dict(class_shares)
    if set(shares) != set(classes) or not all(0 < share < np.inf for share in shares.values()):
        raise NoirLensError(f"Give a class share above 0 for each of {listing(classes)}.")
    texts = texts.texts if isinstance(texts, Task) else checked_texts(texts)
    prompts = prompts_for(model, steering.origin.format, texts)
    logits = measure_answers(net, prompts, [steering], None)["logits"][0]
    probabilities = softmax(logits / steering.temperature + np.log([shares[c] for c in classes]), 1)
    labels = [classes[i] for i in probabilities.argmax(1)]
    columns = {f"p_{label}": p for label, p in zip(classes, probabilities.T, strict=True)}
    return pd.DataFrame({"text": texts, "label": labels, **columns})
