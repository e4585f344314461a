"""What the paper sets Deep Noir against: RepE, RepE with a grid search, and random search."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from noir_lens.core import stats
from noir_lens.core.sampling import seeded
from noir_lens.engine.recording import Recording
from noir_lens.methods.deep_noir.directions import Direction, masked_directions
from noir_lens.methods.deep_noir.findings import HEAD_COUNTS, VectorSearch
from noir_lens.methods.deep_noir.magnitudes import HIGHEST, LOWEST, Trial, Trier
from noir_lens.methods.deep_noir.selection import rough_temperature, select, tabulate
from noir_lens.methods.interface import Method
from noir_lens.plots import theme
from noir_lens.steering.constant import constant_steering

UNCALIBRATED = 5.0
"""The magnitude where none is searched for: half of the stream's norm. The paper gives none."""
_GRID_LAYERS = 8
_GRID_MAGNITUDES = (0.5, 1.0, 2.0, 5.0, 10.0, 20.0)
_RANDOM_CONFIGURATIONS = 30

Candidates = list[tuple[Direction, float]]


@dataclass(frozen=True)
class Baseline(Method):
    """Like Deep Noir, takes its best trial on the train examples, or none if none helps."""

    mask = "none"

    @abstractmethod
    def candidates(self, recording: Recording) -> Candidates:
        """The directions to try, each with its magnitude."""

    def fit(self, recording: Recording) -> VectorSearch:
        trier, targets = Trier(recording, {}), recording.sample_targets
        trials, candidates = [Trial.unsteered(recording)], self.candidates(recording)
        trials += trier.attempt(candidates, "baseline")
        best = select(trials, targets, stats.class_weights(targets))
        vectors = trier.vector(best.direction, best.magnitude) if best.direction else {}
        temperature = rough_temperature(recording, trials, self.mask, "answer")
        steering = replace(constant_steering(recording, vectors), temperature=temperature)
        return VectorSearch.of(recording, steering, tabulate(trials, [best], targets))

    def _directions(
        self, recording: Recording, layer: int, heads: Sequence[int] = ()
    ) -> list[Direction]:
        weights = stats.class_weights(recording.sample_targets)
        head_sets = {layer: [tuple(sorted(heads))]}
        return masked_directions(recording, head_sets, self.mask, recording.unsteered, weights)


class RepE(Baseline):
    """The difference of the class means, unmasked, entering the middle layer."""

    name = "repe"
    title = "RepE"
    colour = theme.GREEN

    def candidates(self, recording: Recording) -> Candidates:
        middle = max(recording.net.n_layers // 2 - 1, 0)
        return list(product(self._directions(recording, middle), [UNCALIBRATED]))


class RepEGrid(Baseline):
    """The difference of the class means, tried at evenly spaced layers and several magnitudes."""

    name = "repe-grid"
    title = "RepE with a grid search"
    colour = theme.ORANGE

    def candidates(self, recording: Recording) -> Candidates:
        layers = np.unique(np.linspace(0, recording.net.n_layers - 1, _GRID_LAYERS).round())
        directions = [one for layer in layers for one in self._directions(recording, int(layer))]
        return list(product(directions, _GRID_MAGNITUDES))


class RandomSearch(Baseline):
    """Deep Noir's kind of direction, with the layer, heads, sign and magnitude drawn at random."""

    name = "random-search"
    title = "random search"
    colour = theme.SKY
    mask = "heads"

    def candidates(self, recording: Recording) -> Candidates:
        net, rng, candidates = recording.net, seeded(recording.seed), []
        for _ in range(_RANDOM_CONFIGURATIONS):
            heads = rng.permutation(net.n_heads)[: rng.choice(HEAD_COUNTS)].tolist()
            if directions := self._directions(recording, int(rng.integers(net.n_layers)), heads):
                direction = directions[rng.integers(len(directions))]
                candidates.append((direction, rng.uniform(LOWEST, HIGHEST)))
        return candidates
