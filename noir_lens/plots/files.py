"""Figures as files: HTML that needs no network, and images."""

import shutil
from html import escape
from pathlib import Path

import plotly.graph_objects as go

from noir_lens.core.messages import NoirLensError, first_line, import_extra
from noir_lens.core.storage import StrPath, write_atomically
from noir_lens.plots import theme

SUFFIXES = (".html", ".png", ".svg", ".pdf")
_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_PNG_SCALE = 2
_CONFIG = {
    "displaylogo": False,
    # Named one by one, since plotly's own choice has a button that uploads the figure.
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}
_STYLE = f"""
body {{ font: 15px/1.5 {theme.FONT}; color: {theme.INK}; background: white;
        max-width: {theme.WIDTH}px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
h1 {{ font-size: 1.6em; line-height: 1.2 }}
h2 {{ font-size: 1.2em; margin-top: 2em; border-bottom: 1px solid {theme.GRID} }}
figure {{ margin: 1.5em 0 }}
figure, .table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums;
         overflow-wrap: normal }}
th, td {{ padding: 0.3em 0.8em; text-align: right; border-bottom: 1px solid {theme.GRID} }}
th:first-child, td:first-child {{ text-align: left }}
.verdict {{ font-size: 1.1em; padding: 0.8em 1em; background: {theme.faded(theme.BLUE, 0.08)};
            border-left: 4px solid {theme.BLUE} }}
.note {{ color: {theme.GREY}; font-size: 13px }}
"""


def save_figure(figure: go.Figure, path: StrPath) -> Path:
    """Write a figure atomically, as its suffix says: self-contained HTML, PNG, SVG or PDF."""
    suffix = checked_suffix(path)
    if suffix == ".html":
        return write_atomically(path, html_page(Path(path).stem, html_figure(figure)))
    return write_atomically(path, _image(figure, suffix[1:]))


def checked_suffix(path: StrPath) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise NoirLensError(
            f"Cannot tell which format {path} should have; end it in one of {', '.join(SUFFIXES)}."
        )
    return suffix


def html_figure(figure: go.Figure) -> str:
    """A figure's markup, for the body of an `html_page`."""
    markup = figure.to_html(config=_CONFIG, include_plotlyjs=False, full_html=False)
    return f"<figure>{markup}</figure>"


def html_page(title: str, body: str) -> bytes:
    """A whole page around some markup, with plotly.js in it once."""
    from plotly.offline import get_plotlyjs

    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"<script>{get_plotlyjs()}</script></head>\n<body>\n{body}\n</body></html>\n"
    ).encode(errors="replace")


def _image(figure: go.Figure, image_format: str) -> bytes:
    kaleido = import_extra("kaleido", "images")
    browser = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if browser is None:
        raise NoirLensError(
            f"Writing {image_format.upper()} needs Chrome or Chromium, and neither is on the PATH; "
            "install one, or write .html."
        )
    options = {"format": image_format, "scale": _PNG_SCALE if image_format == "png" else 1}
    try:
        # Left on, MathJax would be fetched from the network.
        return kaleido.calc_fig_sync(figure, options, kopts={"path": browser, "mathjax": False})
    except Exception as error:  # kaleido's and the browser's errors share no base
        raise NoirLensError(
            f"{browser} could not draw the figure ({first_line(error)}); "
            "check that it starts, or write .html."
        ) from error
