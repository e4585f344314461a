"""Chronometry on a labelled task: the labels under the lens, and where the decision forms."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from noir_lens.core import stats
from noir_lens.core.sampling import bootstrap
from noir_lens.instruments.crystallization import Draws, Progress, among_labels
from noir_lens.instruments.curves import Line, TaskCurves

PerLayer = Float[np.ndarray, " layer"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Chronometry(TaskCurves, tag="chronometry"):
    """What the model would answer after each block, and what a linear probe can decode there."""

    classes: tuple[str, ...]
    targets: Int[np.ndarray, " example"]
    logits: Float[np.ndarray, "example layer label"]
    """Read at each block's `hook_resid_post`, at the answer position."""
    answer_mass: Float[np.ndarray, "example layer"]
    """The labels' share of the whole vocabulary's probability."""
    probe_scores: Float[np.ndarray, "probed layer label"]
    """Leave-one-out scores of a linear probe on the stream, for up to 500 of the examples."""
    probe_targets: Int[np.ndarray, " probed"]
    groups: Int[np.ndarray, " example"] | None = None
    """Rows with the same number are copies, which statistics count once."""
    ranks: Int[np.ndarray, "example layer"] | None = None
    """The right label's rank in the whole vocabulary, from 1. Files of format 1 have none."""

    PANELS = ("decision", "probability", "centred", "accuracy", "auroc")

    @property
    def margins(self) -> Float[np.ndarray, "example layer"]:
        """The right label's logit, less the best of the others."""
        by_layer, targets = self.logits.swapaxes(0, 1), self.targets
        return np.stack(
            [stats.margins(x, targets, stats.counters(x, targets)) for x in by_layer], 1
        )

    @property
    def probabilities(self) -> Float[np.ndarray, "example layer label"]:
        """The softmax over the labels."""
        return softmax(self.logits, axis=-1)

    @property
    def centred_logits(self) -> Float[np.ndarray, "example layer label"]:
        """Less each layer's mean logits: a layer that always says "yes" knows nothing."""
        rows = self._counted
        return self.logits - stats.mean_logits(self.logits[rows].swapaxes(0, 1), self.targets[rows])

    @property
    def auroc(self) -> PerLayer:
        rows = self._counted
        return np.asarray(stats.auroc(self.logits[rows].swapaxes(0, 1), self.targets[rows]))

    @property
    def probe_auroc(self) -> PerLayer:
        if not len(self.probe_targets):
            return np.full(self.logits.shape[1], np.nan)
        return np.asarray(stats.auroc(self.probe_scores.swapaxes(0, 1), self.probe_targets))

    def to_frame(self) -> pd.DataFrame:
        """A row per layer. Probabilities are of the right label; classes count equally."""
        weights = stats.counted_weights(self.targets, self.groups)
        columns: dict[str, Any] = {"layer": np.arange(self.logits.shape[1])}
        columns |= self._decision_columns()
        columns |= {measure: weights @ values for measure, values in self._per_example().items()}
        columns |= {"auroc": self.auroc, "probe_auroc": self.probe_auroc}
        return pd.DataFrame(columns | {"answer_mass": weights @ self.answer_mass})

    def overview(self) -> pd.DataFrame:
        return self.to_frame()[["layer", "progress", "commitment", "auroc", "probe_auroc"]]

    def _progress(self, draws: Draws) -> Progress:
        return among_labels(self.logits, self.answer_mass, draws)

    def _rightness(self) -> str:
        rows = self._counted
        accuracy = stats.balanced_accuracy(self.logits[rows, -1], self.targets[rows])
        said = f"The model's answers have a balanced accuracy of {accuracy:.0%}"
        auroc = stats.auroc(self.logits[rows, -1], self.targets[rows])
        return f"{said}." if np.isnan(auroc) else f"{said}, and an AUROC of {auroc:.2f}."

    def _lines(self) -> Iterator[Line]:
        counted, targets = self._counted, self.targets[self._counted]
        groups = {self.classes[i]: targets == i for i in np.unique(targets)}
        draws = [counted, *counted[bootstrap(targets)]]
        for measure, values in self._per_example().items():
            means = {
                label: np.stack([values[rows[inside]].mean(0) for rows in draws])
                for label, inside in groups.items()
            }
            means[""] = np.mean(list(means.values()), 0)
            yield from ((measure, label, mean) for label, mean in means.items())
        yield "auroc", "", _resampled_auroc(self.logits[counted], targets)
        if len(self.probe_targets):
            yield "probe_auroc", "", _resampled_auroc(self.probe_scores, self.probe_targets)

    @cached_property
    def _counted(self) -> Int[np.ndarray, " row"]:
        return np.arange(len(self.targets)) if self.groups is None else stats.firsts(self.groups)

    def _per_example(self) -> dict[str, Float[np.ndarray, "example layer"]]:
        """The right label's probability, and whether it leads, both raw and centred."""
        examples, measures = np.arange(len(self.targets)), {}
        for prefix, logits in (("", self.logits), ("centred_", self.centred_logits)):
            measures[f"{prefix}probability"] = softmax(logits, axis=-1)[examples, :, self.targets]
            measures[f"{prefix}accuracy"] = 1.0 * (logits.argmax(-1) == self.targets[:, None])
        return measures


def _resampled_auroc(
    scores: Float[np.ndarray, "example layer label"], targets: np.ndarray
) -> Float[np.ndarray, "draw layer"]:
    """The AUROC of the examples themselves, then that of each bootstrap draw."""
    draws = [np.arange(len(targets)), *bootstrap(targets)]
    return np.stack([stats.auroc(scores[rows].swapaxes(0, 1), targets) for rows in draws])
