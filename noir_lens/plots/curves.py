"""Crystallization curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from noir_lens.plots import theme

_LABEL_COLOURS = (theme.GREEN, theme.COLOURS[3], theme.INK, "#8C510A", "#6A3D9A")
_PANEL_HEIGHT, _GAP = 230, 100
_MOST_LAYERS_WITH_MARKERS = 32
_SHARE = {"range": [-0.02, 1.02]}


class _Panel(NamedTuple):
    title: str
    axis: dict[str, Any]
    measure: str
    """What the lens reads, which is the solid line."""
    check: str | None = None
    """A second measure, from `_CHECKS`."""


_PANELS = {
    "decision": _Panel(
        "How much is decided",
        {"title": "Share of the final decision", "tickformat": ".0%", "rangemode": "tozero"},
        "progress",
        "commitment",
    ),
    "probability": _Panel(
        "The right label's probability", {"title": "Among the labels", **_SHARE}, "probability"
    ),
    "centred": _Panel(
        "That probability, without each layer's bias",
        {"title": "Among the labels"},
        "centred_probability",
    ),
    "accuracy": _Panel(
        "Whether the lens is right",
        {"title": "Balanced accuracy", "tickformat": ".0%", **_SHARE},
        "accuracy",
        "centred_accuracy",
    ),
    "auroc": _Panel(
        "The lens and a linear probe",
        {"title": "AUROC (0.5 is chance)", **_SHARE},
        "auroc",
        "probe_auroc",
    ),
    "margin": _Panel("The answer's lead over its rival", {"title": "Mean (logits)"}, "margin"),
    "answer": _Panel(
        "The answer's probability", {"title": "Mean", "rangemode": "tozero"}, "answer_probability"
    ),
    "rank": _Panel(
        "The answer's rank among all tokens",
        {"title": "Median", "type": "log", "autorange": "reversed", "dtick": 1},
        "rank",
    ),
}
LENS = "Read by the lens"
COMMITMENT = "Causal check (commitment)"
_CHECKS = {
    "commitment": (COMMITMENT, {"color": theme.RED, "dash": "dot"}),
    "centred_accuracy": ("Accuracy without the bias", {"color": theme.SKY, "dash": "dashdot"}),
    "probe_auroc": ("Linear probe", {"color": theme.ORANGE, "dash": "8px,3px"}),
}
_READING = (
    "The solid line is what can be read of the model's final decision after each layer: 0% is "
    "nothing, and 100% is all of it. The decision crystallizes where it passes a half. A dotted "
    "line checks this by swapping the model's state for another example's, and shows how much of "
    "the answer follows. Shading is a 95% interval."
)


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

    def line(self, measure: str | None, label: str = "") -> pd.DataFrame:
        return self.table[(self.table["measure"] == measure) & (self.table["label"] == label)]

    def place(self, depth: Any, relative: bool) -> Any:
        """Where a depth lies on the axis. Layer 0 is read after the first block has run."""
        return depth if relative else depth * self.n_layers - 1


def crystallization(several: Sequence[Curves], panels: Sequence[str], subject: str) -> go.Figure:
    """One model's curves, or several in a colour each. Unequal depths share a relative axis."""
    first, alone, cols = several[0], len(several) == 1, min(len(panels), 2)
    relative, rows = len({curves.n_layers for curves in several}) > 1, ceil(len(panels) / cols)
    plain = list(panels) == ["decision"]
    shown = "How much of the final decision is there after each layer" if plain else "By layer"
    note = first.rightness if alone else "Dashed lines mark where each is half-way."
    inner = rows * (_PANEL_HEIGHT + _GAP) - _GAP
    drawn = theme.figure(
        f"The decision {when(first.layer)}" if alone else "Where the decision crystallizes",
        f"{shown}{f' ({theme.escaped(subject, 70)})' * bool(subject)}, with 95% intervals. {note}",
        panels=[_PANELS[panel].title for panel in panels] if panels[1:] else (),
        rows=rows,
        height=inner + 190 + 20 * (len(several) + len(panels) // 2),
        reading=_READING * plain,
        horizontal_spacing=0.17,
        vertical_spacing=_GAP / inner,
    )
    for number, panel in enumerate(_PANELS[name] for name in panels):
        place = {"row": number // cols + 1, "col": number % cols + 1}
        for index, curves in enumerate(several):
            colour = theme.colour(index)
            for line, name, style in _styled(curves, panel, None if alone else colour):
                x = curves.place((line["layer"] + 1) / curves.n_layers, relative)
                _add_line(drawn, line.assign(x=x), name, style, place)
            if curves.depths:
                at, low, high = (curves.place(depth, relative) for depth in curves.depths)
                drawn.add_vline(at, line=_dashed(theme.INK if alone else colour), **place)
            if curves.depths and alone:
                shade = theme.faded(theme.INK, 0.07)
                drawn.add_vrect(low, high, fillcolor=shade, line_width=0, **place)
        drawn.update_yaxes(panel.axis, **place)
        if not alone and any(
            len(curves.line(panel.check).dropna(subset="value")) for curves in several
        ):
            name, style = _CHECKS[str(panel.check)]
            _name_line(drawn, name, style | {"color": theme.GREY})
    if alone and first.depths:
        _name_line(drawn, "Half-way point", _dashed(theme.INK))
        if plain:
            _name_sides(drawn, first, first.depths[0])
    depth = {"title": "Relative depth", "range": [0, 1.03], "dtick": 0.25}
    layers = theme.counting_axis("Layer", first.n_layers, 8 if panels[1:] else 16)
    drawn.update_layout(legend={"traceorder": "normal"})
    return drawn.update_xaxes(depth if relative else layers)


def lens_fidelity(model: str, divergences: Mapping[str, Any]) -> go.Figure:
    """Each lens's KL divergence from the model's output, by layer."""
    drawn = theme.figure(
        "How well each lens forecasts the model's output",
        f"{theme.escaped(model, 60)}, on passages that were not fitted on. Lower is better.",
    )
    for name, values in divergences.items():
        hover = "layer %{x}: KL divergence %{y:.3g} nats"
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
    lines = [(curves.line(panel.measure), LENS, {"color": theme.BLUE})]
    if panel.check:
        lines.append((curves.line(panel.check), *_CHECKS[panel.check]))
    if colour:
        layer = "no decision" if curves.layer is None else f"layer {curves.layer}"
        name = f"{theme.escaped(curves.name)} ({layer})"
        return [(line, name, style | {"color": colour}) for line, _, style in lines]
    measure, labels = panel.measure, curves.table["label"].unique()
    if measure in ("probability", "centred_probability") and len(labels) <= len(_LABEL_COLOURS) + 1:
        return [
            (curves.line(measure, label), f"Label: {theme.escaped(label, 20)}", {"color": shade})
            for label, shade in zip(filter(None, labels), _LABEL_COLOURS, strict=False)
        ]
    return lines


def _name_sides(drawn: go.Figure, curves: Curves, depth: float) -> None:
    """Write what lies to each side of the half-way point, where the curve leaves room."""
    at = {"x": curves.place(depth, False), "yref": "y domain", "showarrow": False, "borderpad": 4}
    before = depth - 0.5 / curves.n_layers  # the share of the axis
    sides = (("undecided", before, 1, "right"), ("decided", 1 - before, 0, "left"))
    for text, room, y, side in sides:
        if room > len(text) / 40:  # about as many letters as a column holds
            drawn.add_annotation(**at, text=f"<i>{text}</i>", y=y, xanchor=side)


def _add_line(
    drawn: go.Figure, line: pd.DataFrame, name: str, style: dict[str, str], place: dict[str, int]
) -> None:
    if line["value"].isna().all():
        return
    solid, measure = "dash" not in style, line["measure"].iloc[0].replace("_", " ")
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
        cliponaxis=False,
        **place,
    )


def _name_line(drawn: go.Figure, name: str, style: dict[str, Any]) -> None:
    drawn.add_scatter(x=[None], y=[None], mode="lines", line=style, name=name, legendrank=2000)


def _dashed(colour: str) -> dict[str, Any]:
    return {"color": colour, "dash": "dash", "width": 1.2}
