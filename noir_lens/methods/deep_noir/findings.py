"""What a search for a constant vector finds, and the sliders that move it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError
from noir_lens.engine.recording import Recording
from noir_lens.instruments.heads import HeadScores
from noir_lens.methods.deep_noir.directions import Direction, masked_directions
from noir_lens.methods.deep_noir.magnitudes import HIGHEST
from noir_lens.methods.deep_noir.ranking import LayerRanking
from noir_lens.methods.discoveries import UNIT, Discovery
from noir_lens.methods.explorer import Sliders
from noir_lens.steering.base import Steering
from noir_lens.steering.constant import ConstantSteering
from noir_lens.steering.evaluation import label_caveat

HEAD_COUNTS = (1, 2, 4)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class VectorSearch(Discovery, tag="vector-search"):
    """The best of some trials, each a direction at a magnitude."""

    steering: ConstantSteering

    @property
    def layer(self) -> int | None:
        """The layer whose heads were chosen, in the first round. The vector is added after it."""
        return int(self.chosen["layer"].iloc[0]) if self.steering.relative_norm else None

    @property
    def heads(self) -> tuple[int, ...]:
        return tuple(self.chosen["heads"].iloc[0])

    @property
    def magnitude(self) -> float:
        """That of the first round's vector, in tenths of the residual stream's norm."""
        return float(self.chosen["magnitude"].iloc[0])

    def describe(self) -> str:
        return "; then ".join(
            f"layer {row.layer}, heads {list(row.heads)}, magnitude {row.magnitude:.3g}"
            for row in self.chosen.itertuples()
        )

    @plots.sized
    def plot(self) -> Any:
        """The magnitude search, with every trial."""
        return plots.magnitude_search(self.trials)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DeepNoirDiscovery(VectorSearch, tag="deep-noir-discovery"):
    """The steering, and each phase's result: `ranking`, `head_scores`, `directions`, `trials`."""

    ranking: LayerRanking
    head_scores: HeadScores
    directions: tuple[Direction, ...]
    mask: str

    @property
    def helps(self) -> bool:
        """A steering whose layer and magnitude were fixed is kept even if it does not."""
        return super().helps and self.train_accuracy > self.unsteered_train_accuracy

    def summary(self) -> str:
        said = super().summary()
        if self.steering.relative_norm and not self.helps:
            said = (
                f"{self.describe()}, as was asked for. It does not help: the train accuracy is "
                f"{self.unsteered_train_accuracy:.1%} unsteered and {self.train_accuracy:.1%} "
                f"steered.{label_caveat({'': self.top_is_label})}"
            )
        if self.unsteered_train_accuracy == 1:
            said += " There was nothing left to fix; to change what a model writes, use contrast."
        return said

    def figures(self) -> list[Any]:
        heads = [(row.layer, head) for row in self.chosen.itertuples() for head in row.heads]
        return [self.ranking.plot(), self.head_scores.plot(heads), self.plot()]

    def sliders(self, recording: Recording, on_train: bool) -> Sliders:
        """Sliders for the first round's vector. Those of later rounds stay as they were found."""
        directions = self._explorable(recording, on_train)
        if not directions:
            raise NoirLensError("The search found no direction to explore; try other examples.")
        (layer, count), magnitude = next(iter(directions)), 0.0
        units = {n: UNIT * recording.stream_norm(n + 1) for n, _ in directions}
        if self.layer is not None:
            layer, count = self.layer, len(self.heads)
            magnitude = self.magnitude * int(self.chosen["sign"].iloc[0])
            # The train examples' unit, so that the sliders start on exactly the steering found.
            units[layer] = float(self.steering.vector.norm()) / abs(self.magnitude)
        later = dict(list(self.steering.vectors.items())[1:])
        later_size = np.linalg.norm(self.chosen["magnitude"][1:])

        def dialled(layer: int, heads: int, magnitude: float) -> tuple[Steering, str]:
            vector, setting = 0 * self.steering.vector, "These heads cannot tell the classes apart"
            if direction := directions.get((layer, heads)):
                vector = direction.unit * (magnitude * units[layer])
                way = "towards" if magnitude >= 0 else "away from"
                setting = (
                    f"Heads {list(direction.heads)} of layer {layer}, {way} {direction.label!r}"
                )
            vectors = {layer + 1: vector} | later
            vectors[layer + 1] = vector + later.get(layer + 1, 0)
            size = UNIT * float(np.hypot(magnitude * bool(direction), later_size))
            return replace(self.steering, vectors=vectors, relative_norm=size), setting

        layers, counts = (sorted(set(axis)) for axis in zip(*directions, strict=True))
        reach = max(HIGHEST, abs(magnitude))
        choices = {"layer": (layer, layers), "heads": (count, counts)}
        return Sliders(dialled, magnitude, (-reach, reach), choices)

    def _explorable(self, recording: Recording, on_train: bool) -> dict[tuple[int, int], Direction]:
        """By layer and number of heads. None is ever fitted on other than the train examples."""
        pool = list(self.directions)
        if on_train:
            counts = sorted({*HEAD_COUNTS, *(len(direction.heads) for direction in pool)})
            head_sets = {
                layer: [self.head_scores.top_heads(layer, count) for count in counts]
                for layer in range(recording.net.n_layers)
            }
            weights = stats.class_weights(recording.sample_targets)
            pool += masked_directions(recording, head_sets, self.mask, recording.unsteered, weights)
        label = self.chosen["label"].iloc[0] or next((direction.label for direction in pool), "")
        directions: dict[tuple[int, int], Direction] = {}
        for direction in pool:
            if (direction.label, direction.sign) == (label, 1):
                directions.setdefault((direction.layer, len(direction.heads)), direction)
        return directions
