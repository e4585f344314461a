"""Correction topologies and architecture fingerprints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme
from noir_lens.plots.curves import COMMITMENT, LENS

MOST_COLUMNS = 4
"""Of one model's tasks, how many are shown at once."""
_ACROSS = 3  # further columns go in a block below

Maps = Mapping[str, Float[np.ndarray, "layer head"]]

# A map's title, its unit, and the factor that brings it to that unit.
_MAPS = {
    "influence": ("Influence on the margin", "logits", 1),
    "leverage": ("Leverage for steering", "logits", 1),
    "attribution": ("Attribution (blue helps)", "logits", -1),
    "gain": ("Gain over the bias control", "AUROC points", 100),
    "reads": ("Read by the relay", "% of runs", 100),
}
_SIGNED = ("attribution", "gain")
# By the title of their axis. A figure shows the first pair that all its columns have.
_CURVES = {
    "Share decided": {"progress": LENS, "commitment": COMMITMENT},
    "AUROC": {"lens": "Logit lens", "probe": "Linear probe"},
}
_FAINT = 0.3
DEPTH_AXIS = {"title": "Relative depth", "range": [0, 1], "dtick": 0.5, "tickangle": 0}
BANDS = "Bands span the seeds and templates."
_FAINT_MAPS = "A faint map is not known to repeat across seeds."
_NOTES = f"{BANDS} {_FAINT_MAPS} The largest 1% of values saturate."


@dataclass(frozen=True)
class Column:
    """One model on one task."""

    title: str
    curves: pd.DataFrame
    """By `layer`, each curve with its `_low` and `_high`."""
    crystallization_depth: float | None
    maps: Maps
    unsteady: Sequence[str]


