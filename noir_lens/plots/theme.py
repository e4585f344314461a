"""The look that all figures share. It is set on each figure, never as plotly's default."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from noir_lens.plots.text import height_of, wrapped

WIDTH = 830
"""In pixels: that of a README, and of an image made from a figure that sets no width."""
_NARROWEST = 460  # a notebook's output in a window of 900 pixels, beside the file browser

# Okabe and Ito's colours, which stay distinct under colour blindness, less their pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED, GREEN, _, ORANGE, SKY, _ = COLOURS
INK, GREY, GRID = "#222222", "#6B6B6B", "#E9E9E9"
SEQUENTIAL = ("#FFFFFF", "#A9D3EE", BLUE, "#02304D")
PALE = ("#FFFFFF", SKY)
"""For cells with text on them."""
DIVERGING = ("#7F3400", "#EE9A5A", "#FFFFFF", "#6FB1DC", "#033F66")
FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
FONT_SIZE = 12
"""No text sets a size of its own, so that all of it follows the figure's font."""

_AXIS = {
    "automargin": True,
    "gridcolor": GRID,
    "linecolor": GREY,
    "showline": True,
    "tickcolor": GREY,
    "ticklen": 4,
    "ticks": "outside",
    "title": {"standoff": 6},
    "zeroline": False,
}
_LAYOUT = {
    "colorway": COLOURS,
    "font": {"color": INK, "family": FONT, "size": FONT_SIZE},
    "hoverlabel": {"namelength": -1},
    "legend": {"orientation": "h", "x": 0.5, "xanchor": "center"}
    | {"y": 0.01, "yanchor": "bottom", "yref": "container"},
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "title": {"subtitle": {"font": {"color": GREY}}}
    | {"x": 0.015, "xanchor": "left", "y": 1, "yanchor": "top"},
    "xaxis": _AXIS | {"showgrid": False},
    "yaxis": _AXIS,
}
# Plotly reads tags and entities in any text, $...$ as TeX, and %{...} in templates.
_ENTITIES = {ord(character): f"&#{ord(character)};" for character in "&<>$%"}


def escaped(text: object, most: int = 40) -> str:
    """A user's text, on one line of at most `most` characters, that plotly shows as typed."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    return (shown if len(shown) <= most else f"{shown[: most - 1]}…").translate(_ENTITIES)


def token(text: str, most: int = 40) -> str:
    """A token, with a dot for each space. Part of a character, which has no glyph, is "[byte]"."""
    dotted = re.sub(r"^ | (?!\d/\d$)", "·", text)  # "é 1/2" is the first of a character's tokens
    return escaped(re.sub("\ufffd+", "[byte]", dotted), most)


def map_height(rows: int) -> int:
    """That of a figure which is one row of maps."""
    return 170 + int(np.clip(18 * rows, 170, 400))


def figure(
    title: str,
    subtitle: str = "",
    *,
    panels: Sequence[str] = (),
    rows: int = 1,
    height: int = 380,
    reading: str = "",
    **grid: Any,
) -> go.Figure:
    """An empty figure in the theme, with a subplot for each title in `panels`, row by row.

    It fills the width of its container. `reading` says how to read it, and is its caption in a
    page. `grid` goes to plotly's `make_subplots`. Put any text of a user's through `escaped` first.
    """
    grid.setdefault("cols", math.ceil(max(len(panels), 1) / rows))
    names = [wrapped(name, (_NARROWEST - 50) / grid["cols"], FONT_SIZE) for name in panels]
    drawn = make_subplots(rows=rows, subplot_titles=names, **grid)
    drawn.update_annotations(font={"size": None, "weight": "bold"}, yshift=3).update_layout(
        template={"layout": _LAYOUT},
        title={"text": title, "subtitle": {"text": subtitle}},
        meta={"reading": reading},
    )
    top = wrap_heading(drawn, _NARROWEST, FONT_SIZE) + FONT_SIZE
    top += max((height_of(name, FONT_SIZE) for name in names), default=0)
    unwrapped = 46 + 24 * bool(subtitle) + 24 * any(panels)  # what `height` allows for
    margin = {"l": 62, "r": 20, "t": top, "b": 52}
    return drawn.update_layout(height=round(height + top - unwrapped), margin=margin)


def wrap_heading(drawn: go.Figure, width: int, font: float) -> float:
    """Wrap the title and subtitle to a width, and return their height in pixels."""
    title, large = drawn.layout.title, 1.4 * font  # plotly's own multiple
    title.text = wrapped(title.text, width, large)
    title.subtitle.text = wrapped(title.subtitle.text, 1.05 * width, font)
    # Plotly sets a text of one line 0.7 of its size lower than the first line of a longer one.
    title.pad.t = font + 0.7 * large * ("<br>" in title.text)
    below = height_of(title.subtitle.text, font)
    return 1.3 * font + height_of(title.text, large) + (below and max(below, 2 * font))


class Look(NamedTuple):
    """How figures show a method. A row that has none is a control, and is grey."""

    title: str
    colour: str


Looks = Mapping[str, Look]


def row_colour(name: str, looks: Looks) -> str:
    return looks[name].colour if name in looks else GREY


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def faded(hex_colour: str, opacity: float = 0.15) -> str:
    return "rgba({}, {}, {}, {})".format(*hex_to_rgb(hex_colour), opacity)


def counting_axis(title: str, count: int, most_ticks: int = 8) -> dict[str, Any]:
    """Settings for an axis of layers or heads, 0 to `count` - 1, with ticks on whole numbers."""
    step = 2 ** max(0, math.ceil(math.log2(count / most_ticks)))
    return {"title": title, "range": [-0.5, count - 0.5], "tick0": 0, "dtick": step, "tickangle": 0}


def named_axis(title: str, names: Sequence[str]) -> dict[str, Any]:
    """Settings that name the places 0, 1, ...: plotly would merge equal names, or parse them."""
    return {"title": title, "tickvals": list(range(len(names))), "ticktext": list(names)}


def colour_bar(drawn: go.Figure, unit: str, *, row: int = 1, col: int = 1) -> dict[str, Any]:
    """Settings for a thin colour bar along a panel's right side."""
    panel = drawn.get_subplot(row, col)
    bottom, top = panel.yaxis.domain
    place = {"x": panel.xaxis.domain[1], "xpad": 6, "y": bottom, "yanchor": "bottom", "ypad": 0}
    size = {"len": top - bottom, "thickness": 10, "outlinewidth": 0}
    return place | size | {"title": {"text": unit, "side": "right"}}


