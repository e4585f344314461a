"""Self-contained HTML pages: they open with no network, and send nothing anywhere."""

import inspect
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens import __version__
from noir_lens.core.messages import listing, sentence
from noir_lens.core.result import Result, html_table
from noir_lens.core.storage import StrPath, write_atomically
from noir_lens.experiments.verdicts import Comparison
from noir_lens.instruments.label_lens import Chronometry
from noir_lens.methods import Discovery
from noir_lens.methods.interface import METHODS, looks, title_of
from noir_lens.plots.files import html_figure, html_page
from noir_lens.plots.scores import row_title

_INTRODUCTION = (
    "To steer a language model is to add a small vector to its internal state (the residual "
    "stream) while it runs, with no retraining. Each method below looks for a steering that makes "
    "the model answer this task better. Each control shows how far something simpler gets."
)
_CONTROLS = {
    "unsteered": "The model as it is.",
    "bias": "The model, with a fixed number added to each label's logit to cancel its habit of "
    "favouring one. A steering that does no better may only be correcting that habit.",
    "random": "Vectors as large as a steering that point anywhere. They show what luck gives.",
    "reader": "The classifier that a method reads its answer from, scored alone. It shows how much "
    "is lost in writing that answer into the model.",
    "probe": "A linear classifier on the residual stream. It shows what the model knows, whether "
    "or not the model says so.",
    "tf-idf": "A classifier on the texts' letters. It shows how easy the task is without a model.",
}
_BROUGHT = "A steering that was made elsewhere, and is only scored here."
_COLUMNS = {
    "Accuracy": "The share of right answers, with every label given equal weight (balanced).",
    "95% interval": "How much that share might differ on other examples of the same kind.",
    "AUROC": "How well the scores put the examples in order: 0.5 is chance and 1 is perfect.",
    "p vs. bias": "How often luck would give so large a difference from the bias control, either "
    "way (McNemar's test). Below 0.01 counts as a real difference.",
    "KL": "How much the probabilities of all other tokens change, in nats. Zero is no side effect.",
    "Edit size": "The length of the added vector, as a share of the residual stream's.",
    "Says a label": "How often the model's likeliest next token is a label. The accuracy counts "
    "only its choice among the labels.",
}
_LENS = (
    "The logit lens asks what the model would answer if it stopped after each layer. The layer at "
    "which its decision takes shape is where it crystallizes. This is the unsteered model."
)


def write_page(path: StrPath, title: str, results: Sequence[Result] | Mapping[str, Result]) -> Path:
    """Write one page to `path`, under a `title`, with each result's summary, table and figure.

    If `results` is a dict, its keys become the headings.
    """
    named = results.items() if isinstance(results, Mapping) else [(r.heading, r) for r in results]
    sections = [
        _section(heading, result, html_table(result.overview()), html_figure(result.plot()))
        for heading, result in named
    ]
    return _write(path, title, sections)


def write_figures(path: StrPath, title: str, figures: Sequence[Any]) -> Path:
    """Write one page of plotly `figures` to `path`, under a `title`."""
    return _write(path, title, [html_figure(figure) for figure in figures])


def write_report(
    path: StrPath,
    comparison: Comparison,
    chronometry: Chronometry,
    model: str | None = None,
    **loading: Any,
) -> Path:
    """Write a page to `path` that explains a `comparison` to someone who has read nothing else.

    `chronometry` is the unsteered model's, on the same task. `model` is the name that `load_model`
    needs, where that is longer than the chronometry's, and `loading` any other keywords of it.
    """
    found = {method: ones[0] for method, ones in comparison.discoveries.items() if ones}
    rows = {row_title(x, looks()): _explained(x, x in found) for x in comparison.evaluations}
    arguments = [repr(model or chronometry.model), *(f"{k}={v!r}" for k, v in loading.items())]
    parts = [
        _paragraph(_INTRODUCTION),
        _paragraph(comparison.verdict, "verdict"),
        _paragraph(f"{comparison.recommendation} {comparison.scope}"),
        html_table(score_table(comparison)),
        html_figure(comparison.plot()),
        "<h2>What the rows are</h2>",
        _glossary(rows),
        "<h2>What the columns are</h2>",
        _glossary(_COLUMNS),
        *(_usage(comparison, found, ", ".join(arguments)) if found else ()),
        _section(
            "Where the model decides",
            chronometry,
            _paragraph(_LENS),
            html_figure(chronometry.plot()),
        ),
    ]
    for method, one in found.items():
        parts.append(
            _section(f"What {title_of(method)} found", one, *map(html_figure, one.figures()))
        )
    return _write(path, f"Steering {chronometry.model} on {chronometry.task}", parts)


