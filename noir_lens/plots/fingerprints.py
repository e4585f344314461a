"""Correction topologies and architecture fingerprints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme

MOST_COLUMNS = 4
"""How many fit across a page with their whole titles."""

Maps = Mapping[str, Float[np.ndarray, "layer head"]]

# A map's title, its unit, and the factor that brings it to that unit.
_MAPS = {
    "influence": ("Influence on the margin", "logits", 1),
    "leverage": ("Leverage for steering", "logits", 1),
    "attribution": ("Attribution", "logits", 1),
    "gain": ("Gain over the bias control", "AUROC points", 100),
    "reads": ("Read by the relay", "% of runs", 100),
}
_SIGNED = ("attribution", "gain")
# By the title of their axis. A figure shows the first pair that all its columns have.
_CURVES = {
    "Share decided": {"progress": "Seen by the lens", "commitment": "Commitment"},
    "AUROC": {"lens": "Logit lens", "probe": "Linear probe"},
}
_FAINT = 0.3
DEPTH_AXIS = {"title": "Relative depth", "range": [0, 1], "dtick": 0.25, "tickangle": 0}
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
    """The maps, one above the other."""
    shown = [measure for measure in _MAPS if measure in maps]
    drawn = theme.figure(
        "Correction topology",
        f"{theme.escaped(name, 60)}. The bias control's AUROC is {control_auroc:.2f}. "
        + _FAINT_MAPS * bool(unsteady),
        panels=[_MAPS[measure][0] for measure in shown],
        rows=len(shown),
        height=130 + 190 * len(shown),
        vertical_spacing=0.3 / len(shown),
    )
    for row, measure in enumerate(shown, 1):
        _, unit, factor = _MAPS[measure]
        style: dict[str, Any] = {"signed": measure in _SIGNED, "row": row, "layers_across": True}
        style["opacity"] = _FAINT if measure in unsteady else 1
        theme.add_head_map(drawn, factor * maps[measure], unit, **style)
    return drawn.update_xaxes(title=None).update_xaxes(title="Layer", row=len(shown))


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
    count, rows = len(columns), 1 + len(maps)
    room = max(100 // count - 3, 8)
    drawn = theme.figure(
        title,
        subtitle,
        panels=[f"<b>{theme.escaped(column.title, room)}</b>" for column in columns],
        rows=rows,
        cols=count,
        height=180 + 155 * rows,
        horizontal_spacing=0.11 / max(count, 3),
        vertical_spacing=0.3 / rows,
    )
    for col, column in enumerate(columns, 1):
        _add_curves(drawn, column, curves, col, relative)
    for row, measure in enumerate(maps, 2):
        _add_maps(drawn, measure, columns, row, relative)

    layers = theme.counting_axis("Layer", len(columns[0].curves), 8 if count < 3 else 4)
    axis = DEPTH_AXIS if relative else layers
    drawn.update_xaxes(axis, title=None, tick0=0).update_xaxes(title=axis["title"], row=rows)
    drawn.update_yaxes(title=None, showticklabels=False)
    drawn.update_yaxes(title="Heads, by rank" if relative else "Head", col=1)
    drawn.update_yaxes(showticklabels=not relative, col=1)
    drawn.update_yaxes(title=unit, showticklabels=True, row=1, col=1)
    drawn.update_yaxes(range=[-0.05, 1.05], row=1)
    return drawn.update_layout(margin_b=84)


def _add_curves(
    drawn: go.Figure, column: Column, names: Mapping[str, str], col: int, relative: bool
) -> None:
    curves, depth, place = column.curves, column.crystallization_depth, {"row": 1, "col": col}
    x = (curves["layer"] + 1) / len(curves) if relative else curves["layer"]
    for (measure, name), colour, dash in zip(
        names.items(), theme.COLOURS, ("solid", "dot"), strict=False
    ):
        low, high = curves[f"{measure}_low"], curves[f"{measure}_high"]
        drawn.add_trace(theme.band(x, low, high, colour, legendgroup=name), **place)
        legend = {"name": name, "legendgroup": name, "showlegend": col == 1}
        line = {"color": colour, "dash": dash, "width": 2}
        drawn.add_scatter(x=x, y=curves[measure], mode="lines", line=line, **legend, **place)
        drawn.data[-1].hovertemplate = f"{'depth' if relative else 'layer'} %{{x:.3g}}: %{{y:.2f}}"
    if depth is not None:
        name = "Crystallization (median)"
        drawn.add_scatter(
            # On the panel's very edge, half of the line would be cut off.
            x=[min(depth, 0.995) if relative else depth * len(curves) - 1] * 2,
            y=[0, 1.02],
            mode="lines",
            line={"color": theme.INK, "dash": "dash", "width": 1.2},
            name=name,
            legendgroup=name,
            showlegend=all(trace.name != name for trace in drawn.data),
            **place,
        )


def _add_maps(
    drawn: go.Figure, measure: str, columns: Sequence[Column], row: int, relative: bool
) -> None:
    (title, unit, factor), signed = _MAPS[measure], measure in _SIGNED
    maps = [column.maps[measure] for column in columns]
    # One outstanding head would otherwise leave every other model's map blank.
    sizes = np.abs(np.concatenate([values.ravel() for values in maps]))
    reach = factor * np.quantile(sizes, 0.99) or 1.0
    for col, values in enumerate(maps, 1):
        style: dict[str, Any] = {"zmin": -reach if signed else 0, "zmax": reach}
        style["showscale"] = col == len(maps)
        style["opacity"] = _FAINT if measure in columns[col - 1].unsteady else 1
        if relative:
            order = np.argsort(np.abs(values) if measure == "attribution" else values, axis=1)
            values = np.take_along_axis(values, order, 1)
            style |= {"x0": 0.5 / len(values), "dx": 1 / len(values), "customdata": order.T}
            style["hovertemplate"] = f"head %{{customdata}}: %{{z:.3g}} {unit}<extra></extra>"
        theme.add_head_map(
            drawn,
            factor * values,
            unit,
            signed=signed,
            layers_across=True,
            row=row,
            col=col,
            **style,
        )
    if relative:
        drawn.update_yaxes(ticks="", row=row)
    top = drawn.get_subplot(row, 1).yaxis.domain[1]
    above = {"x": 0, "xanchor": "left", "y": top, "yanchor": "bottom", "font_size": 13}
    drawn.add_annotation(text=title, showarrow=False, xref="paper", yref="paper", **above)
