"""One prompt under the logit lens."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme
from noir_lens.plots.curves import mark_layer, when

_CURVE_HEIGHT, _GAP, _ROW_HEIGHT, _FRAME_HEIGHT = 150, 86, 17, 190
_CHARACTERS_ACROSS = 100


def prompt_lens(
    name: str,
    probabilities: pd.DataFrame,
    layer: int | None,
    prompt: pd.Series,
    top_tokens: pd.DataFrame,
    top_probabilities: Float[np.ndarray, "layer pos"],
) -> go.Figure:
    """Each label's probability by layer, above a grid of the top token by layer and position.

    `prompt` holds the token at each position of the grid, and is indexed by position.
    """
    n_layers = len(probabilities)
    heights = [_CURVE_HEIGHT, max(_ROW_HEIGHT * n_layers, 150)]
    drawn = theme.figure(
        f"The answer {when(layer)}",
        f"The logit lens on {theme.escaped(name, 64)}, for one prompt.",
        panels=["The labels, at the last position", "The likeliest next token (· is a space)"],
        rows=2,
        height=sum(heights) + _GAP + _FRAME_HEIGHT,
        row_heights=heights,
        vertical_spacing=_GAP / (sum(heights) + _GAP),
    )
    for label, values in probabilities.items():
        drawn.add_scatter(y=values, name=f"Label: {theme.escaped(label, 20)}", mode="lines+markers")
    if layer is not None:
        mark_layer(drawn, layer, row=1, col=1)
    drawn.update_xaxes(theme.counting_axis("Layer", n_layers, 32), row=1)
    drawn.update_yaxes(title="P, among the labels", range=[-0.05, 1.05], row=1)

    room = max(_CHARACTERS_ACROSS // len(prompt), 4)
    drawn.add_heatmap(
        z=top_probabilities,
        text=top_tokens.map(theme.token, most=room).to_numpy(),
        customdata=top_tokens.map(theme.token, most=80).to_numpy(),
        texttemplate="%{text}",
        textfont={"color": theme.INK, "size": 11},
        hovertemplate="layer %{y}: %{customdata}, P = %{z:.3f}<extra></extra>",
        colorscale=theme.PALE,
        zmin=0,
        zmax=1,
        colorbar=theme.colour_bar(drawn, "Its probability", row=2),
        row=2,
        col=1,
    )
    ticks = [f"{theme.token(token, room)}<br>{position}" for position, token in prompt.items()]
    drawn.update_xaxes(theme.named_axis("The prompt's token and position", ticks), row=2)
    drawn.update_yaxes(theme.counting_axis("Layer", n_layers, 48), showgrid=False, row=2)
    return drawn.update_xaxes(tickangle=0, tickfont_size=11, row=2)
