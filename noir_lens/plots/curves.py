"""Crystallization curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from noir_lens.plots import theme

_PANELS = ("Said: the logit lens", "With each layer's bias removed", "Decodable beside said")
_COLUMNS = {"probability": 1, "accuracy": 1, "centred_probability": 2, "centred_accuracy": 2}
_COLUMNS |= {"auroc": 3, "probe_auroc": 3}
_MOST_COLOURED_CLASSES = 6
_MOST_LAYERS_WITH_MARKERS = 16


@dataclass(frozen=True)
class Curves:
    """One model's curves on one task."""

    name: str
    table: pd.DataFrame
    """Columns `measure`, `label` ("" for all classes), `layer`, `value`, `low` and `high`."""
    layer: int | None
    interval: tuple[int | None, int | None]

    @property
    def n_layers(self) -> int:
        return int(self.table["layer"].max()) + 1

    def line(self, measure: str, label: str = "") -> pd.DataFrame:
        return self.table[(self.table["measure"] == measure) & (self.table["label"] == label)]


def crystallization(curves: Curves) -> go.Figure:
    """Each class's curve, raw and centred, then the lens's AUROC beside a linear probe's."""
    labels = [label for label in curves.table["label"].unique() if label]
    low, high = ("never" if end is None else end for end in curves.interval)
    spread = "" if low == high else f"; the crystallization layer's (shaded) is {low} to {high}"
    drawn = _panels(
        f"The decision {when(curves.layer)}",
        f"{theme.escaped(curves.name, 56)}. Bands are 95% intervals{spread}.",
        "P(right label), among the labels",
        legend_rows=1 + (3 < len(labels) <= _MOST_COLOURED_CLASSES),
    )
    drawn.update_yaxes(range=None, col=2)  # without its bias, a weak lens stays near chance
    for measure in ("probability", "centred_probability"):
        if len(labels) > _MOST_COLOURED_CLASSES:
            _add_line(drawn, curves.line(measure), theme.BLUE, f"Mean of {len(labels)} classes")
            continue
        for i, label in enumerate(labels):
            name = f"Label: {theme.escaped(label, 20)}"
            _add_line(drawn, curves.line(measure, label), theme.colour(i), name)
    _add_line(drawn, curves.line("auroc"), theme.INK, "Said (lens)", showlegend=True)
    probe = curves.line("probe_auroc")
    _add_line(drawn, probe, theme.GREY, "Decodable (linear probe)", "dot", showlegend=True)

    first, last = (curves.n_layers - 0.5 if end is None else end for end in curves.interval)
    if spread:
        drawn.add_vrect(first, last, fillcolor=theme.faded(theme.ORANGE, 0.1), line_width=0)
    if curves.layer is not None:
        mark_layer(drawn, curves.layer)
    return drawn.update_xaxes(theme.counting_axis("Layer", curves.n_layers))


def crystallization_side_by_side(several: Sequence[Curves], subtitle: str) -> go.Figure:
    """Accuracy and AUROC, in a colour for each. Unequal depths share a relative axis."""
    relative = len({curves.n_layers for curves in several}) > 1
    drawn = _panels(
        "Where the decision crystallizes",
        f"{theme.escaped(subtitle, 44)}{'. ' * bool(subtitle)}Dashed: the crystallization layer. "
        "Dotted: a linear probe. Bands are 95% intervals.",
        "Balanced accuracy (0 to 1)",
        legend_rows=(len(several) + 1) // 2,
    )
    for i, curves in enumerate(several):
        colour, layer = theme.colour(i), curves.layer
        # Layer 0 is read after the first block, so it is already 1 / n_layers deep.
        shift, scale = (1, curves.n_layers) if relative else (0, 1)
        name = f"{theme.escaped(curves.name)} ({'never' if layer is None else f'layer {layer}'})"
        for measure in ("accuracy", "centred_accuracy", "auroc", "probe_auroc"):
            line, dash = curves.line(measure), "dot" if measure == "probe_auroc" else "solid"
            line = line.assign(layer=(line["layer"] + shift) / scale)
            _add_line(drawn, line, colour, name, dash, shaded=dash == "solid")
        if layer is not None:
            drawn.add_vline((layer + shift) / scale, line=_marker_line(colour))
    if relative:
        return drawn.update_xaxes(title="Relative depth", range=[0, 1.03], dtick=0.25)
    return drawn.update_xaxes(theme.counting_axis("Layer", several[0].n_layers))


