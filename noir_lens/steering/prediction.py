"""Labelling new texts with a steered model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from noir_lens.core.messages import NoirLensError, listing
from noir_lens.model import as_network
from noir_lens.readers import load_rows
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.shared_pass import measure_answers, say_how_many_are_veiled
from noir_lens.tasks.prompts import PromptFormat
from noir_lens.tasks.task import Task, checked_texts, prompts_for


def predict(
    model: Any,
    texts: Iterable[Any] | Task,
    steering: Steering | HoldsSteering,
    *,
    text: str | int | None = None,
    class_shares: Mapping[str, float] | pd.Series | None = None,
    strict: bool = True,
) -> pd.DataFrame:
    """Each row as it was given, with the steered model's `label` and a `p_<label>` for each class.

    A row without a text gets no label, and a column whose name is taken becomes `input_<name>`.

    Args:
        model: A TransformerLens model.
        texts: A list, a Series, a DataFrame or a Task.
        steering: A steering or a discovery that was found on a labelled task.
        text: The column of texts. By default the columns are chosen as by `load_task`.
        class_shares: How common each class is. The probabilities are calibrated, and by default
            take all classes to be equally common.
        strict: False allows a steering that was found on other weights of the same shape.
    """
    steering = steering_of(steering)
    table, strings = _rows(texts, steering.origin.format, text)
    return label_rows(model, table, strings, steering, class_shares, strict)


def label_rows(
    model: Any,
    table: pd.DataFrame,
    texts: Sequence[str],
    steering: Steering,
    class_shares: Mapping[str, float] | pd.Series | None = None,
    strict: bool = True,
) -> pd.DataFrame:
    """`predict`, for a table whose texts have been picked out."""
    net = as_network(model)
    steering.check_fits(net, strict)
    steering.check_has_labels()
    classes = steering.classes
    shares = dict.fromkeys(classes, 1.0) if class_shares is None else dict(class_shares)
    if set(shares) != set(classes) or not all(0 < share < np.inf for share in shares.values()):
        raise NoirLensError(f"Give a class share above 0 for each of {listing(classes)}.")
    filled = [row for row, text in enumerate(texts) if text.strip()]
    probabilities = np.full((len(texts), len(classes)), np.nan)
    labels = np.full(len(texts), None)
    if filled:
        prompts = prompts_for(model, steering.origin.format, [texts[row] for row in filled])
        say_how_many_are_veiled(prompts, [steering])
        logits = measure_answers(net, prompts, [steering])["logits"][0]
        prior = np.log([shares[label] for label in classes])
        probabilities[filled] = softmax(logits / steering.temperature + prior, 1)
        labels[filled] = [classes[i] for i in probabilities[filled].argmax(1)]
    added = {"label": labels} | {f"p_{x}": p for x, p in zip(classes, probabilities.T, strict=True)}
    names: list[Any] = []
    for name in table.columns:
        while name in added or name in names:
            name = f"input_{name}"
        names.append(name)
    answers = pd.DataFrame(added, index=table.index)
    return pd.concat([table.set_axis(names, axis=1), answers], axis=1)


def _rows(
    given: Any, prompt_format: PromptFormat, text: str | int | None
) -> tuple[pd.DataFrame, Sequence[str]]:
    if isinstance(given, pd.DataFrame):
        return load_rows(given, prompt_format.template, text) if len(given) else (given, ())
    if isinstance(given, Task):
        return given.to_frame().drop(columns="label"), given.texts
    if isinstance(given, str):
        raise NoirLensError("Expected a list of texts, not one string; put it in a list.")
    rows = given if isinstance(given, pd.Series) else pd.Series(list(given), dtype=object)
    if len(rows) and all(isinstance(row, Mapping) for row in rows):
        return _rows(pd.DataFrame(rows.tolist(), index=rows.index), prompt_format, text)
    texts = checked_texts(rows.astype(object).fillna(""))
    return rows.infer_objects().to_frame("text"), texts