def topology(maps: Maps, unsteady: Sequence[str], name: str, control_auroc: float) -> go.Figure:
    """The maps, two to a row."""
    shown = [measure for measure in _MAPS if measure in maps]
    rows, each = ceil(len(shown) / 2), theme.map_height(len(maps[shown[0]])) - 70
    drawn = theme.figure(
        "Correction topology",
        f"{theme.escaped(name, 60)}. The bias control's AUROC is {control_auroc:.2f}. "
        + _FAINT_MAPS * bool(unsteady),
        panels=[_MAPS[measure][0] for measure in shown],
        rows=rows,
        height=60 + each * rows,
        shared_yaxes=True,
        horizontal_spacing=0.22,
        vertical_spacing=90 / (each * rows - 85),
    )
    for i, measure in enumerate(shown):
        _, unit, factor = _MAPS[measure]
        style: dict[str, Any] = {"signed": measure in _SIGNED, "row": i // 2 + 1, "col": i % 2 + 1}
        style["opacity"] = _FAINT if measure in unsteady else 1
        theme.add_head_map(drawn, factor * maps[measure], unit, **style)
    return drawn.update_yaxes(title=None, col=2)


def fingerprint(model: str, columns: Sequence[Column]) -> go.Figure:
    """A column for each of one model's tasks, by layer and head."""
    title = f"The fingerprint of {theme.escaped(model, 60)}"
    return _columns(title, _NOTES, columns, relative=False)


def side_by_side(task: str, columns: Sequence[Column], mismatches: Sequence[str]) -> go.Figure:
    """A column for each model. Head numbers mean nothing across models, so heads are sorted."""
    title = f"Architecture fingerprints on {theme.escaped(task)}"
    return _columns(title, caution(mismatches) or _NOTES, columns, relative=True)


def caution(mismatches: Sequence[str]) -> str:
    names = theme.escaped(", ".join(mismatches), 90)
    return f"<b>Made with different settings:</b> {names}." if mismatches else ""


def _columns(title: str, subtitle: str, columns: Sequence[Column], relative: bool) -> go.Figure:
    """The curves above the maps. The maps of a row share a colour scale."""
    maps = [measure for measure in _MAPS if all(measure in column.maps for column in columns)]
    maps = [x for x in maps if x != "attribution" or "influence" not in maps]
    unit, curves = next(
        pair for pair in _CURVES.items() if all(set(pair[1]) < set(x.curves) for x in columns)
    )
    count, tall = len(columns), 1 + len(maps)
    across = ceil(count / ceil(count / _ACROSS))
    blocks = [columns[start : start + across] for start in range(0, count, across)]
    titles, rows = [], tall * len(blocks)
    for block in blocks:
        titles += [f"<b>{theme.escaped(column.title, 32)}</b>" for column in block]
        titles += [""] * (tall * across - len(block))
    drawn = theme.figure(
        title,
        subtitle,
        panels=titles,
        rows=rows,
        cols=across,
        height=130 + 175 * rows,
        horizontal_spacing=0.04,
        vertical_spacing=0.42 / rows,
    )
    layers = theme.counting_axis("Layer", len(columns[0].curves), 8 if across < 3 else 4)
    axis = DEPTH_AXIS if relative else layers
    for top, block in zip(range(1, rows + 1, tall), blocks, strict=True):
        for col, column in enumerate(block, 1):
            _add_curves(drawn, column, curves, {"row": top, "col": col}, relative)
        drawn.update_yaxes(range=[-0.05, 1.05], title=unit, row=top)
        for row, measure in enumerate(maps, top + 1):
            # One outstanding head would otherwise leave every other model's map blank.
            sizes = np.abs(np.concatenate([column.maps[measure].ravel() for column in columns]))
            _add_maps(drawn, measure, block, row, float(np.quantile(sizes, 0.99)), relative)
            drawn.data[-1].showscale = top == 1
    drawn.update_xaxes(axis, title=None, tick0=0).update_xaxes(title=axis["title"], row=rows)
    for col in range(2, across + 1):
        drawn.update_yaxes(title=None, showticklabels=False, col=col)
    return drawn.update_layout(margin_b=84, legend_traceorder="normal")


def _add_curves(
    drawn: go.Figure, column: Column, names: Mapping[str, str], place: dict, relative: bool
) -> None:
    def add(name: str, **line: Any) -> None:
        legend = {"legendgroup": name, "showlegend": all(x.name != name for x in drawn.data)}
        drawn.add_scatter(name=name, mode="lines", **legend, **line, **place)

    curves, depth = column.curves, column.crystallization_depth
    x = (curves["layer"] + 1) / len(curves) if relative else curves["layer"]
    for (measure, name), colour, dash in zip(
        names.items(), theme.COLOURS, ("solid", "dot"), strict=False
    ):
        low, high = curves[f"{measure}_low"], curves[f"{measure}_high"]
        drawn.add_trace(theme.band(x, low, high, colour, legendgroup=name), **place)
        hover = {"hovertemplate": f"layer %{{customdata}}: {measure} %{{y:.2f}}"}
        line = {"color": colour, "dash": dash, "width": 2}
        add(name, x=x, y=curves[measure], customdata=curves["layer"], line=line, **hover)
    if depth is not None:
        # On the panel's very edge, half of the line would be cut off.
        at = min(depth, 0.995) if relative else depth * len(curves) - 1
        line = {"color": theme.INK, "dash": "dash", "width": 1.2}
        add("Half-way point (median)", x=[at, at], y=[0, 1.02], line=line, hoverinfo="skip")


def _add_maps(
    drawn: go.Figure, measure: str, block: Sequence[Column], row: int, reach: float, relative: bool
) -> None:
    (title, unit, factor), signed = _MAPS[measure], measure in _SIGNED
    reach = abs(factor) * reach or 1.0
    for col, column in enumerate(block, 1):
        values = factor * column.maps[measure]
        style: dict[str, Any] = {"zmin": -reach if signed else 0, "zmax": reach, "signed": signed}
        style |= {"showscale": False, "opacity": _FAINT if measure in column.unsteady else 1}
        if relative:
            order = np.argsort(np.abs(values) if measure == "attribution" else values, axis=1)
            values = np.take_along_axis(values, order, 1)
            style |= {"x0": 0.5 / len(values), "dx": 1 / len(values), "customdata": order.T}
            hover = f"depth %{{x:.2f}}, head %{{customdata}}: %{{z:.3g}} {unit}<extra></extra>"
            style["hovertemplate"] = hover
        theme.add_head_map(drawn, values, unit, layers_across=True, row=row, col=col, **style)
    if relative:
        drawn.update_yaxes(title="Heads, by rank", ticks="", showticklabels=False, row=row)
    top = drawn.get_subplot(row, 1).yaxis.domain[1]
    above = {"x": 0, "xanchor": "left", "y": top, "yanchor": "bottom"}
    drawn.add_annotation(text=title, showarrow=False, xref="paper", yref="paper", **above)
