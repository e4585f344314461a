"""One prompt under the logit lens."""

import html
import re
from math import ceil

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme
from noir_lens.plots.curves import mark_layer, when

_CURVE_HEIGHT, _GAP, _ROW_HEIGHT, _FRAME_HEIGHT = 150, 86, 17, 190
_ACROSS, _MOST_GRIDS, _CHARACTERS = 10, 8, 8


def prompt_lens(
    name: str,
    probabilities: pd.DataFrame,
    layer: int | None,
    prompt: pd.Series,
    top_tokens: pd.DataFrame,
    top_probabilities: Float[np.ndarray, "layer pos"],
) -> go.Figure:
    """Each label's probability by layer, above a grid of the top token by layer and position.

    `prompt` holds the token at each position of the grid, and is indexed by position. A long
    prompt goes on in further grids, and one of over 80 positions shows its tokens only on hover.
    """
    n_layers, across = len(probabilities), max(_ACROSS, ceil(len(prompt) / _MOST_GRIDS))
    parts = [slice(start, start + across) for start in range(0, len(prompt), across)]
    heights = [_CURVE_HEIGHT] + [max(_ROW_HEIGHT * n_layers, 100)] * len(parts)
    inner = sum(heights) + _GAP * len(parts)
    drawn = theme.figure(
        f"The answer {when(layer)}",
        f"The logit lens on {theme.escaped(name, 64)}, for one prompt. A dot stands for a space.",
        panels=["The labels, at the last position", "The likeliest next token and its probability"],
        rows=len(heights),
        height=inner + _FRAME_HEIGHT,
        row_heights=heights,
        vertical_spacing=_GAP / inner,
    )
    for label, values in probabilities.items():
        drawn.add_scatter(y=values, name=f"Label: {theme.escaped(label, 20)}", mode="lines+markers")
    drawn.update_traces(hovertemplate="layer %{x}: probability %{y:.3f}")
    if layer is not None:
        mark_layer(drawn, layer, row=1, col=1)
    drawn.update_xaxes(theme.counting_axis("Layer", n_layers, 16), row=1)
    drawn.update_yaxes(title="P, among the labels", range=[-0.05, 1.05], row=1)

    for row, part in enumerate(parts, 2):
        drawn.add_heatmap(
            z=top_probabilities[:, part],
            text=top_tokens.iloc[:, part].map(_cell).to_numpy(),
            customdata=top_tokens.iloc[:, part].map(theme.token, most=80).to_numpy(),
            texttemplate="%{text}" if across == _ACROSS else None,
            textfont={"color": theme.INK},
            hovertemplate="layer %{y}: %{customdata}, probability %{z:.3f}<extra></extra>",
            coloraxis="coloraxis",
            row=row,
            col=1,
        )
        ticks = [f"{theme.token(x, _CHARACTERS)}<br>{i}" for i, x in prompt.iloc[part].items()]
        step, end = ceil(across / _ACROSS), min(across, len(prompt)) - 0.5
        named = {"tickvals": list(range(0, len(ticks), step)), "ticktext": ticks[::step]}
        drawn.update_xaxes(named, range=[-0.5, end], autotickangles=[0, -45], row=row)
        drawn.update_yaxes(theme.counting_axis("Layer", n_layers, 48), showgrid=False, row=row)
    bar = theme.colour_bar(drawn, "", row=2)
    drawn.update_layout(coloraxis={"colorscale": theme.PALE, "cmin": 0, "cmax": 1, "colorbar": bar})
    return drawn.update_xaxes(title="The prompt's token and position", row=len(heights))


def _cell(token: str) -> str:
    """Escaped only where it must be: plotly shrinks all cells by the length of any entity."""
    safe = theme.token(token, _CHARACTERS)
    return safe if re.search(r"<.*>|\$.*\$|&.*;|%\{", token) else html.unescape(safe)
