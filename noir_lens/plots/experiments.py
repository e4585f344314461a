"""Figures for the paper's experiments and for studies."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from noir_lens.core.messages import short_name
from noir_lens.plots.theme import (
    BLUE,
    GREEN,
    GREY,
    INK,
    RED,
    Looks,
    colour,
    escaped,
    figure,
    row_colour,
)

_GAIN = "Gain in held-out balanced accuracy (points)"
_INTERVAL = "Means, with 95% intervals where there are several runs"
_DASHES = ("dot", "dash", "dashdot", "longdash")


def gains(table: pd.DataFrame, looks: Looks) -> go.Figure:
    """Each `method`'s `gain`, from `low` to `high`."""
    drawn = figure("Gain over the unsteered model", _INTERVAL, height=150 + 30 * len(table))
    colours = [row_colour(method, looks) for method in table["method"]]
    names = table["method"].map(escaped)
    drawn.add_trace(_gain_points(table, names, colours, name="", showlegend=False))
    return _gain_axes(drawn, names)


def study_gains(table: pd.DataFrame, looks: Looks) -> go.Figure:
    """The same, with a line of the figure for each `model` and `task`."""
    pairs = zip(table["model"], table["task"], strict=True)
    names = pd.Series([f"{escaped(short_name(m))}, {escaped(t)}" for m, t in pairs], table.index)
    drawn = figure("Gain over the unsteered model", _INTERVAL, height=190 + 40 * names.nunique())
    for method, rows in table.groupby("method"):
        drawn.add_trace(
            _gain_points(rows, names[rows.index], row_colour(str(method), looks), name=method)
        )
    drawn.update_layout(scattermode="group", scattergap=0.4, margin_b=80)
    return _gain_axes(drawn, names)


def washout(table: pd.DataFrame) -> go.Figure:
    """The logit shift of each update's `size`, and the parts of its attenuation."""
    drawn = figure(
        "The steering vector as a weight update",
        "The rightmost update writes the whole vector" if table["share"].max() == 1 else "",
        panels=["Effect on the answer", "Attenuation against the whole vector"],
        height=420,
        horizontal_spacing=0.12,
    )
    lines = [
        (1, "weight_shift", "weight update", BLUE, "solid"),
        (1, "activation_shift", "activation of that size", RED, "dot"),
        (2, "by_size", "from its size", INK, "solid"),
        (2, "by_route", "from being in the weights", GREEN, "solid"),
        (2, "by_norm", "from normalising", colour(3), "dot"),
    ]
    for panel, column, name, shade, dash in lines:
        line = {"color": shade, "dash": dash}
        trace = go.Scatter(x=100 * table["size"], y=table[column], name=name, line=line)
        hover = f"update of %{{x:.3g}}%: %{{y:.3g}} {'logits' if panel == 1 else 'times weaker'}"
        drawn.add_trace(trace.update(mode="lines+markers", hovertemplate=hover), 1, panel)
    drawn.update_xaxes(title="Update (% of the weight's norm)", type="log", dtick=1)
    drawn.update_yaxes(type="log", dtick=1)
    drawn.update_yaxes(title="Shift of the margin (logits)", col=1)
    return drawn.update_yaxes(title="Times weaker", col=2).update_layout(margin_b=84)


def vulnerability(table: pd.DataFrame, looks: Looks) -> go.Figure:
    """V by `scale`, overall and in each `v_<class>` column; then accuracy against V."""
    drawn = figure(
        "Vulnerability to injected sentences",
        "V is the share of right answers that turn wrong. Larger markers: the chosen magnitude",
        panels=["By magnitude (thin lines: each class)", "Accuracy against V"],
        height=440,
        horizontal_spacing=0.11,
    )
    by_class = [column for column in table if column.startswith("v_")][: len(_DASHES)]
    front = table[table["pareto"]].sort_values("vulnerability")
    line = {"color": GREEN, "width": 7, "shape": "hv"}
    points = {"x": front["vulnerability"], "y": 100 * front["accuracy"], "opacity": 0.4}
    drawn.add_scatter(**points, line=line, marker_size=17, name="Pareto front", row=1, col=2)
    for method, rows in table.groupby("method", sort=False):
        shade = row_colour(str(method), looks)
        marker = {"color": shade, "size": np.where(rows["scale"] == 1, 12, 6), "opacity": 1}
        if method == "unsteered":
            marker |= {"size": 11, "symbol": "diamond"}
        style = {"marker": marker, "line_color": shade, "legendgroup": method, "name": method}
        overall = {"x": rows["scale"], "y": rows["vulnerability"], "mode": "lines+markers"}
        drawn.add_scatter(**overall, **style, row=1, col=1)
        for column, dash in zip(by_class if len(rows) > 1 else (), _DASHES, strict=False):
            name, line = f"{method}, {escaped(column[2:], 16)}", {"width": 1, "dash": dash}
            thin = {"mode": "lines", "line": line | {"color": shade}, "name": name}
            drawn.add_scatter(x=rows["scale"], y=rows[column], **thin, row=1, col=1)
        trade = {"x": rows["vulnerability"], "y": 100 * rows["accuracy"], "mode": "markers"}
        drawn.add_scatter(**trade, **style, showlegend=False, row=1, col=2)
    drawn.update_traces(hovertemplate="V = %{y:.2f} at %{x:g} times the magnitude", col=1)
    drawn.update_traces(hovertemplate="balanced accuracy %{y:.1f}% at V = %{x:.2f}", col=2)
    drawn.update_xaxes(title="Multiple of the chosen magnitude", col=1)
    drawn.update_yaxes(title="V", range=[-0.04, 1.04], col=1)
    drawn.update_xaxes(title="V", range=[-0.04, 1.04], col=2)
    drawn.update_yaxes(title="Held-out balanced accuracy (%)", col=2)
    return drawn.update_layout(margin_b=104)


def _gain_points(
    table: pd.DataFrame, names: pd.Series, colours: str | list[str], **style: object
) -> go.Scatter:
    margin = {"array": 100 * (table["high"] - table["gain"]), "color": GREY, "thickness": 1.2}
    marker = {"color": colours, "size": 9}
    points = {"x": 100 * table["gain"], "y": names, "orientation": "h", "mode": "markers"}
    hover = "%{y}: a gain of %{x:.1f} points"
    return go.Scatter(**points, marker=marker, error_x=margin, hovertemplate=hover, **style)


def _gain_axes(drawn: go.Figure, names: pd.Series) -> go.Figure:
    drawn.update_xaxes(title=_GAIN, zeroline=True, zerolinecolor=GREY)
    return drawn.update_yaxes(type="category", categoryarray=names.unique(), autorange="reversed")