def band(x: Any, low: Any, high: Any, hex_colour: str, **style: Any) -> go.Scatter:
    """The shaded interval around a line."""
    return go.Scatter(
        x=np.concatenate([x, np.flip(np.asarray(x))]),
        y=np.concatenate([high, np.flip(np.asarray(low))]),
        mode="none",
        fill="toself",
        fillcolor=faded(hex_colour),
        hoverinfo="skip",
        showlegend=False,
        **style,
    )


def add_head_map(
    drawn: go.Figure,
    values: Float[np.ndarray, "layer head"],
    unit: str,
    *,
    signed: bool = False,
    row: int = 1,
    col: int = 1,
    layers_across: bool = False,
    **style: Any,
) -> None:
    """Fill a panel with a map, layers down and heads across, and a colour bar. Zero is white.

    `layers_across` turns it, for a map that stands under a curve by layer.
    """
    panel, reach = drawn.get_subplot(row, col), float(np.abs(np.nan_to_num(values)).max()) or 1.0
    # With as many decimals as the other ticks, zero keeps the bar's title clear of them.
    decimals = max(0, 1 - math.floor(math.log10(reach)))
    layer, head = ("x", "y") if layers_across else ("y", "x")
    defaults = {
        "colorscale": DIVERGING if signed else SEQUENTIAL,
        "zmin": -reach if signed else 0,
        "zmax": reach,
        "colorbar": colour_bar(drawn, unit, row=row, col=col) | {"tickformat": f".{decimals}f"},
        "hovertemplate": f"layer %{{{layer}}}, head %{{{head}}}: %{{z:.3g}}<extra>{unit}</extra>",
    }
    drawn.add_trace(
        go.Heatmap(z=values.T if layers_across else values, **defaults | style), row, col
    )
    axes = {"x": panel.xaxis, "y": panel.yaxis}
    axes[layer].update(counting_axis("Layer", values.shape[0]), mirror=True, showgrid=False)
    axes[head].update(counting_axis("Head", values.shape[1], 6), mirror=True, showgrid=False)
    if not layers_across:
        panel.yaxis.range = panel.yaxis.range[::-1]


def outline_heads(drawn: go.Figure, heads: Sequence[tuple[int, int]], col: int) -> None:
    """Draw a box round each (layer, head) of a panel's map."""
    for layer, head in heads:
        corners = {"x0": head - 0.5, "x1": head + 0.5, "y0": layer - 0.5, "y1": layer + 0.5}
        drawn.add_shape(type="rect", **corners, line={"color": INK, "width": 2}, row=1, col=col)
