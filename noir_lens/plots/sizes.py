"""Laying a finished figure out again for a given width: a paper's column, its page, or a phone.

Plotly neither wraps text nor moves panels, so this estimates the room that each text needs.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, dist
from typing import Any

import numpy as np
import plotly.graph_objects as go

from noir_lens.core.messages import check_choice
from noir_lens.plots import theme
from noir_lens.plots.text import cut, height_of, width_of, wrapped

PIXELS_PER_INCH = 96
WIDTHS = {"column": 312, "page": 648}
"""In pixels: 3.25 and 6.75 inches."""
_PAPER_FONT = 7 * PIXELS_PER_INCH / 72
_AXIS_TITLE = 1.2  # plotly's own multiple of the font's size
_TIGHT = 1.15  # the least distance between ticks' names, likewise
_SIZE = """`size` is None to fill the window, or "column" or "page" for a paper: 3.25 or 6.75 inches
wide in 7-point type, with panels stacked and titles wrapped to fit."""


def sized(plot: Callable[..., Any]) -> Callable[..., Any]:
    """Give the keyword `size` to a function that returns a figure from `theme.figure`."""

    @functools.wraps(plot)
    def plot_at(*args: Any, size: str | None = None, **options: Any) -> Any:
        if size is not None:
            check_choice("size", size, WIDTHS)
        drawn = plot(*args, **options)
        return fitted(drawn, WIDTHS[size], _PAPER_FONT) if size else drawn

    own = inspect.signature(plot)
    size = inspect.signature(plot_at, follow_wrapped=False).parameters["size"]
    parameters = sorted([*own.parameters.values(), size], key=lambda one: one.kind)
    plot_at.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    plot_at.__doc__ = f"{inspect.getdoc(plot) or 'A plotly figure.'}\n\n{_SIZE}"
    return plot_at


@dataclass
class _Panel:
    x: Any
    y: Any
    height: float
    cells: list[Any]
    """Its heat maps."""
    titles: list[Any] = field(default_factory=list)
    bar: Any = None


def fitted(figure: go.Figure, width: int, font: float) -> go.Figure:
    """A copy of a figure from `theme.figure`, `width` pixels wide, in a font of `font` pixels."""
    drawn = go.Figure(figure)
    lines = _lines(_rows(drawn, font), width, font)
    lefts, rights, room = _across(lines, width, font)
    inner = width - lefts[0] - rights[-1]
    spans, edge = [], 0.0  # of each line, in pixels from the top of the first
    for line in lines:
        start = edge + max(_fit_titles(panel, room, inner, font) for panel in line)
        spans.append((start, start + line[0].height))
        edge = spans[-1][1] + max(_fit_axes(panel, room, font) for panel in line)
    tables = list(drawn.select_traces({"type": "table"}))
    for table in tables:
        spans.append((edge, edge := edge + _fit_table(table, inner, font)))
    top, bottom = spans[0][0], spans[-1][1]
    domains = (bottom - np.array(spans)[:, ::-1]) / (bottom - top)
    for line, ys in zip(lines, domains, strict=False):
        for col, panel in enumerate(line):
            left = sum(lefts[1 : col + 1]) + sum(rights[:col]) + col * room
            _move(panel, [left / inner, min((left + room) / inner, 1)], list(ys))
    for table, ys in zip(tables, domains[len(lines) :], strict=True):
        table.domain.y = list(ys)
    heading, legend = theme.wrap_heading(drawn, width, font), _fit_legend(drawn, width, font)
    margin = {"l": lefts[0], "r": rights[-1], "t": heading + top, "b": edge - bottom + legend}
    height = round(heading + edge + legend)
    return drawn.update_layout(width=width, height=height, margin=margin, font_size=font)


def _rows(drawn: go.Figure, font: float) -> list[list[_Panel]]:
    """The panels, row by row, each with the titles above it and the colour bar beside it."""
    layout, panels = drawn.layout, []
    inner = (layout.height - layout.margin.t - layout.margin.b) * font / theme.FONT_SIZE
    traces = [trace for trace in drawn.data if "xaxis" in trace]
    for x in drawn.select_xaxes(lambda axis: axis.anchor):
        y = layout[f"yaxis{x.anchor[1:]}"]
        own = [trace for trace in traces if (trace.xaxis or "x") == y.anchor]
        if own or not traces:
            cells = [trace for trace in own if trace.type == "heatmap"]
            panels.append(_Panel(x, y, inner * np.ptp(y.domain), cells))
    for note in drawn.select_annotations({"xref": "paper", "yref": "paper", "yanchor": "bottom"}):
        if under := [one for one in panels if np.isclose(one.y.domain[1], note.y)]:
            min(under, key=lambda one: abs(np.mean(one.x.domain) - note.x)).titles.append(note)
    for scale in [*drawn.select_traces({"type": "heatmap"}), *drawn.select_coloraxes()]:
        if scale.showscale is not False and (bar := scale.colorbar).thickness:
            corners = [dist((one.x.domain[1], one.y.domain[0]), (bar.x, bar.y)) for one in panels]
            panels[np.argmin(corners)].bar = bar
    tops = sorted({one.y.domain[1] for one in panels}, reverse=True)
    panels.sort(key=lambda one: one.x.domain)
    return [[one for one in panels if one.y.domain[1] == top] for top in tops]


def _lines(rows: list[list[_Panel]], width: int, font: float) -> list[list[_Panel]]:
    """The panels, in as few lines as leave each wide enough. Rows with titles stay whole."""
    panels = [panel for row in rows for panel in row]
    if any(note.xanchor == "left" for panel in panels for note in panel.titles):
        return rows
    y_title, most = panels[0].y.title.text, max(map(len, rows))
    shares_y = any(panel.y.showticklabels is False for panel in panels)
    for across in range(most, 0, -1):
        lines = [panels[i : i + across] for i in range(0, len(panels), across)]
        for i, panel in enumerate(panels if shares_y else ()):
            if panel.y.title.text in (None, y_title):
                panel.y.showticklabels = starts = i % across == 0
                panel.y.title.text = y_title if starts else None
        if (room := _across(lines, width, font)[2]) >= (8 if len(panels) > 3 else 11) * font:
            break
    x_title = next(filter(None, (panel.x.title.text for panel in panels)), None)
    for panel in panels:
        names = len(_names(panel.y))
        if across < most:
            panel.x.title.text = panel.x.title.text or x_title
            panel.height = min(panel.height, max(12, _TIGHT * names) * font)
        elif not (names or panel.cells):
            panel.height = min(panel.height, max(12 * font, 0.7 * room))
    return lines


def _across(lines: list[list[_Panel]], width: int, font: float) -> tuple[list, list, float]:
    """The pixels that each column needs to its left and right, and those left for each panel."""

    def title(of: Any, panel: _Panel) -> float:
        size = _AXIS_TITLE * font
        return height_of(wrapped(of.title.text, panel.height, size), size)

    def left(panel: _Panel) -> float:
        ticks = max(width_of(name, font) for name in _names(panel.y) or ["-0.00"]) + font
        return title(panel.y, panel) + ticks * (panel.y.showticklabels is not False) + font / 2

    def right(panel: _Panel) -> float:
        return font + (title(panel.bar, panel) + 5 * font if panel.bar else 0)

    columns = [[x[i] for x in lines if i < len(x)] for i in range(max(map(len, lines)))]
    lefts, rights = ([max(map(side, column)) for column in columns] for side in (left, right))
    return lefts, rights, max((width - sum(lefts) - sum(rights)) / len(columns), font)


def _fit_titles(panel: _Panel, room: float, whole: float, font: float) -> float:
    """Wrap the titles above a panel, and return their height."""
    for note in panel.titles:
        note.text = wrapped(note.text, (whole if note.xanchor == "left" else room) + font, font)
    return font + max((height_of(note.text, font) for note in panel.titles), default=0)


def _fit_axes(panel: _Panel, room: float, font: float) -> float:
    """Wrap the axes' titles, thin their ticks and cut the cells' text. Returns the room below."""
    x, size = panel.x, _AXIS_TITLE * font
    for owner, length in ((x, room + font), (panel.y, panel.height), (panel.bar, panel.height)):
        if owner and owner.title.text:
            owner.title.text = wrapped(owner.title.text, length, size)
    widest = max(width_of(name, font) for name in _names(x) or ["0.0"])
    places = max(len(_names(x)), np.ptp(x.range or 0) if panel.cells else 0)
    if x.ticktext and (x.tickangle or widest * places > room) and x.tickangle != 0:
        x.update(tickangle=-90, ticktext=[name.replace("<br>", " ") for name in x.ticktext])
    below = max((width_of if x.tickangle else height_of)(name, font) for name in _names(x) or "0")
    _thin(x, room / (_TIGHT * font if x.tickangle else widest + font * (not x.ticktext)))
    _thin(panel.y, max(panel.height / font / _TIGHT, len(_names(panel.y))))
    for cells in panel.cells:
        if cells.texttemplate and cells.text is not None:
            cell = room / max(places, np.shape(cells.text)[1])
            small = min(font, cell / 2.7)  # five characters fit
            cells.text = [[cut(text, cell, small) for text in row] for row in cells.text]
            cells.textfont.size = max(small, 1) if small < font else None
            cells.texttemplate = cells.texttemplate if small > 0.6 * font else None
    return below + height_of(x.title.text, size) + 1.5 * font


def _fit_table(table: Any, room: float, font: float) -> float:
    """Wrap a table whose last column is long texts, and return its height."""
    narrow, padding = 3 * font + 16, 16  # plotly pads a cell by 8 pixels on each side
    (*names, heading), (*columns, texts) = table.header.values, table.cells.values
    rest = room - narrow * len(names)
    heading, *texts = lines = [wrapped(text, rest - padding, font) for text in (heading, *texts)]
    table.header.values, table.cells.values = [*names, heading], [*columns, texts]
    table.columnwidth = [narrow] * len(names) + [rest]
    return sum(height_of(text or " ", font) + padding for text in lines)


def _names(axis: Any) -> list[str]:
    return list(next((x for x in (axis.ticktext, axis.categoryarray) if x is not None), ()))


def _thin(axis: Any, most: float) -> None:
    if axis.tickvals is not None:
        step = ceil(len(axis.tickvals) / most)
        axis.update(tickvals=axis.tickvals[::step], ticktext=_names(axis)[::step] or None)
    elif axis.dtick and axis.range:
        axis.dtick *= 2 ** max(0, ceil(np.log2(np.ptp(axis.range) / axis.dtick / most)))


def _move(panel: _Panel, xs: list[float], ys: list[float]) -> None:
    panel.x.domain, panel.y.domain = xs, ys
    for note in panel.titles:
        note.update(x=xs[0] if note.xanchor == "left" else np.mean(xs), y=ys[1])
    if panel.bar:
        panel.bar.update(x=xs[1], y=ys[0], len=ys[1] - ys[0])


def _fit_legend(drawn: go.Figure, width: int, font: float) -> float:
    """Put the legend under the figure, and return its height."""
    listed = [x for x in drawn.data if x.name and x.showlegend is not False and x.type != "heatmap"]
    drawn.layout.legend = {"traceorder": "normal"}
    if drawn.layout.showlegend is False or not listed:
        return 0
    for trace in listed:
        trace.name = wrapped(trace.name, width - 60, font)
    widths = [width_of(trace.name, font) + 45 for trace in listed]
    across = len(listed) if sum(widths) < width else max(width // max(widths), 1)
    tallest = max(height_of(trace.name, font) for trace in listed)
    return ceil(len(listed) / across) * (max(tallest, 16) + 3) + font
