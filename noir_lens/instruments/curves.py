"""Readings by layer as curves to draw: their bootstrap intervals, and their names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from noir_lens import plots


def layer_interval(layers: Sequence[int | None], n_layers: int) -> tuple[int | None, int | None]:
    """The middle 95% of some bootstrap draws' layers, or any layer at all if there are none."""
    if not layers:
        return 0, None
    numbers = [n_layers if layer is None else layer for layer in layers]
    low, high = np.quantile(numbers, [0.025, 0.975], method="nearest").tolist()
    return (None if low == n_layers else low), (None if high == n_layers else high)


def line_table(measure: str, label: str, values: Float[np.ndarray, "draw layer"]) -> pd.DataFrame:
    """One curve. The first row of `values` is the curve itself, and the rest are draws."""
    low, high = np.quantile(values[1:], [0.025, 0.975], 0) if len(values) > 1 else (np.nan, np.nan)
    keys = {"measure": measure, "label": label, "layer": np.arange(values.shape[1])}
    return pd.DataFrame(keys | {"value": values[0], "low": low, "high": high})


def named_curves(every: Sequence[Any]) -> tuple[list[plots.Curves], str]:
    """Some chronometries' curves, each under a name of its own, and what they have in common."""
    shared, names = _names(every)
    curves = [
        plots.Curves(name, one.curves(), one.crystallization_layer, one.crystallization_interval)
        for name, one in zip(names if every[1:] else [shared], every, strict=True)
    ]
    return curves, shared


def _names(every: Sequence[Any]) -> tuple[str, list[str]]:
    """What some chronometries have in common, and a name for each from what they have not."""
    facts = pd.DataFrame({"model": [one.model for one in every]})
    facts["task"] = [one.task for one in every]
    if any(one.steered for one in every):
        facts["steered"] = ["steered" if one.steered else "unsteered" for one in every]
    differs = facts.nunique() > 1
    names = [", ".join(row) for row in facts.loc[:, differs].to_numpy()]
    if len(set(names)) < len(names):
        names = [f"{name} #{i}".strip() for i, name in enumerate(names, 1)]
    return ", ".join(facts.loc[0, ~differs]), names