def score_table(comparison: Comparison) -> pd.DataFrame:
    """A `comparison` as text to read, with plain headings and percentages."""
    table = comparison.to_frame()

    def shown(column: str, style: str) -> pd.Series:
        return table[column].map(lambda value: "-" if pd.isna(value) else format(value, style))

    columns = [
        shown("balanced_accuracy", ".1%"),
        shown("low", ".1%").str.rstrip("%") + " to " + shown("high", ".1%"),
        shown("auroc", ".3f"),
        shown("p_vs_bias", ".2g"),
        shown("kl", ".2f"),
        shown("relative_norm", ".0%"),
        shown("top_is_label", ".0%"),
    ]
    names = [row_title(row, looks()) for row in table["method"]]
    return pd.DataFrame({"Method or control": names, **dict(zip(_COLUMNS, columns, strict=True))})


def _explained(row: str, was_fitted: bool) -> str:
    if not was_fitted:
        return f"A control. {_CONTROLS[row]}" if row in _CONTROLS else _BROUGHT
    kind = METHODS.get(row)
    # A dataclass with no docstring is given its signature as one.
    if kind and kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}("):
        return inspect.cleandoc(kind.__doc__).split("\n\n")[0]
    return "A method that finds a steering from the train examples."


def _usage(comparison: Comparison, found: Mapping[str, Discovery], arguments: str) -> list[str]:
    """The prompt, and the lines that use the recommended steering, or else the best-scoring one."""
    method, start = comparison.recommended, "To use the recommended steering"
    if method not in found or not comparison.recommendation.startswith("Recommended"):
        method = max(found, key=comparison.accuracy)
        start = f"To try {title_of(method)}, though it is not recommended"
    prompt = found[method].steering.origin.format
    page = "".join(f"{{{part}}}" if i % 2 else part for i, part in enumerate(prompt.page))
    row = "A new text" if len(prompt.fields) == 1 else dict.fromkeys(prompt.fields, "...")
    lines = (
        f"import noir_lens as nl\nmodel, steering = nl.load_model({arguments}), "
        f"nl.load('{method}.safetensors')\nprint(nl.predict(model, {[row]}, steering))"
    )
    asked = [
        "<h2>The prompt</h2>",
        _paragraph(
            "Each example takes the place of the braces. The model's answer is whichever of "
            f"{listing(prompt.classes)} it finds likeliest to come next."
            + (f" {prompt.stand_in_notice()}" if prompt.codes else "")
        ),
        f"<pre>{escape(page)}</pre>",
    ]
    return [
        *(asked if page else ()),
        "<h2>Using a steering</h2>",
        _paragraph(f"{start}, run this in the folder where noir-lens discover saved it."),
        f"<pre>{escape(lines)}</pre>",
    ]


def _glossary(terms: Mapping[str, str]) -> str:
    entries = (f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in terms.items())
    return f"<dl>{''.join(entries)}</dl>"


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>'


def _section(heading: str, result: Result, *markup: str) -> str:
    summary = _paragraph(sentence(result.summary()))
    return "\n".join([f"<h2>{escape(heading)}</h2>", summary, *markup])


def _write(path: StrPath, title: str, parts: Sequence[str]) -> Path:
    footer = _paragraph(f"Made by noir-lens {__version__}.", "note")
    body = "\n".join([f"<h1>{escape(title)}</h1>", *parts, footer])
    return write_atomically(path, html_page(title, body))
