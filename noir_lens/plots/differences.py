"""Two models of one shape, head by head."""

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.plots import theme

PerPart = Float[np.ndarray, "layer part"]


def differences(
    sizes: PerPart,
    means: PerPart,
    margins: Float[np.ndarray, "2 example"],
    models: tuple[str, str],
    task: str,
) -> go.Figure:
    """Two maps, whose last column is the MLP's, and each example's margin before and after."""
    before, after = (theme.escaped(model, 30) for model in models)
    drawn = theme.figure(
        "What has changed, and what that does to the answer",
        f"From {before} to {after}, on {theme.escaped(task, 24)}. Effects are first-order.",
        panels=["Size of the effect (logits)", "Mean effect (blue helps)", "Each example's margin"],
        rows=2,
        height=2 * theme.map_height(len(sizes)) - 30,
        horizontal_spacing=0.28,
        vertical_spacing=0.18,
    )
    mlp = sizes.shape[1] - 1
    ticks = list(range(0, mlp - mlp // 5, max(mlp // 3, 1)))
    names = [*(f"head {head}" for head in range(mlp)), "MLP"]
    parts = [[f"layer {layer}, {name}" for name in names] for layer in range(len(sizes))]
    for col, values in enumerate((sizes, means), 1):
        place = {"row": 1, "col": col}
        hover = "%{customdata}: %{z:.3g} logits<extra></extra>"
        theme.add_head_map(
            drawn,
            values,
            "",
            signed=values is means,
            col=col,
            customdata=parts,
            hovertemplate=hover,
        )
        drawn.update_xaxes(tickvals=[*ticks, mlp], ticktext=[*map(str, ticks), "MLP"], **place)
        drawn.add_vline(mlp - 0.5, line={"color": theme.GREY, "width": 1}, **place)
    ends = [margins.min(), margins.max()]
    diagonal = {"mode": "lines", "line_color": theme.GRID, "hoverinfo": "skip"}
    drawn.add_scatter(x=ends, y=ends, **diagonal, row=2, col=1)
    points = {"mode": "markers", "marker": {"color": theme.BLUE, "size": 5, "opacity": 0.6}}
    hover = "example %{pointNumber}: %{x:.2f} before, %{y:.2f} after<extra></extra>"
    drawn.add_scatter(x=margins[0], y=margins[1], hovertemplate=hover, **points, row=2, col=1)
    drawn.update_xaxes(title="Before (logits)", row=2).update_yaxes(title="After (logits)", row=2)
    return drawn.update_layout(showlegend=False)
