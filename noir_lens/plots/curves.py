"""Crystallization curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from noir_lens.plots import theme

_MOST_COLOURED_CLASSES = 6
_MOST_LAYERS_WITH_MARKERS = 32
_SHARE = {"range": [-0.02, 1.02]}


class _Panel(NamedTuple):
    title: str
    axis: dict[str, Any]
    lines: dict[str, str]
    """Each measure, and its name in the legend. The first is solid, and any second one dotted."""


_PANELS = {
    "decision": _Panel(
        "How much is decided",
        {"title": "Share of the final decision", "tickformat": ".0%", "rangemode": "tozero"},
        {"progress": "Seen by the lens", "commitment": "Carried by the stream (commitment)"},
    ),
    "probability": _Panel(
        "The right label's probability",
        {"title": "Probability among the labels", **_SHARE},
        {"probability": "Right label"},
    ),
    "centred": _Panel(
        "The same, without each layer's bias",
        {"title": "Probability among the labels"},
        {"centred_probability": "Right label"},
    ),
    "accuracy": _Panel(
        "Whether the lens is right",
        {"title": "Balanced accuracy", "tickformat": ".0%", **_SHARE},
        {"accuracy": "Accuracy", "centred_accuracy": "Accuracy without the bias"},
    ),
    "auroc": _Panel(
        "The lens and a linear probe",
        {"title": "AUROC (0.5 is chance)", **_SHARE},
        {"auroc": "AUROC of the lens", "probe_auroc": "AUROC of a linear probe"},
    ),
    "margin": _Panel(
        "The answer's lead over its rival", {"title": "Mean margin (logits)"}, {"margin": "Margin"}
    ),
    "answer": _Panel(
        "The answer's probability",
        {"title": "Mean probability", "rangemode": "tozero"},
        {"answer_probability": "Probability"},
    ),
    "rank": _Panel(
        "The answer's rank among all tokens",
        {"title": "Median rank", "type": "log", "autorange": "reversed", "dtick": 1},
        {"rank": "Rank"},
    ),
}


@dataclass(frozen=True)
class Curves:
    """One model's curves on one task."""

    name: str
    table: pd.DataFrame
    """Columns `measure`, `label` ("" for all classes), `layer`, `value`, `low` and `high`."""
    layer: int | None
    depths: tuple[float, float, float] | None
    """The crystallization depth, and the ends of its interval."""
    rightness: str

    @property
    def n_layers(self) -> int:
        return int(self.table["layer"].max()) + 1

    def line(self, measure: str, label: str = "") -> pd.DataFrame:
        return self.table[(self.table["measure"] == measure) & (self.table["label"] == label)]

    def place(self, depth: Any, relative: bool) -> Any:
        """Where a depth lies on the axis. Layer 0 is read after the first block has run."""
        return depth if relative else depth * self.n_layers - 1


