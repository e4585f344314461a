"""How alike some models' fingerprints are: as a tree, as profiles, and as correlations."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from noir_lens.plots import theme
from noir_lens.plots.fingerprints import BANDS, DEPTH_AXIS, caution

# A profile's title, its unit, and the factor that brings it to that unit.
_PROFILES = {
    "influence": ("Influence of the heads", "% of the total", 100),
    "sensitivity": ("Sensitivity", "log ratio to the last layer", 1),
    "alignment": ("Alignment of the gradient", "cosine with the last layer", 1),
    "convergence": ("Convergence of the stream", "cosine with the last layer", 1),
    "progress": ("Decision seen by the lens", "% decided", 100),
    "commitment": ("Commitment", "% decided", 100),
    "lens": ("Logit lens", "AUROC", 1),
    "probe": ("Linear probe", "AUROC", 1),
    "leverage": ("Leverage for steering", "% of the total", 100),
    "attribution": ("Absolute attribution", "% of the total", 100),
    "gain": ("Gain over the bias control", "AUROC points", 100),
    "reads": ("Read by the relay", "% of the heads read", 100),
}
_ACROSS = 3


def tree(
    distances: pd.DataFrame, between_seeds: float, tasks: Sequence[str], mismatches: Sequence[str]
) -> go.Figure:
    """Groups of models join at the mean distance between their members."""
    from scipy.cluster.hierarchy import dendrogram, linkage
    from scipy.spatial.distance import squareform

    joins = linkage(squareform(distances, checks=False), "average", optimal_ordering=True)
    branches = dendrogram(joins, no_plot=True)
    drawn = theme.figure(
        "Which models are alike",
        caution(mismatches)
        or f"Fingerprints on {theme.escaped(', '.join(tasks), 60)}. Nearer models join sooner.",
        height=190 + 28 * len(distances),
    )
    for places, heights in zip(branches["icoord"], branches["dcoord"], strict=True):
        drawn.add_scatter(
            x=heights,
            y=(np.array(places) - 5) / 10,  # SciPy puts the leaves at 5, 15, 25 and so on
            mode="lines",
            line={"color": theme.BLUE, "width": 2},
            showlegend=False,
            hovertemplate=f"distance {max(heights):.2f}<extra></extra>",
        )
    if not np.isnan(between_seeds):
        shade = {"fillcolor": theme.faded(theme.INK, 0.15), "line_width": 0, "showlegend": True}
        drawn.add_vrect(0, between_seeds, name="Distance between seeds of one model", **shade)
    names = [theme.escaped(distances.index[leaf], 28) for leaf in branches["leaves"]]
    drawn.update_yaxes(theme.named_axis("", names), showgrid=False, autorange="reversed")
    return drawn.update_xaxes(title="Distance between fingerprints", rangemode="tozero")


def profiles(task: str, table: pd.DataFrame, mismatches: Sequence[str]) -> go.Figure:
    """From a table of `model`, `measure`, `depth`, `value`, `low` and `high`."""
    title = f"Profiles by relative depth on {theme.escaped(task)}"
    drawn, places = _grid(title, caution(mismatches) or BANDS, set(table["measure"]))
    for measure, place in places.items():
        _, unit, factor = _PROFILES[measure]
        lines = table[table["measure"] == measure].groupby("model", sort=False)
        for i, (model, line) in enumerate(lines):
            name, colour = theme.escaped(model, 26), theme.colour(i)
            value, low, high = factor * line[["value", "low", "high"]].to_numpy().T
            drawn.add_trace(theme.band(line["depth"], low, high, colour, legendgroup=name), **place)
            drawn.add_scatter(
                x=line["depth"],
                y=value,
                mode="lines",
                line={"color": colour, "dash": "solid" if i < len(theme.COLOURS) else "dot"},
                name=name,
                legendgroup=name,
                showlegend=measure == "lens",
                hovertemplate=f"depth %{{x:.2f}}: %{{y:.3g}} {unit}",
                **place,
            )
        drawn.update_yaxes(title=unit, **place)
    return drawn.update_xaxes(DEPTH_AXIS)


def correlations(
    task: str, matrices: Mapping[str, pd.DataFrame], mismatches: Sequence[str]
) -> go.Figure:
    """A matrix for each measure. Models go by number, and the first column names them."""
    models = next(iter(matrices.values())).index
    drawn, places = _grid(
        f"How alike the profiles are on {theme.escaped(task)}",
        caution(mismatches) or "Spearman's rank correlation over depth: 1 is the same order.",
        set(matrices),
    )
    pale = theme.DIVERGING[1:-1]  # so that dark numbers can be read on every cell
    scale = {"colorscale": pale, "zmin": -1, "zmax": 1, "showscale": False, "xgap": 1, "ygap": 1}
    for measure, place in places.items():
        values = matrices[measure].to_numpy()
        text = [["flat" if np.isnan(value) else f"{value:.2f}" for value in row] for row in values]
        cells = {"text": text, "texttemplate": "%{text}", "hoverinfo": "skip"}
        drawn.add_heatmap(z=np.nan_to_num(values), **scale, **cells, **place)
    numbers = [str(number) for number in range(1, len(models) + 1)]
    names = [f"{theme.escaped(name, 22)}  {n}" for n, name in zip(numbers, models, strict=True)]
    axis = theme.named_axis("", numbers) | {"showgrid": False, "showline": False, "ticks": ""}
    drawn.update_xaxes(axis).update_yaxes(axis, autorange="reversed")
    return drawn.update_yaxes(ticktext=names, col=1)


def _grid(
    title: str, subtitle: str, measures: set[str]
) -> tuple[go.Figure, dict[str, dict[str, int]]]:
    """A figure with a panel for each measure, and the place of each."""
    shown = [measure for measure in _PROFILES if measure in measures]
    places = {x: {"row": i // _ACROSS + 1, "col": i % _ACROSS + 1} for i, x in enumerate(shown)}
    rows = places[shown[-1]]["row"]
    drawn = theme.figure(
        title,
        subtitle,
        panels=[_PROFILES[measure][0] for measure in shown],
        rows=rows,
        cols=_ACROSS,
        height=170 + 230 * rows,
        horizontal_spacing=0.09,
        vertical_spacing=0.4 / rows,
    )
    return drawn, places
