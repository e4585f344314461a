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
"""How many fit across a page. A figure of more grows wider."""

Maps = Mapping[str, Float[np.ndarray, "layer head"]]

# A map's title, its unit, and the factor that brings it to that unit.
_MAPS = {
    "attribution": ("Attribution", "logits", 1),
    "gain": ("Gain over the bias control", "AUROC points", 100),
    "reads": ("Read by the relay", "% of runs", 100),
}
_PROFILES = {
    "lens": ("Said: the logit lens", "AUROC", 1),
    "probe": ("Decodable: a linear probe", "AUROC", 1),
    "attribution": ("Absolute attribution", "% of the model's total", 100),
    "gain": ("Gain over the bias control", "AUROC points, mean of heads", 100),
    "reads": ("Read by the relay", "% of the heads read", 100),
}
_PLACES = [{"row": row, "col": col} for row, col in ((1, 1), (1, 2), (2, 1), (2, 2), (2, 3))]
_CURVES = {
    "lens": ("Said (logit lens)", theme.BLUE, "solid"),
    "probe": ("Decodable (linear probe)", theme.GREY, "dot"),
}
_ROWS = 1 + len(_MAPS)
_DEPTH_AXIS = {"title": "Relative depth", "range": [0, 1], "dtick": 0.25, "tickangle": 0}
_BANDS = "Bands span the seeds and templates."
_NOTES = f"{_BANDS} Gains are cross-validated. The largest 1% of values saturate."


@dataclass(frozen=True)
class Column:
    """One model on one task."""

    title: str
    curves: pd.DataFrame
    """By `layer`: `lens` and `probe`, each with `_low` and `_high`."""
    crystallization_depth: float | None
    maps: Maps


def topology(maps: Maps, name: str, control_auroc: float) -> go.Figure:
    """The three maps, one above the other."""
    drawn = theme.figure(
        "Correction topology",
        f"{theme.escaped(name, 60)}. Gains are cross-validated; "
        f"the bias control's AUROC is {control_auroc:.2f}.",
        panels=[title for title, _, _ in _MAPS.values()],
        rows=len(_MAPS),
        height=700,
        vertical_spacing=0.1,
    )
    for row, (measure, (_, unit, factor)) in enumerate(_MAPS.items(), 1):
        theme.add_head_map(
            drawn,
            factor * maps[measure],
            unit,
            signed=measure != "reads",
            row=row,
            layers_across=True,
        )
    return drawn.update_xaxes(title=None).update_xaxes(title="Layer", row=len(_MAPS))


def fingerprint(model: str, columns: Sequence[Column]) -> go.Figure:
    """A column for each of one model's tasks, by layer and head."""
    title = f"The fingerprint of {theme.escaped(model, 60)}"
    return _columns(title, _NOTES, columns, relative=False)


def side_by_side(task: str, columns: Sequence[Column], mismatches: Sequence[str]) -> go.Figure:
    """A column for each model. Head numbers mean nothing across models, so heads are sorted."""
    title = f"Architecture fingerprints on {theme.escaped(task)}"
    return _columns(title, _caution(mismatches) or _NOTES, columns, relative=True)


def profiles(task: str, table: pd.DataFrame, mismatches: Sequence[str]) -> go.Figure:
    """From a table of `model`, `measure`, `depth`, `value`, `low` and `high`."""
    drawn = theme.figure(
        f"Profiles by relative depth on {theme.escaped(task)}",
        _caution(mismatches) or _BANDS,
        panels=[title for title, _, _ in _PROFILES.values()],
        **_five_panels(height=620, horizontal_spacing=0.09, vertical_spacing=0.2),
    )
    for place, (measure, (_, unit, factor)) in zip(_PLACES, _PROFILES.items(), strict=True):
        lines = table[table["measure"] == measure].groupby("model", sort=False)
        for i, (model, line) in enumerate(lines):
            name = theme.escaped(model, 26)
            value, low, high = factor * line[["value", "low", "high"]].to_numpy().T
            shade = theme.band(line["depth"], low, high, theme.colour(i), legendgroup=name)
            legend = {"name": name, "legendgroup": name, "showlegend": measure == "lens"}
            style = {"mode": "lines", "line": {"color": theme.colour(i), "width": 2}}
            drawn.add_trace(shade, **place)
            drawn.add_scatter(x=line["depth"], y=value, **style, **legend, **place)
        drawn.update_yaxes(title=unit, **place)
    beside = {"orientation": "v", "x": 0.73, "xanchor": "left"}
    beside |= {"y": 1, "yanchor": "top", "yref": "paper"}
    return drawn.update_xaxes(_DEPTH_AXIS).update_layout(legend=beside)