def crystallization(several: Sequence[Curves], panels: Sequence[str], subject: str) -> go.Figure:
    """One model's curves, or several in a colour each. Unequal depths share a relative axis."""
    first, alone = several[0], len(several) == 1
    relative, rows = len({curves.n_layers for curves in several}) > 1, ceil(len(panels) / 3)
    note = first.rightness if alone else "Dashed lines mark where each one crystallizes."
    drawn = theme.figure(
        f"The decision {when(first.layer)}" if alone else "Where the decision crystallizes",
        f"{theme.escaped(subject, 70)}{'. ' * bool(subject)}Bands are 95% intervals.<br>{note}",
        panels=[_PANELS[panel].title for panel in panels] if panels[1:] else (),
        rows=rows,
        height=150 + 290 * rows + 20 * (len(several) // 2),
        horizontal_spacing=0.1,
    )
    for number, panel in enumerate(panels):
        row, col = divmod(number, ceil(len(panels) / rows))
        place = {"row": row + 1, "col": col + 1}
        for index, curves in enumerate(several):
            colour = theme.colour(index)
            for line, name, style in _styled(curves, _PANELS[panel], None if alone else colour):
                x = curves.place((line["layer"] + 1) / curves.n_layers, relative)
                _add_line(drawn, line.assign(x=x), name, style, place)
            if curves.depths:
                at, low, high = (curves.place(depth, relative) for depth in curves.depths)
                drawn.add_vline(at, line=_dashed(theme.INK if alone else colour), **place)
            if curves.depths and alone:
                shade = theme.faded(theme.INK, 0.07)
                drawn.add_vrect(low, high, fillcolor=shade, line_width=0, **place)
        drawn.update_yaxes(_PANELS[panel].axis, **place)
    if alone and first.depths:
        _name_line(drawn, "Half-way point", _dashed(theme.INK))
    elif not alone:
        for panel in panels:
            for measure, name in list(_PANELS[panel].lines.items())[1:]:
                if any(curves.line(measure)["value"].notna().any() for curves in several):
                    _name_line(drawn, name, {"color": theme.GREY, "dash": "dot"})
    depth = {"title": "Relative depth", "range": [0, 1.03], "dtick": 0.25}
    layers = theme.counting_axis("Layer", first.n_layers, 8 if panels[1:] else 16)
    return drawn.update_xaxes(depth if relative else layers)


def lens_fidelity(model: str, divergences: Mapping[str, Any]) -> go.Figure:
    """Each lens's KL divergence from the model's output, by layer."""
    drawn = theme.figure(
        "How well each lens forecasts the model's output",
        f"{theme.escaped(model, 60)}, on passages that were not fitted on. Lower is better.",
    )
    for name, values in divergences.items():
        hover = "layer %{x}: %{y:.3g} nats"
        drawn.add_scatter(y=values, name=name, mode="lines+markers", hovertemplate=hover)
        drawn.update_xaxes(theme.counting_axis("Layer", len(values), 16))
    return drawn.update_yaxes(title="KL divergence (nats)", rangemode="tozero")


def when(layer: int | None) -> str:
    return "never forms" if layer is None else f"crystallizes at layer {layer}"


def mark_layer(drawn: go.Figure, layer: int, **place: int) -> None:
    """Draw the crystallization layer, and name it in the legend."""
    drawn.add_vline(layer, line=_dashed(theme.INK), **place)
    _name_line(drawn, "Crystallization layer", _dashed(theme.INK))


def _styled(
    curves: Curves, panel: _Panel, colour: str | None
) -> list[tuple[pd.DataFrame, str, dict[str, str]]]:
    """A panel's lines, each with its name and style. Beside other models, all have one `colour`."""
    dashes = dict(zip(panel.lines, ("solid", "dot"), strict=False))
    if colour:
        layer = "no decision" if curves.layer is None else f"layer {curves.layer}"
        name = f"{theme.escaped(curves.name)} ({layer})"
        return [(curves.line(x), name, {"color": colour, "dash": dashes[x]}) for x in dashes]
    measure, labels = next(iter(panel.lines)), curves.table["label"].unique()
    if measure in ("probability", "centred_probability") and len(labels) <= _MOST_COLOURED_CLASSES:
        return [
            (curves.line(measure, x), f"Label: {theme.escaped(x, 20)}", {"color": theme.colour(i)})
            for i, x in enumerate(filter(None, labels), 2)
        ]
    return [
        (curves.line(x), name, {"color": theme.colour(i), "dash": dashes[x]})
        for i, (x, name) in enumerate(panel.lines.items())
    ]


def _add_line(
    drawn: go.Figure, line: pd.DataFrame, name: str, style: dict[str, str], place: dict[str, int]
) -> None:
    if line["value"].isna().all():
        return
    solid, measure = style.get("dash") != "dot", line["measure"].iloc[0].replace("_", " ")
    if solid:
        shade = theme.band(line["x"], line["low"], line["high"], style["color"], legendgroup=name)
        drawn.add_trace(shade, **place)
    drawn.add_scatter(
        x=line["x"],
        y=line["value"],
        customdata=line["layer"],
        hovertemplate=f"layer %{{customdata}}: {measure} %{{y:.3g}}",
        name=name,
        legendgroup=name,
        showlegend=all(trace.name != name for trace in drawn.data),
        mode="lines+markers" if solid and len(line) <= _MOST_LAYERS_WITH_MARKERS else "lines",
        line=style | {"width": 2},
        marker={"size": 5},
        **place,
    )


def _name_line(drawn: go.Figure, name: str, style: dict[str, Any]) -> None:
    drawn.add_scatter(x=[None], y=[None], mode="lines", line=style, name=name)


def _dashed(colour: str) -> dict[str, Any]:
    return {"color": colour, "dash": "dash", "width": 1.2}
