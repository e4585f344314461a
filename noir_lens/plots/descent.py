"""The gradient method's steps, and the vectors that they end in."""

import pandas as pd
import plotly.graph_objects as go

from noir_lens.plots import theme


def descent(history: pd.DataFrame, sizes: pd.DataFrame) -> go.Figure:
    """Each `step`'s `log_loss` and `neutral_kl`, and each `layer`'s `relative_norm`."""
    drawn = theme.figure(
        "The gradient steps",
        "Each point is one small batch, before the step that learns from it.",
        panels=["Loss", "The vectors that were chosen"],
        reading="The loss should fall while the KL on neutral text stays low. The bars are the "
        "size of the vector that is added at each layer.",
    )
    for i, (first, steps) in enumerate(history.groupby("first_layer", sort=False)):
        for column, name, dash in (
            ("log_loss", "Train loss", "solid"),
            ("neutral_kl", "KL on neutral text", "dot"),
        ):
            line = {"color": theme.colour(i), "dash": dash, "width": 1.5}
            name = f"{name}, from layer {first}"
            drawn.add_scatter(x=steps["step"], y=steps[column], name=name, line=line, row=1, col=1)
    bars = {"marker_color": theme.GREY, "showlegend": False, "name": "Norm"}
    drawn.add_bar(x=sizes["layer"], y=100 * sizes["relative_norm"], **bars, row=1, col=2)
    drawn.update_traces(hovertemplate="step %{x}: %{y:.3g} nats", col=1)
    drawn.update_traces(hovertemplate="layer %{x}: %{y:.3g}% of the stream's norm", col=2)
    drawn.update_xaxes(title="Step", col=1).update_yaxes(title="Nats", rangemode="tozero", col=1)
    drawn.update_xaxes(title="Layer that the vector enters", tickformat="d", col=2)
    return drawn.update_yaxes(title="Norm (% of the stream's)", col=2)
