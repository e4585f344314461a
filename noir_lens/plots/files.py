"""Figures as files: HTML that needs no network, and images."""

import json
import struct
import zlib
from contextlib import suppress
from html import escape
from pathlib import Path

import plotly.graph_objects as go

from noir_lens.core.messages import NoirLensError, first_line, import_extra
from noir_lens.core.storage import StrPath, write_atomically
from noir_lens.plots import theme
from noir_lens.plots.sizes import PIXELS_PER_INCH, WIDTHS, fitted

SUFFIXES = (".html", ".png", ".svg", ".pdf")
_SCREEN_DPI, _PAPER_DPI = 192, 600
_PHONE_WIDTH, _PHONE_FONT = 350, 11
_CONFIG = {
    "displaylogo": False,
    "responsive": True,
    # Named one by one, since plotly's own choice has a button that uploads the figure.
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}
# Where a finger scrolls the page, dragging must not zoom.
_SCRIPT = f"""
const narrow = matchMedia("(max-width: 700px)"), touch = matchMedia("(pointer: coarse)");
function draw(wide, phone = wide) {{
  const place = document.currentScript.previousElementSibling, config = {json.dumps(_CONFIG)};
  const show = () => {{
    const figure = structuredClone(narrow.matches ? phone : wide);
    if (narrow.matches || touch.matches) figure.layout.dragmode = false;
    place.style.height = `${{figure.layout.height ?? 450}}px`;
    Plotly.newPlot(place, {{...figure, config}});
  }};
  narrow.addEventListener("change", show);
  show();
}}"""
_NO_SCRIPTS = (
    '<noscript><p class="verdict">This figure needs JavaScript. In JupyterLab, press "Trust HTML" '
    "above the page, or open the file in a browser.</p></noscript>"
)
_STYLE = f"""
body {{ font: 15px/1.5 {theme.FONT}; color: {theme.INK}; background: white;
        max-width: {theme.WIDTH}px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }}
h1 {{ font-size: 1.6em; line-height: 1.2 }}
h2 {{ font-size: 1.2em; margin-top: 2em; border-bottom: 1px solid {theme.GRID} }}
figure {{ margin: 1.5em 0 }}
pre {{ padding: 0.8em 1em; background: #F5F5F5; white-space: pre-wrap; font-size: 13px }}
dt {{ font-weight: bold }}
dd {{ margin: 0 0 0.5em 1em }}
figure, .table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums;
         overflow-wrap: normal }}
th, td {{ padding: 0.3em 0.8em; text-align: right; border-bottom: 1px solid {theme.GRID} }}
th:first-child, td:first-child {{ text-align: left }}
.verdict {{ font-size: 1.1em; padding: 0.8em 1em; background: {theme.faded(theme.BLUE, 0.08)};
            border-left: 4px solid {theme.BLUE} }}
.note {{ color: {theme.GREY}; font-size: 13px }}
@media (max-width: 700px) {{ table {{ font-size: 10px }} th, td {{ padding: 0.3em 0.25em }} }}
"""


def save_figure(figure: go.Figure, path: StrPath) -> Path:
    """Write a `figure` atomically, and return its `path`.

    The suffix chooses the format: self-contained HTML, PNG, SVG or PDF. An image of a figure that
    was drawn with `size=` has that size on paper, and any other is 830 pixels wide.
    """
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
    """A figure's markup and caption, for the body of an `html_page`."""
    layout, versions = figure.layout, [figure]
    reading = layout.meta.get("reading") if isinstance(layout.meta, dict) else None
    if reading is not None and layout.height and not layout.width:  # as `theme.figure` made it
        with suppress(TypeError, ValueError, AttributeError):  # the user has changed its axes
            versions.append(fitted(figure, _PHONE_WIDTH, _PHONE_FONT).update_layout(width=None))
    script = f"<script>draw({', '.join(version.to_json() for version in versions)})</script>"
    caption = f'<figcaption class="note">{escape(reading)}</figcaption>' if reading else ""
    return f"<figure><div></div>{script}{_NO_SCRIPTS}{caption}</figure>"


def html_page(title: str, body: str) -> bytes:
    """A whole page around some markup, with plotly.js in it once."""
    from plotly.offline import get_plotlyjs

    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"<script>{get_plotlyjs()}</script><script>{_SCRIPT}</script></head>\n"
        f"<body>\n{body}\n</body></html>\n"
    ).encode(errors="replace")


def _image(figure: go.Figure, image_format: str) -> bytes:
    kaleido = import_extra("kaleido", "images")
    width = figure.layout.width or theme.WIDTH
    dpi = _PAPER_DPI if width in WIDTHS.values() else _SCREEN_DPI
    scale = dpi / PIXELS_PER_INCH if image_format == "png" else 1
    options = {"format": image_format, "width": width, "scale": scale}
    try:
        # Left on, MathJax would be fetched from the network.
        image = kaleido.calc_fig_sync(figure, options, kopts={"mathjax": False})
    except import_extra("kaleido.errors", "images").ChromeNotFoundError as error:
        raise NoirLensError(
            f"Writing {image_format.upper()} needs Chrome, Chromium or Edge, and none was found; "
            "install one, put its path in BROWSER_PATH, or write .html."
        ) from error
    except Exception as error:  # kaleido's and the browser's errors share no base
        raise NoirLensError(
            f"The browser could not draw the figure ({first_line(error)}); "
            "check that it starts, or write .html."
        ) from error
    return _with_resolution(image, dpi) if image_format == "png" else image


def _with_resolution(png: bytes, dpi: int) -> bytes:
    """A PNG that tells LaTeX and Word its size: dots per metre, just after the 33-byte header."""
    chunk = b"pHYs" + struct.pack(">II?", *[round(dpi / 0.0254)] * 2, True)
    return png[:33] + struct.pack(">I13sI", 9, chunk, zlib.crc32(chunk)) + png[33:]
