"""How well the answers turn out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from noir_lens.core.messages import sentence
from noir_lens.plots import theme

CONTROL_TITLES = {
    "unsteered": "Unsteered",
    "bias": "Bias on the label logits",
    "random": "Random directions",
    "reader": "The relay's own probe",
    "probe": "Linear probe",
    "tf-idf": "TF-IDF, no model",
}
_MOST_LABELS_WITH_COUNTS = 20


def comparison(table: pd.DataFrame, chance: float, looks: theme.Looks) -> go.Figure:
    """Each `method`'s `balanced_accuracy`, between its `low` and `high`."""
    drawn = theme.figure(
        "Steering beside its controls",
        "On examples that nothing was fitted on, with 95% intervals. Controls are grey.",
        height=140 + 36 * len(table),
        reading="Each dot is a score, and its whiskers span the scores that other examples of the "
        "same kind might give. Look for a method that is clearly to the right of the controls.",
    )
    for place, row in enumerate(table.itertuples()):
        brought = row.method not in {*looks, *CONTROL_TITLES}
        colour = theme.INK if brought else theme.row_colour(row.method, looks)
        score, low, high = 100 * row.balanced_accuracy, 100 * row.low, 100 * row.high
        drawn.add_scatter(
            x=[score],
            y=[place],
            error_x={"array": [high - score], "arrayminus": [score - low], "color": colour},
            marker={"color": colour, "size": 10},
            mode="markers+text",
            text=[f"{score:.1f}"],
            textposition="top center",
            cliponaxis=False,
            hovertemplate=f"balanced accuracy {score:.1f}%<extra>{low:.1f} to {high:.1f}</extra>",
        )
    drawn.add_vline(100 * chance, line={"color": theme.GREY, "dash": "dot", "width": 1})
    drawn.add_annotation(text="chance", x=100 * chance, y=-0.9, xanchor="left", showarrow=False)
    lowest = 100 * min(chance, table["low"].min())
    drawn.update_xaxes(title="Balanced accuracy (%)", range=[lowest - 3, 101])
    names = [theme.escaped(row_title(row, looks), 28) for row in table["method"]]
    drawn.update_yaxes(theme.named_axis("", names), range=[len(table) - 0.5, -1.1])
    return drawn.update_layout(showlegend=False)


def row_title(row: str, looks: theme.Looks) -> str:
    """What figures and tables call a row of a comparison. A user's own name stays as typed."""
    return sentence(looks[row].title) if row in looks else CONTROL_TITLES.get(row, row)


def confusion(counts: pd.DataFrame) -> go.Figure:
    """Counts with a row for each true label and a column for each answer, shaded within rows."""
    n = len(counts)
    drawn = theme.figure(
        "The model's answers, by true label", height=240 + min(40 * n, 12 * n + 200)
    )
    drawn.add_heatmap(
        z=100 * counts.div(counts.sum(axis=1).clip(lower=1), axis=0).to_numpy(),
        text=counts.to_numpy(),
        texttemplate="%{text}" if n <= _MOST_LABELS_WITH_COUNTS else None,
        textfont={"color": theme.INK},
        hovertemplate="true label %{y}, answer %{x}: %{text} examples<extra></extra>",
        colorscale=theme.PALE,
        zmin=0,
        zmax=100,
        colorbar=theme.colour_bar(drawn, "% of the label's examples"),
    )
    names = [theme.escaped(label, 24) for label in counts.index]
    drawn.update_xaxes(theme.named_axis("Answer", names), mirror=True, autotickangles=[0, -45])
    drawn.update_yaxes(theme.named_axis("True label", names), mirror=True, showgrid=False)
    return drawn.update_yaxes(autorange="reversed")


def margin_spread(values: Float[np.ndarray, " example"]) -> go.Figure:
    """A histogram of some prompts' margins."""
    drawn = theme.figure("The answer's lead over its rival", "Above zero, the model is right.")
    drawn.add_histogram(x=values, hovertemplate="%{y} prompts at %{x} logits<extra></extra>")
    drawn.add_vline(0, line={"color": theme.GREY, "dash": "dot", "width": 1})
    return drawn.update_xaxes(title="Margin (logits)").update_yaxes(title="Prompts")


def margins(
    unsteered: Float[np.ndarray, " example"], labels: Sequence[str], texts: Sequence[str]
) -> Any:
    """A live figure of each example's margin, steered against unsteered. See `move_margins`."""
    drawn = theme.figure("")  # a widget would draw the title over the subtitle
    for label in sorted(set(labels)):
        rows = np.flatnonzero(np.array(labels) == label).tolist()
        drawn.add_scatter(
            x=unsteered[rows].tolist(),
            meta={"rows": rows},
            text=[theme.escaped(texts[row], 60) for row in rows],
            hovertemplate="%{text}<br>margin %{x:.2f} unsteered, %{y:.2f} steered",
            name=f"Label: {theme.escaped(label, 20)}",
            mode="markers",
            marker={"size": 8, "opacity": 0.75},
        )
    zero = {"zeroline": True, "zerolinecolor": theme.GREY, "rangemode": "tozero"}
    drawn.update_xaxes(zero, title="Unsteered margin (logits)").update_yaxes(
        zero, title="Steered margin (logits)"
    )
    live = go.FigureWidget(drawn)
    live._config = live._config | {"responsive": True}
    return live


def move_margins(drawn: Any, steered: Float[np.ndarray, " example"]) -> None:
    """Give a figure from `margins` new steered values, in one message to the browser."""
    drawn.plotly_restyle(
        {"y": [steered[list(trace.meta["rows"])].tolist() for trace in drawn.data]}
    )
    drawn._repr_mimebundle_()  # only this renews the state that a reloaded page is drawn from
