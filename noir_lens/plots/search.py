"""Deep Noir's search: the layers that it ranks, the magnitudes that it tries, what it finds."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme

_PANELS_PER_ROW = 5
_PANEL_HEIGHT, _PANEL_GAP = 210, 60
_TRIAL = "balanced accuracy %{y:.1f}% at magnitude %{x:.3g}"


def layer_ranking(table: pd.DataFrame, top: int) -> go.Figure:
    """Each `layer`'s `score`, as its `lens_part` and `head_part`. The `top` few are numbered."""
    drawn = theme.figure(
        "Layer ranking",
        "Each part is scaled over the layers, then weighted.",
        reading="A tall bar marks a promising layer to steer, and the numbered ones were searched. "
        "The lens gap is how strongly the layer favours one label, and the adversarial-head "
        "strength how hard its attention heads push against the right one.",
    )
    for part, name in (("lens_part", "Lens gap"), ("head_part", "Adversarial-head strength")):
        hover = "layer %{x}: adds %{y:.2f} to the score"
        drawn.add_bar(x=table["layer"], y=table[part], name=name, hovertemplate=hover)
    for rank, row in enumerate(table.nlargest(top, "score").itertuples(), 1):
        drawn.add_annotation(text=f"#{rank}", x=row.layer, y=row.score, yshift=9, showarrow=False)
    drawn.update_xaxes(theme.counting_axis("Layer", len(table), 32))
    drawn.update_yaxes(title="Score (0 to 1)", range=[0, 1.08])
    return drawn.update_layout(barmode="stack", legend_traceorder="normal")


def magnitude_search(trials: pd.DataFrame) -> go.Figure:
    """Accuracy against magnitude, with a panel for each round and layer that was searched."""
    steered = trials[trials["layer"] >= 0]
    unsteered = 100 * trials["balanced_accuracy"].iloc[0]
    panels = dict(list(steered.groupby(["round", "layer"])))
    prefix = "Round {}, layer {}" if trials["round"].max() > 1 else "Layer {1}"
    cols = min(len(panels), _PANELS_PER_ROW) or 1
    rows = math.ceil(len(panels) / cols) or 1
    inner = rows * (_PANEL_HEIGHT + _PANEL_GAP) - _PANEL_GAP
    drawn = theme.figure(
        "The magnitude search",
        "Every trial, on the train examples. Solid lines go towards a class's mean and dotted "
        f"lines away. The grey line is unsteered, {unsteered:.1f}%.",
        reading="Each point is one steering that was tried: a vector made from a few heads of "
        "one layer, added at some strength (its magnitude). A star marks the one that was kept. "
        "These are the examples that it was fitted on, so they flatter it.",
        panels=[prefix.format(*key) for key in panels],
        rows=rows,
        cols=cols,
        height=inner + 180 + 20 * int(trials["chosen"].sum()),
        shared_yaxes="all",
        horizontal_spacing=0.02,
        vertical_spacing=_PANEL_GAP / inner,
    )
    counts = sorted(set(steered["n_heads"]))
    for i, panel in enumerate(panels.values()):
        place = {"row": i // cols + 1, "col": i % cols + 1}
        for (count, *_), line in panel.groupby(["n_heads", "sign", "label"], sort=False):
            drawn.add_trace(_trial_line(line, theme.colour(counts.index(count))), **place)
        for _, trial in panel[panel["chosen"]].iterrows():
            drawn.add_trace(_chosen_star(trial), **place)
        drawn.add_hline(unsteered, line={"color": theme.GREY, "width": 1}, **place)
    named: set[str] = set()
    for trace in drawn.data:
        trace.showlegend = trace.name not in named
        named.add(trace.name)
    ticks = [0.01, 0.1, 1, 10]
    drawn.update_xaxes(type="log", matches="x", tickvals=ticks, tickangle=0)
    middle = (len(panels) - 1) % cols // 2 + 1 if panels else 1
    drawn.update_xaxes(title="Magnitude (tenths of the stream's norm)", row=rows, col=middle)
    return drawn.update_yaxes(title="Balanced accuracy (%)", showticklabels=True, col=1)


def vectors(by_hook: Mapping[str, Float[np.ndarray, " d_model"]]) -> go.Figure:
    """The coordinates of each vector that a steering adds."""
    drawn = theme.figure(
        "What the steering adds to the residual stream",
        height=340,
        reading="The line is the added vector, number by number. A few spikes mean that it moves "
        "only a few coordinates of the model's internal state.",
    )
    for hook, vector in by_hook.items():
        drawn.add_scatter(y=vector, name=theme.escaped(hook), mode="lines", line_width=1)
    drawn.update_traces(hovertemplate="coordinate %{x}: adds %{y:.3g}")
    drawn.update_xaxes(title="Coordinate of the residual stream")
    return drawn.update_yaxes(title="Added (units of the stream)").update_layout(showlegend=True)


def _trial_line(line: pd.DataFrame, colour: str) -> go.Scatter:
    line, first = line.sort_values("magnitude"), line.iloc[0]
    name = "1 head" if first["n_heads"] == 1 else f"{first['n_heads']} heads"
    return go.Scatter(
        x=line["magnitude"],
        y=100 * line["balanced_accuracy"],
        name=name,
        legendgroup=name,
        legendrank=first["n_heads"],
        mode="lines+markers",
        line={"color": colour, "width": 1.3, "dash": "solid" if first["sign"] > 0 else "dot"},
        marker={"size": 4},
        hovertemplate=f"{_TRIAL}<extra>{_direction(first)}</extra>",
    )


def _chosen_star(trial: pd.Series) -> go.Scatter:
    return go.Scatter(
        x=[trial["magnitude"]],
        y=[100 * trial["balanced_accuracy"]],
        name=f"Chosen: {_direction(trial)}, magnitude {trial['magnitude']:.3g}",
        mode="markers",
        hovertemplate=f"{_TRIAL}<extra>chosen</extra>",
        marker={"symbol": "star", "size": 14, "color": theme.ORANGE}
        | {"line": {"color": theme.INK, "width": 1}},
    )


def _direction(trial: pd.Series) -> str:
    way = "towards" if trial["sign"] > 0 else "away from"
    return (
        f"heads {theme.escaped(list(trial['heads']), 24)} {way} {theme.escaped(trial['label'], 20)}"
    )
