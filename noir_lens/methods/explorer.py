"""Notebook sliders that redraw a steering's effect from one recorded pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError, import_extra
from noir_lens.core.result import NOT_MATH, html_table
from noir_lens.core.sampling import round_robin, seeded
from noir_lens.engine import Edit
from noir_lens.engine.recording import SAMPLE_SIZE, Recording, check_trainable, record_keeping
from noir_lens.methods.deep_noir import DeepNoirDiscovery, Settings
from noir_lens.methods.deep_noir.directions import Direction, masked_directions
from noir_lens.methods.deep_noir.magnitudes import HIGHEST, UNIT
from noir_lens.methods.interface import Discovery
from noir_lens.methods.relay import RelayDiscovery
from noir_lens.model import as_network
from noir_lens.tasks.copies import digests
from noir_lens.tasks.task import Task, check_task

_TEXT_SHOWN = 90

Logits = Float[np.ndarray, "example label"]


@dataclass(frozen=True)
class _Controls:
    """A method's sliders, and what their present values mean."""

    sliders: dict[str, Any]
    edit: Callable[[], tuple[Edit, str]]
    """The edit, and a few words on it."""


class Explorer:
    """Shows itself in a notebook. Set `sliders[name].value` to move a slider from code."""

    def __init__(self, found: Discovery, model: Any, task: Task) -> None:
        widgets = import_extra("ipywidgets", "notebook")
        import_extra("anywidget", "notebook")  # plotly's FigureWidget is built on it
        check_task(task)
        task.check_every_class_occurs()
        net, steering = as_network(model), found.steering
        steering.check_fits(net)
        origin, keep = steering.origin, replace(steering.keep, heads=True, replay_from=0)
        self._rows = round_robin(task.targets, SAMPLE_SIZE, seeded(origin.seed))
        self._examples = steering.origin.formatted(task[self._rows])
        check_trainable(self._examples)
        self._recording = recording = record_keeping(net, self._examples, keep, origin.seed)
        self._scope = _scope(origin.seen(self._examples), len(task))
        if isinstance(found, DeepNoirDiscovery):
            on_train = set(digests(task.texts)) == set(origin.train_digests)
            self._controls = _deep_noir_controls(widgets, found, recording, on_train)
        else:
            assert isinstance(found, RelayDiscovery)
            self._controls = _relay_controls(widgets, found, recording)

        self.sliders = self._controls.sliders
        self.figure = plots.margins(self._margins(self._recording.unsteered), self._examples.labels)
        self.status, self.table = widgets.HTML(), widgets.HTML(layout={"max_height": "20em"})
        parts = [widgets.HBox(list(self.sliders.values())), self.status, self.figure, self.table]
        self.widget = widgets.VBox(parts)
        for slider in self.sliders.values():
            slider.observe(self._redraw, "value")
        self._redraw()

    @property
    def changes(self) -> pd.DataFrame:
        """A row for each example that the sliders' steering has fixed or broken."""
        examples, classes = self._examples, np.array(self._examples.classes)
        before, after = (classes[x.argmax(-1)] for x in (self._recording.unsteered, self.logits))
        was_right, is_right = before == examples.labels, after == examples.labels
        columns = {"change": np.where(is_right, "fixed", "broken"), "label": examples.labels}
        columns |= {"unsteered": before, "steered": after, "text": examples.texts}
        table = pd.DataFrame(columns, index=self._rows)
        return table[was_right != is_right].sort_values("change", kind="stable")

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"Explorer: {self._summary}"

    def _redraw(self, _change: Any = None) -> None:
        edit, setting = self._controls.edit()
        self.logits: Logits = self._recording.what_if([edit])[0]
        changes, both = self.changes, np.stack([self._recording.unsteered, self.logits])
        before, after = np.asarray(stats.balanced_accuracy(both, self._examples.targets))
        fixed = int((changes["change"] == "fixed").sum())
        self._summary = (
            f"{setting}: balanced accuracy {before:.1%} unsteered and {after:.1%} steered; "
            f"{fixed} fixed, {len(changes) - fixed} broken. {self._scope}"
        )
        self.status.value = f'<div class="{NOT_MATH}">{escape(self._summary)}</div>'
        short = changes.assign(text=changes["text"].map(_shortened))
        self.table.value = html_table(short) if len(short) else ""
        plots.move_margins(self.figure, self._margins(self.logits))

    def _margins(self, logits: Logits) -> Float[np.ndarray, " example"]:
        targets = self._examples.targets
        return stats.margins(logits, targets, stats.counters(logits, targets))