def completion_curves(several: Sequence[Curves], subtitle: str) -> go.Figure:
    """The answer's margin, probability and rank. Unequal depths share a relative axis."""
    relative, alone = len({curves.n_layers for curves in several}) > 1, len(several) == 1
    drawn = theme.figure(
        f"The decision {when(several[0].layer)}" if alone else "Where the decision crystallizes",
        f"{theme.escaped(subtitle, 44)}{'. ' * bool(subtitle)}The logit lens after each layer. "
        "Dashed: the crystallization layer. Bands are 95% intervals.",
        panels=["The answer's lead over its rival", "Its probability", "Its rank among all tokens"],
        height=380 + 20 * (len(several) // 2),
        horizontal_spacing=0.085,
    )
    for i, curves in enumerate(several):
        shift, scale = (1, curves.n_layers) if relative else (0, 1)
        for col, measure in enumerate(("margin", "probability", "rank"), 1):
            line = curves.line(measure)
            line = line.assign(layer=(line["layer"] + shift) / scale)
            _add_line(drawn, line, theme.colour(i), theme.escaped(curves.name), col=col)
        if curves.layer is not None:
            drawn.add_vline((curves.layer + shift) / scale, line=_marker_line(theme.colour(i)))
    drawn.update_yaxes(title="Mean margin (logits)", zeroline=True, zerolinecolor=theme.GREY, col=1)
    drawn.update_yaxes(title="Mean probability", rangemode="tozero", col=2)
    drawn.update_yaxes(title="Median rank", type="log", autorange="reversed", dtick=1, col=3)
    depth = {"title": "Relative depth", "range": [0, 1.03], "dtick": 0.25}
    drawn.update_xaxes(depth if relative else theme.counting_axis("Layer", several[0].n_layers))
    return drawn.update_layout(showlegend=not alone)


def when(layer: int | None) -> str:
    return "never crystallizes" if layer is None else f"crystallizes at layer {layer}"


def mark_layer(drawn: go.Figure, layer: int, **place: int) -> None:
    """Draw the crystallization layer, and name it in the legend."""
    line = _marker_line(theme.INK)
    drawn.add_vline(layer, line=line, **place)
    drawn.add_scatter(x=[None], y=[None], mode="lines", line=line, name="Crystallization layer")


def _marker_line(colour: str) -> dict[str, Any]:
    return {"color": colour, "dash": "dash", "width": 1.2}


def _panels(title: str, subtitle: str, measure: str, legend_rows: int) -> go.Figure:
    height = 380 + 20 * legend_rows
    drawn = theme.figure(title, subtitle, panels=_PANELS, height=height, horizontal_spacing=0.085)
    drawn.update_yaxes(title=measure, range=[-0.02, 1.02])
    return drawn.update_yaxes(title="AUROC (0.5 is chance)", col=3)


def _add_line(
    drawn: go.Figure,
    line: pd.DataFrame,
    colour: str,
    name: str,
    dash: str = "solid",
    *,
    shaded: bool = True,
    showlegend: bool = False,
    col: int | None = None,
) -> None:
    if line["value"].isna().all():
        return
    col = col or _COLUMNS[line["measure"].iloc[0]]
    if shaded:
        shade = theme.band(line["layer"], line["low"], line["high"], colour, legendgroup=name)
        drawn.add_trace(shade, 1, col)
    dots = dash == "solid" and len(line) <= _MOST_LAYERS_WITH_MARKERS
    drawn.add_scatter(
        x=line["layer"],
        y=line["value"],
        name=name,
        legendgroup=name,
        showlegend=showlegend or col == 1,
        mode="lines+markers" if dots else "lines",
        line={"color": colour, "dash": dash, "width": 2},
        marker={"size": 5},
        row=1,
        col=col,
    )
