"""Notebook sliders that redraw a steering's effect from one recorded pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import import_extra
from noir_lens.core.result import NOT_MATH, html_table
from noir_lens.core.sampling import round_robin, seeded
from noir_lens.engine.recording import SAMPLE_SIZE, Recording, check_trainable, record_keeping
from noir_lens.model import as_network
from noir_lens.steering.base import Steering
from noir_lens.steering.evaluation import label_caveat
from noir_lens.tasks.copies import digests
from noir_lens.tasks.examples import Examples, check_examples

_TEXT_SHOWN = 90
_READING = (
    "Each dot is an example, and its margin is its label's logit less its best rival's. Above zero "
    "is right, so examples in the upper left are fixed, and those in the lower right broken."
)
_STYLE = (
    "<style>.noir-lens .widget-html-content {line-height: 1.5}"
    ".noir-lens :is(th, td) {padding: .1em .6em; text-align: left}</style>"
)
# Plotly's widget is drawn before it has a place, and measures that only when the window is resized.
_REFIT = """export default {render({el}) {
  let box;
  const observer = new ResizeObserver(() => {
    if (!box && (box = el.parentElement)) observer.observe(box);
    window.dispatchEvent(new Event("resize"));
  });
  observer.observe(el);
  return () => observer.disconnect();
}}"""
# Once its kernel is gone, JupyterLab puts a line of error in a widget's place. This hides it.
_HIDE_DEAD = (
    "<style>.jp-OutputArea-child:has(+ * .noir-lens-note) .jupyter-widgets.jp-OutputArea-output"
    ":not(:has(*)) {display: none}</style>"
)
_NOTE = (
    "To keep the steering that the sliders are set to, take this explorer's "
    "<code>.steering</code>, which you can save, apply or evaluate. Its probabilities are "
    "calibrated only for the setting that was found."
)

Logits = Float[np.ndarray, "example label"]


@dataclass(frozen=True)
class Sliders:
    """A discovery's sliders. Every one has the magnitude, in tenths of the stream's norm."""

    dialled: Callable[..., tuple[Steering, str]]
    """From the sliders' values, by name, to their steering and a few words on it."""
    magnitude: float
    reach: tuple[float, float]
    choices: dict[str, tuple[int, list[int]]] = field(default_factory=dict)
    """Any other sliders: the value that each starts on, and the values that it can take."""


