"""Chronometry on a labelled task: the labels under the lens, and where the decision forms."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError
from noir_lens.core.result import Result
from noir_lens.core.sampling import bootstrap
from noir_lens.instruments.curves import layer_interval, line_table, named_curves
from noir_lens.instruments.prompt_lens import (
    first_of_last_run,
)
from noir_lens.plots.curves import when

_SHARE_OF_RISE = 0.9
_Z_ABOVE_CHANCE = 1.645  # one-sided, 5%

PerLayer = Float[np.ndarray, " layer"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Chronometry(Result, tag="chronometry"):
    """What the model would answer after each block, and what a linear probe can decode there."""

    model: str
    task: str
    classes: tuple[str, ...]
    targets: Int[np.ndarray, " example"]
    logits: Float[np.ndarray, "example layer label"]
    """Read at each block's `hook_resid_post`, at the answer position."""
    answer_mass: Float[np.ndarray, "example layer"]
    """The labels' share of the whole vocabulary's probability."""
    probe_scores: Float[np.ndarray, "probed layer label"]
    """Leave-one-out scores of a linear probe on the stream, for up to 500 of the examples."""
    probe_targets: Int[np.ndarray, " probed"]
    steered: bool = False
    groups: Int[np.ndarray, " example"] | None = None
    """Rows with the same number are copies, which statistics count once."""
    ranks: Int[np.ndarray, "example layer"] | None = None
    """The right label's rank in the whole vocabulary, from 1. Files of format 1 have none."""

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

    @property
    def crystallization_layer(self) -> int | None:
        """The first layer from which the lens's AUROC stays above chance and within 90% of its
        best rise. `None` means never. With one class, from which the final answer stays ahead."""
        return self._crystallization(self._counted)

    @cached_property
    def crystallization_interval(self) -> tuple[int | None, int | None]:
        """The 95% bootstrap interval of that layer, over examples. `None` means never.

        With under five examples of a class it is (0, `None`): any layer, or none.
        """
        draws = self._counted[bootstrap(self.targets[self._counted])]
        return layer_interval([self._crystallization(rows) for rows in draws], self.logits.shape[1])

    def summary(self) -> str:
        layer, auroc, probe = self.crystallization_layer, self.auroc, self.probe_auroc
        low, high = ("never" if end is None else end for end in self.crystallization_interval)
        said = f"on {self.model}, the decision {when(layer)} (95% interval: {low} to {high})."
        if np.isnan(auroc).all():
            return said
        said += f" The lens's AUROC is {auroc[-1]:.2f} at the last layer"
        if np.isnan(probe).all():
            return f"{said}."
        return f"{said}; a linear probe's peaks at {probe.max():.2f}, at layer {probe.argmax()}."

    def to_frame(self) -> pd.DataFrame:
        """A row per layer. Probabilities are of the right label; classes count equally."""
        weights = stats.counted_weights(self.targets, self.groups)
        columns: dict[str, Any] = {"layer": np.arange(self.logits.shape[1])}
        columns |= {measure: weights @ values for measure, values in self._per_example().items()}
        columns |= {"auroc": self.auroc, "probe_auroc": self.probe_auroc}
        return pd.DataFrame(columns | {"answer_mass": weights @ self.answer_mass})

    def curves(self) -> pd.DataFrame:
        """What `plot` draws: a row per measure, label and layer, with a 95% bootstrap interval.

        The label "" stands for all classes together.
        """
        lines: dict[tuple[str, str], np.ndarray] = {}
        counted, targets = self._counted, self.targets[self._counted]
        groups = {self.classes[i]: targets == i for i in np.unique(targets)}
        draws = [counted, *counted[bootstrap(targets)]]
        for measure, values in self._per_example().items():
            means = {
                label: np.stack([values[rows[inside]].mean(0) for rows in draws])
                for label, inside in groups.items()
            }
            means[""] = np.mean(list(means.values()), 0)
            lines |= {(measure, label): mean for label, mean in means.items()}
        lines["auroc", ""] = _resampled_auroc(self.logits[counted], targets)
        if len(self.probe_targets):
            lines["probe_auroc", ""] = _resampled_auroc(self.probe_scores, self.probe_targets)
        tables = [line_table(*key, values) for key, values in lines.items()]
        return pd.concat(tables, ignore_index=True)

    def plot(self, *others: "Chronometry") -> Any:
        """The crystallization curve: by class if alone, else beside the `others` on one axis."""
        if not all(isinstance(other, Chronometry) for other in others):
            raise NoirLensError("Only chronometries of tasks can share a figure; plot each alone.")
        several, shared = named_curves([self, *others])
        if others:
            return plots.crystallization_side_by_side(several, shared)
        return plots.crystallization(several[0])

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

    def _crystallization(self, rows: np.ndarray) -> int | None:
        logits, targets = self.logits[rows].swapaxes(0, 1), self.targets[rows]
        if len(set(targets)) == 1:
            leaders = logits.mean(1).argmax(-1)
            return first_of_last_run(leaders == leaders[-1])
        rise = np.asarray(stats.auroc(logits, targets)) - 0.5
        above_chance = rise > _Z_ABOVE_CHANCE * stats.auroc_noise(targets)
        return first_of_last_run(above_chance & (rise >= _SHARE_OF_RISE * rise.max()))


def _resampled_auroc(
    scores: Float[np.ndarray, "example layer label"], targets: np.ndarray
) -> Float[np.ndarray, "draw layer"]:
    """The AUROC of the examples themselves, then that of each bootstrap draw."""
    draws = [np.arange(len(targets)), *bootstrap(targets)]
    return np.stack([stats.auroc(scores[rows].swapaxes(0, 1), targets) for rows in draws])
