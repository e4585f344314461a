"""Phase 1: the layers at which the decision is being made, and made wrongly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import softmax

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.result import Result
from noir_lens.instruments.heads import HeadScores

PerLayer = Float[np.ndarray, " layer"]


@dataclass(frozen=True, repr=False, eq=False)
class LayerRanking(Result, tag="layer-ranking"):
    lens_gap: PerLayer
    """The mean |P(target) - P(counter)| under the lens, with the softmax over the labels."""
    adversarial_strength: PerLayer
    """That of the layer's strongest head, in logits."""
    lens_weight: float
    top_layers: int = 5

    @property
    def order(self) -> list[int]:
        """All layers, best first."""
        return np.argsort(-self.to_frame()["score"].to_numpy(), kind="stable").tolist()

    def summary(self) -> str:
        return f"the top layers are {', '.join(map(str, self.order[: self.top_layers]))}."

    def to_frame(self) -> pd.DataFrame:
        """Both measures by layer, and their weighted, min-max normalised parts of the score."""
        lens_part = self.lens_weight * _min_max(self.lens_gap)
        head_part = (1 - self.lens_weight) * _min_max(self.adversarial_strength)
        return pd.DataFrame(
            {
                "layer": np.arange(len(self.lens_gap)),
                "lens_gap": self.lens_gap,
                "adversarial_strength": self.adversarial_strength,
                "lens_part": lens_part,
                "head_part": head_part,
                "score": lens_part + head_part,
            }
        )

    def overview(self) -> pd.DataFrame:
        return self.to_frame().iloc[self.order[: self.top_layers]]

    @plots.sized
    def plot(self) -> Any:
        return plots.layer_ranking(self.to_frame(), self.top_layers)


def rank_layers(
    lens: Float[np.ndarray, "example layer label"],
    scores: HeadScores,
    lens_weight: float,
    top_layers: int,
) -> LayerRanking:
    targets, examples = scores.targets, np.arange(len(lens))
    probabilities, counters = softmax(lens, axis=-1), stats.counters(lens[:, -1], targets)
    gaps = np.abs(probabilities[examples, :, targets] - probabilities[examples, :, counters])
    strongest = scores.adversarial_strength.max(-1)
    return LayerRanking(stats.class_weights(targets) @ gaps, strongest, lens_weight, top_layers)


def _min_max(values: PerLayer) -> PerLayer:
    return (values - values.min()) / (np.ptp(values) or 1)
