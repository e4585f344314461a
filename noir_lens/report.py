"""Self-contained HTML pages: they open with no network, and send nothing anywhere."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens import __version__
from noir_lens.core.messages import sentence
from noir_lens.core.result import Result, html_table
from noir_lens.core.storage import StrPath, write_atomically
from noir_lens.experiments.verdicts import Comparison
from noir_lens.instruments.label_lens import Chronometry
from noir_lens.methods.interface import title_of
from noir_lens.plots.files import html_figure, html_page

_TABLE_NOTE = (
    "The p-value is McNemar's, two-sided. KL is the change to the tokens that are not labels. "
    "The edit's size is its norm over the residual stream's."
)


def write_page(path: StrPath, title: str, results: Sequence[Result] | Mapping[str, Result]) -> Path:
    """Write one page with the summary, table and figure of each result. Keys become headings."""
    named = results.items() if isinstance(results, Mapping) else [(r.heading, r) for r in results]
    sections = [
        _section(heading, result, html_table(result.overview()), html_figure(result.plot()))
        for heading, result in named
    ]
    return _write(path, title, sections)


def write_figures(path: StrPath, title: str, figures: Sequence[Any]) -> Path:
    """Write one page of plotly figures."""
    return _write(path, title, [html_figure(figure) for figure in figures])


def write_report(path: StrPath, comparison: Comparison, chronometry: Chronometry) -> Path:
    """Write the report of a run: verdict, recommendation and table, then the figures."""
    scored = "cross-validated" if comparison.cross_validated else "held-out"
    scope = f"Scores are balanced accuracy on {len(comparison.targets)} {scored} examples."
    if (train_sets := len(comparison.evaluations["unsteered"])) > 1:
        scope += f" They are means over {train_sets} train sets; the later sections show the first."
    parts = [
        _paragraph(comparison.verdict, "verdict"),
        _paragraph(f"{comparison.recommendation} {scope}"),
        html_table(_scores(comparison.to_frame())),
        _paragraph(_TABLE_NOTE, "note"),
        html_figure(comparison.plot()),
        _section("Chronometry", chronometry, html_figure(chronometry.plot())),
    ]
    for method, (found, *_) in comparison.discoveries.items():
        parts.append(
            _section(sentence(title_of(method)), found, *map(html_figure, found.figures()))
        )
    return _write(path, f"Steering {chronometry.model} on {chronometry.task}", parts)


def _scores(table: pd.DataFrame) -> pd.DataFrame:
    percent = table[["balanced_accuracy", "low", "high"]].map("{:.1%}".format)
    return pd.DataFrame(
        {
            "Method": table["method"],
            "Balanced accuracy": percent["balanced_accuracy"],
            "95% interval": percent["low"] + " to " + percent["high"],
            "AUROC": table["auroc"].map("{:.3f}".format),
            "p against bias": table["p_vs_bias"],
            "KL (nats)": table["kl"],
            "Edit's size": table["relative_norm"],
        }
    )


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def _section(heading: str, result: Result, *markup: str) -> str:
    summary = _paragraph(sentence(result.summary()))
    return "\n".join([f"<h2>{escape(heading)}</h2>", summary, *markup])


def _write(path: StrPath, title: str, parts: Sequence[str]) -> Path:
    footer = _paragraph(f"Made by noir-lens {__version__}.", "note")
    body = "\n".join([f"<h1>{escape(title)}</h1>", *parts, footer])
    return write_atomically(path, html_page(title, body))