class Explorer:
    """Shows itself in a notebook. Set `sliders[name].value` to move a slider from code.

    `steering` is the one that the sliders are set to now. A positive magnitude goes the way of the
    steering that was found, and a negative one the opposite way.
    """

    def __init__(
        self,
        steering: Steering,
        plan: Callable[[Recording, bool], Sliders],
        model: Any,
        task: Examples,
    ) -> None:
        widgets = import_extra("ipywidgets", "notebook")
        anywidget = import_extra("anywidget", "notebook")  # plotly's FigureWidget needs it too
        check_examples(task)
        task.check_every_class_occurs()
        net = as_network(model)
        steering.check_fits(net)
        origin, keep = steering.origin, replace(steering.keep, heads=True, replay_from=0)
        self._rows = round_robin(task.targets, SAMPLE_SIZE, seeded(origin.seed))
        self._examples = steering.origin.formatted(task[self._rows])
        check_trainable(self._examples)
        self._recording = recording = record_keeping(net, self._examples, keep, origin.seed)
        self._veiled, shown = recording, steering.shown(recording.prompts)
        if shown.tokens != recording.prompts.tokens:
            self._veiled = record_keeping(net, self._examples, keep, origin.seed, shown)
        self._scope = _scope(origin.seen(self._examples, recording.prompts.tokens), len(task))
        self._plan = plan(recording, set(digests(task.texts)) == set(origin.train_digests))

        self._way = -1 if self._plan.magnitude < 0 else 1
        self.sliders = _sliders(widgets, self._plan, self._way)
        labels = [self._examples.classes[target] for target in self._examples.targets]
        self.figure = plots.margins(
            self._margins(recording.unsteered), labels, self._examples.texts
        )
        self.status = widgets.HTML()
        self.table = widgets.HTML(layout={"max_height": "20em", "overflow": "auto"})
        controls = widgets.Box(list(self.sliders.values()), layout={"flex_flow": "row wrap"})
        parts = [
            controls,
            self.status,
            self.figure,
            widgets.HTML(_READING + _STYLE),
            self.table,
            type("Refit", (anywidget.AnyWidget,), {"_esm": _REFIT})(),
        ]
        self.widget = widgets.VBox(parts).add_class("noir-lens")
        for slider in self.sliders.values():
            slider.observe(self._redraw, "value")
        self._redraw()

    @property
    def changes(self) -> pd.DataFrame:
        """A row for each example that the sliders' steering has fixed or broken."""
        examples, classes = self._examples, np.array(self._examples.classes)
        before, after = (classes[x.argmax(-1)] for x in (self._recording.unsteered, self.logits))
        labels = classes[examples.targets]
        was_right, is_right = before == labels, after == labels
        columns = {"change": np.where(is_right, "fixed", "broken"), "label": labels}
        columns |= {"unsteered": before, "steered": after, "text": examples.texts}
        table = pd.DataFrame(columns, index=self._rows)
        return table[was_right != is_right].sort_values("change", kind="stable")

    def _ipython_display_(self) -> None:
        show_widget(self._repr_mimebundle_(), _NOTE)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Explorer: {self._summary}"

    def _redraw(self, _change: Any = None) -> None:
        values = {name: slider.value for name, slider in self.sliders.items()}
        values["magnitude"] *= self._way
        self.steering, setting = self._plan.dialled(**values)
        recording = self._veiled if self.steering.veil else self._recording
        logits, top_is_label = recording.answers(self.steering.edit(recording.sample))
        self.logits: Logits = logits
        changes, both = self.changes, np.stack([self._recording.unsteered, self.logits])
        before, after = np.asarray(stats.balanced_accuracy(both, self._examples.targets))
        fixed = int((changes["change"] == "fixed").sum())
        self._summary = (
            f"{setting}: balanced accuracy {before:.1%} unsteered and {after:.1%} steered; "
            f"{fixed} fixed, {len(changes) - fixed} broken. {self._scope}"
            f"{label_caveat({'steered': top_is_label})}"
        )
        self.status.value = f'<div class="{NOT_MATH}">{escape(self._summary)}</div>'
        short = changes.assign(text=changes["text"].map(_shortened))
        self.table.value = html_table(short) if len(short) else ""
        plots.move_margins(self.figure, self._margins(self.logits))

    def _margins(self, logits: Logits) -> Float[np.ndarray, " example"]:
        targets = self._examples.targets
        return stats.margins(logits, targets, stats.counters(logits, targets))


def show_widget(bundle: dict[str, Any], note: str) -> None:
    """Show a widget above a note, which is all that is left once the notebook is reopened."""
    note += " If the sliders are missing, run this cell again."
    show = import_extra("IPython.display", "notebook").display
    show(bundle, {"text/html": f'{_HIDE_DEAD}<p class="noir-lens-note">{note}</p>'}, raw=True)


def _sliders(widgets: Any, plan: Sliders, way: int) -> dict[str, Any]:
    sliders = {
        name: widgets.SelectionSlider(options=options, value=start, description=name.capitalize())
        for name, (start, options) in plan.choices.items()
    }
    start, (low, high) = abs(plan.magnitude), sorted(way * end for end in plan.reach)
    # The slider snaps to its steps, so they are as fine as the summary's three digits.
    span = {"min": low, "max": high, "step": 10 ** (np.floor(np.log10(start or 1)) - 2)}
    magnitude = widgets.FloatSlider(start, description="Magnitude", readout_format=".3r", **span)
    return sliders | {"magnitude": magnitude}


def _scope(is_train: Bool[np.ndarray, " example"], total: int) -> str:
    n, seen = len(is_train), int(is_train.sum())
    these = f"These {n} (of {total})" if n < total else f"These {n}"
    if not seen:
        return (
            f"{these} are held-out examples; a setting chosen on them needs new ones to score it."
        )
    if seen == n:
        return f"{these} are train examples, which flatter the steering."
    return f"{these} examples include {seen} train examples, so this is not a held-out score."


def _shortened(text: str) -> str:
    return text if len(text) <= _TEXT_SHOWN else f"{text[: _TEXT_SHOWN - 1]}…"
