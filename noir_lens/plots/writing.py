"""Steering what a model writes: where a contrast lies, and the response to each dose."""

import textwrap

import pandas as pd
import plotly.graph_objects as go

from noir_lens.plots import theme

_LINE, _LINES = 110, 2  # of a sample text, in characters


def contrast_by_layer(table: pd.DataFrame) -> go.Figure:
    """`table` has the columns `layer`, `signal` and `chosen`."""
    drawn = theme.figure(
        "Where the two sides differ",
        "The part of the difference that repeats from text to text. Blue layers are steered.",
    )
    colours = [theme.BLUE if chosen else theme.GREY for chosen in table["chosen"]]
    drawn.add_bar(
        x=table["layer"],
        y=table["signal"],
        marker_color=colours,
        hovertemplate="layer %{x}: %{y:.3g} of the norm<extra></extra>",
    )
    drawn.update_xaxes(theme.counting_axis("Layer entered", int(table["layer"].max()) + 1))
    return drawn.update_yaxes(title="Share of the stream's norm")


def dose_response(table: pd.DataFrame, samples: pd.Series, effect: str, prompt: str) -> go.Figure:
    """A panel for each measure in a sweep's `table`, above the `samples` by scale of one prompt."""
    titles = {"effect": effect, "perplexity": "perplexity", "repetition": "repetition"}
    titles = {column: title for column, title in titles.items() if title}
    texts = samples.map(_wrapped)
    below = 35 + sum(48 if "<br>" in text else 30 for text in texts)
    drawn = theme.figure(
        "Dose and response",
        "The control adds random vectors with the same KL. Bars are standard errors.",
        panels=[title.capitalize() for title in titles.values()],
        rows=2,
        cols=len(titles),
        height=470 + below,
        row_heights=[230, below],
        vertical_spacing=70 / (300 + below),
        specs=[
            [{}] * len(titles),
            [{"type": "table", "colspan": len(titles)}, *[None] * (len(titles) - 1)],
        ],
    )
    for name, colour in (("random", theme.GREY), ("steering", theme.BLUE)):
        rows = table[table["vectors"].isin([name, "none"])]
        for col, column in enumerate(titles, 1):
            bars = {"array": rows["effect_error"], "thickness": 1} if column == "effect" else None
            style = {"line_color": colour, "legendgroup": name, "showlegend": col == 1}
            style["hovertemplate"] = f"scale %{{x:g}}: {column} %{{y:.3g}}"
            line = go.Scatter(x=rows["scale"], y=rows[column], error_y=bars, name=name, **style)
            drawn.add_trace(line, 1, col)
    look = {"align": "left", "fill_color": "white", "line_color": theme.GRID}
    header = {"values": ["Scale", f"After: {theme.escaped(prompt, 90)}"], **look}
    cells = {"values": [[f"{scale:g}" for scale in samples.index], texts], "height": 30, **look}
    drawn.add_trace(go.Table(header=header, cells=cells, columnwidth=[1, 6]), 2, 1)
    # A repetition of a percent or two should not look like a rise.
    reach = {"autorangeoptions_include": [0, 0.1]}
    return drawn.update_xaxes(title="Scale").update_yaxes(reach, row=1, col=len(titles))


def _wrapped(text: str) -> str:
    lines = textwrap.wrap(text, _LINE, max_lines=_LINES, placeholder="…")
    return "<br>".join(theme.escaped(line, _LINE) for line in lines)
