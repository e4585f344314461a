"""Circuits: what patching each part does, and what heads attend to.

In every map, layers run down and heads or positions across, and blue helps the right answer.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme

_HELPS = "Helps the answer (logits)"
_MEASURES = {"effect": "Real patching", "attribution": "Attribution"}
_MOST_ROWS = 16
_MOST_TOKENS = 30  # as many as a narrow window holds across


def patching(
    table: pd.DataFrame, axes: Sequence[str], at: str, subtitle: str, tokens: Sequence[str] | None
) -> go.Figure:
    """Each `part`'s `effect` beside its `attribution`, signed so that a positive value helps."""
    what = {"heads": "each head", "mlps": "each MLP", "stream": "the stream"}
    title = f"How much {what.get(at, f'each head, through its {at},')} helps the answer"
    titles = (
        title if "layer" in axes else "How much these heads help the answer together",
        theme.escaped(subtitle, 120),
    )
    if tokens and "layer" in axes:
        return _by_position(table, titles, tokens)
    return _by_head(table, titles) if "head" in axes else _bars(table, titles, tokens)


def attention(
    patterns: Float[np.ndarray, "head query key"],
    names: Sequence[str],
    tokens: Sequence[str],
    model: str,
) -> go.Figure:
    """A panel for each head, with a row for each token that attends."""
    cols = min(len(names), 3, max(_MOST_TOKENS // len(tokens), 1))
    rows, side = math.ceil(len(names) / cols), min(680 // cols, 18 * len(tokens) + 60, 560)
    drawn = theme.figure(
        "What each head attends to",
        f"{theme.escaped(model, 64)}. Each row is a token, and shades the tokens that it reads.",
        panels=names,
        rows=rows,
        cols=cols,
        height=100 + rows * (side + 100),
        shared_yaxes=True,
        horizontal_spacing=0.03,
        vertical_spacing=110 / (rows * (side + 100)),
    )
    shown = [theme.token(token) for token in tokens]
    pairs = [[f"{query} reads {key}" for key in shown] for query in shown]
    for i, pattern in enumerate(patterns):
        drawn.add_heatmap(
            z=pattern,
            customdata=pairs,
            coloraxis="coloraxis",
            hovertemplate="%{customdata}: %{z:.2f}<extra></extra>",
            row=i // cols + 1,
            col=i % cols + 1,
        )
    bar = theme.colour_bar(drawn, "Attention", col=cols)
    drawn.update_layout(
        coloraxis={"colorscale": theme.SEQUENTIAL, "cmin": 0, "cmax": 1, "colorbar": bar}
    )
    drawn.update_xaxes(_token_axis(tokens), tickangle=-90, mirror=True)
    return drawn.update_yaxes(
        _token_axis(tokens, side // 13), autorange="reversed", showgrid=False, mirror=True
    )


def _by_head(table: pd.DataFrame, titles: tuple[str, str]) -> go.Figure:
    grids = {x: table.pivot(index="layer", columns="head", values=x).to_numpy() for x in _MEASURES}
    drawn = theme.figure(
        *titles,
        panels=[*_MEASURES.values(), "Compared"],
        height=theme.map_height(len(grids["effect"])),
        horizontal_spacing=0.07,
    )
    drawn.update_xaxes(domain=[0, 0.23], col=1).update_xaxes(domain=[0.25, 0.48], col=2)
    drawn.update_xaxes(domain=[0.78, 1], col=3)
    for annotation, middle in zip(drawn.layout.annotations, (0.115, 0.365, 0.89), strict=True):
        annotation.x = middle
    reach = _reach(table)
    for col, grid in enumerate(grids.values(), 1):
        theme.add_head_map(
            drawn, grid, _HELPS, signed=True, col=col, zmin=-reach, zmax=reach, showscale=col == 2
        )
    drawn.update_yaxes(title=None, showticklabels=False, col=2)
    drawn.data[1].colorbar.title = {"text": "logits", "side": "top"}

    line = {"mode": "lines", "line": {"color": theme.GRID}, "hoverinfo": "skip"}
    drawn.add_scatter(x=[-reach, reach], y=[-reach, reach], **line, row=1, col=3)
    named = table.index.isin([table["effect"].idxmin(), table["effect"].idxmax()])
    drawn.add_scatter(
        x=table["effect"],
        y=table["attribution"],
        text=table["part"].where(named, ""),
        customdata=table["part"],
        mode="markers+text",
        textposition=np.where(table["effect"] > 0, "middle left", "middle right"),
        marker={"color": theme.INK, "size": 5, "opacity": 0.7},
        hovertemplate="%{customdata}: %{x:.3g} patched, %{y:.3g} attributed<extra></extra>",
        row=1,
        col=3,
    )
    drawn.update_xaxes(title="Real (logits)", col=3).update_yaxes(title="Attribution", col=3)
    return drawn.update_layout(showlegend=False)


def _by_position(table: pd.DataFrame, titles: tuple[str, str], tokens: Sequence[str]) -> go.Figure:
    """A row for each layer, or for each of the heads with the largest effects."""
    parts = table["part"].unique()
    if "head" in table:
        parts = parts[
            np.isin(
                parts, table["effect"].abs().groupby(table["part"]).max().nlargest(_MOST_ROWS).index
            )
        ]
    stacked = 2 * len(tokens) > _MOST_TOKENS
    height = (1 + stacked) * (theme.map_height(len(parts)) - 70) + 120
    drawn = theme.figure(
        *titles,
        panels=list(_MEASURES.values()),
        rows=1 + stacked,
        height=height,
        shared_yaxes=True,
        horizontal_spacing=0.03,
        vertical_spacing=120 / (height - 120),
    )
    reach, shown = _reach(table), [theme.token(token) for token in tokens]
    places = [{"row": 1, "col": 1}, {"row": 1 + stacked, "col": 2 - stacked}]
    for place, measure in zip(places, _MEASURES, strict=True):
        drawn.add_heatmap(
            z=table.pivot(index="part", columns="position", values=measure).loc[parts].to_numpy(),
            customdata=[[f"{part} at {token}" for token in shown] for part in parts],
            coloraxis="coloraxis",
            hovertemplate="%{customdata}: %{z:.3g} logits<extra></extra>",
            **place,
        )
    scale = {"colorscale": theme.DIVERGING, "cmin": -reach, "cmax": reach}
    drawn.update_layout(coloraxis=scale | {"colorbar": theme.colour_bar(drawn, _HELPS, **place)})
    drawn.update_xaxes(_token_axis(tokens), tickangle=-90, mirror=True)
    rows = (
        theme.named_axis("Head", parts.tolist())
        if "head" in table
        else theme.counting_axis("Layer", len(parts), 16)
    )
    drawn.update_yaxes(rows, range=[len(parts) - 0.5, -0.5], showgrid=False, mirror=True)
    return drawn.update_yaxes(title=None, col=2)


def _bars(table: pd.DataFrame, titles: tuple[str, str], tokens: Sequence[str] | None) -> go.Figure:
    drawn = theme.figure(*titles, height=420)
    for measure, name in _MEASURES.items():
        errors = (
            {"array": 1.96 * table["error"], "color": theme.GREY} if measure == "effect" else None
        )
        hover = f"%{{x}}: %{{y:.3g}} logits<extra>{name}</extra>"
        drawn.add_bar(y=table[measure], name=name, error_y=errors, hovertemplate=hover)
    if tokens:
        drawn.update_xaxes(_token_axis(tokens), tickangle=-90)
    elif "layer" in table:
        drawn.update_xaxes(theme.counting_axis("Layer", len(table), 32))
    else:
        drawn.update_xaxes(theme.named_axis("", [theme.escaped(table["part"].iloc[0], 100)]))
    return drawn.update_yaxes(
        title=f"{_HELPS}, with 95% intervals", zeroline=True, zerolinecolor=theme.GREY
    )


def _token_axis(tokens: Sequence[str], most: int = _MOST_TOKENS) -> dict[str, object]:
    """Names every token if they fit, and else every few, counted back from the last."""
    places = list(range(len(tokens) - 1, -1, -math.ceil(len(tokens) / most)))
    names = [theme.token(tokens[place], 14) for place in places]
    return {"tickvals": places, "ticktext": names, "ticks": ""}


def _reach(table: pd.DataFrame) -> float:
    return float(table[list(_MEASURES)].abs().max().max()) or 1.0