def _deep_noir_controls(
    widgets: Any, found: DeepNoirDiscovery, recording: Recording, on_train: bool
) -> _Controls:
    """Sliders for the first round's vector. Those of later rounds stay as they were found."""
    directions = _directions(found, recording, on_train)
    if not directions:
        raise NoirLensError("The search found no direction to explore; try other train examples.")
    (layer, count), magnitude = next(iter(directions)), 0.0
    units = {n: UNIT * recording.stream_norm(n + 1) for n, _ in directions}
    if found.layer is not None:
        layer, count = found.layer, len(found.heads)
        magnitude = found.magnitude * int(found.chosen["sign"].iloc[0])
        # The train examples' unit, so that the sliders start on exactly the steering found.
        units[layer] = float(found.steering.vector.norm()) / abs(found.magnitude)
    layers, counts = (sorted(set(axis)) for axis in zip(*directions, strict=True))
    reach = max(HIGHEST, abs(magnitude))
    sliders = {
        "layer": widgets.SelectionSlider(options=layers, value=layer, description="Layer"),
        "heads": widgets.SelectionSlider(options=counts, value=count, description="Heads"),
        "magnitude": _magnitude_slider(widgets, magnitude, -reach, reach),
    }
    later = dict(list(found.steering.vectors.items())[1:])

    def edit() -> tuple[Edit, str]:
        layer, count, magnitude = (slider.value for slider in sliders.values())
        vectors, setting = dict(later), "These heads cannot write the classes' difference"
        if direction := directions.get((layer, count)):
            vector = direction.unit * (magnitude * units[layer])
            vectors[layer + 1] = vector + later.get(layer + 1, 0)
            way = "towards" if magnitude >= 0 else "away from"
            setting = f"Heads {list(direction.heads)} of layer {layer}, {way} {direction.label!r}"
        return Edit(vectors, everywhere=found.steering.positions == "all"), setting

    return _Controls(sliders, edit)


def _directions(
    found: DeepNoirDiscovery, recording: Recording, on_train: bool
) -> dict[tuple[int, int], Direction]:
    """By layer and number of heads. None is ever fitted on other than the train examples."""
    pool = list(found.directions)
    if on_train:
        counts = sorted({*Settings.head_counts, *(len(direction.heads) for direction in pool)})
        head_sets = {
            layer: [found.head_scores.top_heads(layer, count) for count in counts]
            for layer in range(recording.net.n_layers)
        }
        weights = stats.class_weights(recording.sample_targets)
        pool += masked_directions(recording, head_sets, found.mask, recording.unsteered, weights)
    label = found.chosen["label"].iloc[0] or next((direction.label for direction in pool), "")
    directions: dict[tuple[int, int], Direction] = {}
    for direction in pool:
        if (direction.label, direction.sign) == (label, 1):
            directions.setdefault((direction.layer, len(direction.heads)), direction)
    return directions


def _relay_controls(widgets: Any, found: RelayDiscovery, recording: Recording) -> _Controls:
    slider = _magnitude_slider(widgets, found.magnitude, 0, found.trials["magnitude"].max())

    def edit() -> tuple[Edit, str]:
        steering = replace(found.steering, magnitude=float(slider.value))
        setting = f"The relay at {slider.value:.3g} logits (0 only removes the bias)"
        return steering.edit(recording.sample), setting

    return _Controls({"magnitude": slider}, edit)


def _magnitude_slider(widgets: Any, value: float, low: float, high: float) -> Any:
    return widgets.FloatSlider(value, min=low, max=high, step=0.05, description="Magnitude")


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