def correlations(
    task: str, matrices: Mapping[str, pd.DataFrame], mismatches: Sequence[str]
) -> go.Figure:
    """A matrix for each measure. Models go by letter, with a key."""
    models = list(next(iter(matrices.values())).index)
    letters = [chr(ord("A") + i) for i in range(len(models))]
    drawn = theme.figure(
        f"How alike the profiles are on {theme.escaped(task)}",
        _caution(mismatches)
        or "Spearman's rank correlation over relative depth: 1 is the same order.",
        panels=[title for title, _, _ in _PROFILES.values()],
        **_five_panels(height=540, horizontal_spacing=0.06, vertical_spacing=0.17),
    )
    pale = theme.DIVERGING[1:-1]  # so that dark numbers can be read on every cell
    scale = {"colorscale": pale, "zmin": -1, "zmax": 1, "showscale": False}
    for place, measure in zip(_PLACES, _PROFILES, strict=True):
        values = matrices[measure].to_numpy()
        text = [["flat" if np.isnan(value) else f"{value:.2f}" for value in row] for row in values]
        cells = {"text": text, "texttemplate": "%{text}", "hoverinfo": "skip", "xgap": 1, "ygap": 1}
        z = np.nan_to_num(values)
        drawn.add_heatmap(z=z, x=letters, y=letters, **scale, **cells, **place)
    key = [
        f"<b>{a}</b>  {theme.escaped(name, 28)}" for a, name in zip(letters, models, strict=True)
    ]
    corner = {"x": 0.71, "xanchor": "left", "y": 1, "yanchor": "top"}
    drawn.add_annotation(
        text="<br>".join(key), align="left", showarrow=False, xref="paper", yref="paper", **corner
    )
    bare = {"showgrid": False, "showline": False, "tickcolor": "white"}
    return drawn.update_xaxes(bare).update_yaxes(bare, autorange="reversed")


def _five_panels(**grid: Any) -> dict[str, Any]:
    """The curves above the maps, which leaves the top right for a key."""
    return {"rows": 2, "cols": 3, "specs": [[{}, {}, None], [{}, {}, {}]], **grid}


def _caution(mismatches: Sequence[str]) -> str:
    names = theme.escaped(", ".join(mismatches), 90)
    return f"<b>Made with different settings:</b> {names}." if mismatches else ""


def _columns(title: str, subtitle: str, columns: Sequence[Column], relative: bool) -> go.Figure:
    """The curves above the three maps. The maps of a row share a colour scale."""
    count = len(columns)
    room = 100 // min(count, MOST_COLUMNS) - 3
    drawn = theme.figure(
        title,
        subtitle,
        panels=[f"<b>{theme.escaped(column.title, room)}</b>" for column in columns],
        rows=_ROWS,
        cols=count,
        height=800,
        horizontal_spacing=0.11 / max(count, 3),
        vertical_spacing=0.075,
    )
    for col, column in enumerate(columns, 1):
        _add_curves(drawn, column, col, relative)
    for row, measure in enumerate(_MAPS, 2):
        _add_maps(drawn, measure, [column.maps[measure] for column in columns], row, relative)

    layers = theme.counting_axis("Layer", len(columns[0].curves), 8 if count < 3 else 4)
    axis = _DEPTH_AXIS if relative else layers
    drawn.update_xaxes(axis, title=None, tick0=0).update_xaxes(title=axis["title"], row=_ROWS)
    drawn.update_yaxes(title=None, showticklabels=False)
    drawn.update_yaxes(title="Heads, by rank" if relative else "Head", col=1)
    drawn.update_yaxes(showticklabels=not relative, col=1)
    drawn.update_yaxes(title="AUROC", showticklabels=True, row=1, col=1)
    lowest = min(column.curves[["lens_low", "probe_low"]].min(axis=None) for column in columns)
    drawn.update_yaxes(range=[min(lowest, 0.5) - 0.02, 1.02], row=1)
    width = theme.WIDTH * max(count, MOST_COLUMNS) // MOST_COLUMNS
    return drawn.update_layout(width=width, margin_b=84)


def _add_curves(drawn: go.Figure, column: Column, col: int, relative: bool) -> None:
    curves, depth, place = column.curves, column.crystallization_depth, {"row": 1, "col": col}
    x = (curves["layer"] + 1) / len(curves) if relative else curves["layer"]
    for measure, (name, colour, dash) in _CURVES.items():
        low, high = curves[f"{measure}_low"], curves[f"{measure}_high"]
        drawn.add_trace(theme.band(x, low, high, colour, legendgroup=name), **place)
        legend = {"name": name, "legendgroup": name, "showlegend": col == 1}
        line = {"color": colour, "dash": dash, "width": 2}
        drawn.add_scatter(x=x, y=curves[measure], mode="lines", line=line, **legend, **place)
    if depth is not None:
        name = "Crystallization (median)"
        drawn.add_scatter(
            # On the panel's very edge, half of the line would be cut off.
            x=[min(depth, 0.995) if relative else round(depth * len(curves)) - 1] * 2,
            y=[0, 1.02],
            mode="lines",
            line={"color": theme.INK, "dash": "dash", "width": 1.2},
            name=name,
            legendgroup=name,
            showlegend=all(trace.name != name for trace in drawn.data),
            **place,
        )


def _add_maps(
    drawn: go.Figure, measure: str, maps: Sequence[np.ndarray], row: int, relative: bool
) -> None:
    (title, unit, factor), signed = _MAPS[measure], measure != "reads"
    # One outstanding head would otherwise leave every other model's map blank.
    sizes = np.abs(np.concatenate([values.ravel() for values in maps]))
    reach = factor * (np.quantile(sizes, 0.99) if signed else 1.0) or 1.0
    for col, values in enumerate(maps, 1):
        style: dict[str, Any] = {"zmin": -reach if signed else 0, "zmax": reach}
        style["showscale"] = col == len(maps)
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
