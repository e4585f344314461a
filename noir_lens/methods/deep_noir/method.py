"""The method from end to end.

1. Rank the layers by lens gap and adversarial-head strength.
2. Isolate each top layer's heads by attribution patching.
3. Take the difference of the class means, masked to those heads, as the direction.
4. Search each direction for its best magnitude.
5. Select the most accurate trial; ties go to fewer heads, then to the lower magnitude.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
from torch import Tensor

from noir_lens.core import limits, stats
from noir_lens.core.messages import NoirLensError, check_choice, check_whole
from noir_lens.engine import Keep
from noir_lens.engine.recording import POSITIONS, Recording
from noir_lens.instruments.heads import score_heads
from noir_lens.methods.deep_noir.directions import MASKS, Direction, masked_directions
from noir_lens.methods.deep_noir.findings import HEAD_COUNTS, DeepNoirDiscovery
from noir_lens.methods.deep_noir.magnitudes import Trial, Trier, search_magnitudes
from noir_lens.methods.deep_noir.ranking import rank_layers
from noir_lens.methods.deep_noir.selection import (
    rough_temperature,
    select,
    tabulate,
)
from noir_lens.methods.interface import Method
from noir_lens.model import Network
from noir_lens.plots import theme
from noir_lens.steering.constant import constant_steering

_ERROR_WEIGHT = 2.0  # how much more an example counts in the next round, if it is still wrong


@dataclass(frozen=True)
class DeepNoir(Method):
    """Deep Noir improves a model's answers by adding one fixed vector to its residual stream. It
    looks for the layers at which the model makes up its mind, and for the attention heads there
    that sway the answer most. The vector is the difference between the classes' mean activations,
    kept to what those heads can write, and its size is the one that gets the most train examples
    right. Since every input gets the same vector, it mostly corrects a bias between the labels.

    Args:
        mask: "heads" projects the direction onto what the chosen heads can write, "slices" keeps
            an equal slice of the stream's coordinates for each of them, and "none" keeps it whole.
        positions: "answer" adds the vector at the prompt's last token. "all" adds it at every
            token, generated ones included, which is slower to search and is what llama.cpp can run.
        rounds: How many vectors to add at most, each at a new layer for the remaining errors.
        head_counts: The numbers of heads to try in each layer.
        top_layers: How many of the best-ranked layers to search.
        lens_weight: The logit lens's share in a layer's rank. The rest is its heads'.
        layers: Search these layers, whatever their rank.
        magnitude: Use this size, in tenths of the stream's norm, without a search. With just one
            of `layers`, the best steering there is returned whether or not it helps.
    """

    name = "deep-noir"
    title = "Deep Noir"
    colour = theme.BLUE
    by_default = True
    needs_labels = False

    mask: str = "heads"
    positions: str = "answer"
    rounds: int = 1
    head_counts: Sequence[int] = HEAD_COUNTS
    top_layers: int = 5
    lens_weight: float = 0.4
    layers: Sequence[int] | None = None
    magnitude: float | None = None

    def __post_init__(self) -> None:
        check_choice("mask", self.mask, MASKS)
        check_choice("positions", self.positions, POSITIONS)
        if not isinstance(self.rounds, Integral) or not 1 <= int(self.rounds) <= limits.MAX_ROUNDS:
            raise NoirLensError(
                f"rounds={self.rounds} is out of range; use 1 to {limits.MAX_ROUNDS}."
            )
        check_whole("top_layers", self.top_layers, 1)
        for option, least in (("head_counts", 1), ("layers", 0)):
            given = getattr(self, option)  # one number, a list or an array
            if given is not None or option == "head_counts":
                numbers = tuple(np.atleast_1d(given).tolist())
                for number in numbers or [given]:
                    check_whole(option, number, least)
                object.__setattr__(self, option, numbers)
        if self.magnitude is not None and not np.isfinite(self.magnitude):
            raise NoirLensError(f"magnitude={self.magnitude} will not do; use a finite number.")
        if not 0 <= self.lens_weight <= 1:
            raise NoirLensError(f"lens_weight={self.lens_weight} is out of range; use 0 to 1.")

    def needs(self, n_layers: int) -> Keep:
        return Keep(heads=True, replay_from=0, everywhere=self.positions == "all")

    def fit(self, recording: Recording) -> DeepNoirDiscovery:
        net, targets = recording.net, recording.sample_targets
        lens = recording.scores(recording.sample.resid.transpose(0, 1)).swapaxes(0, 1)
        scores = score_heads(recording)
        ranking = rank_layers(lens, scores, self.lens_weight, self.top_layers)

        best = Trial.unsteered(recording)
        trials, chosen, weights = [best], [], stats.class_weights(targets)
        vectors: dict[int, Tensor] = {}
        searched: list[Direction] = []
        fixed = self.magnitude is not None and len(self.layers or ()) == 1
        for number in range(1, self.rounds + 1):
            layers = self._layers(net, ranking.order, used=[entry - 1 for entry in vectors])
            head_sets = {n: [scores.top_heads(n, k) for k in self.head_counts] for n in layers}
            directions = masked_directions(recording, head_sets, self.mask, best.logits, weights)
            trier = Trier(recording, dict(vectors), self.positions, number)
            found = search_magnitudes(trier, directions, best.logits, weights, self.magnitude)
            winner = select([best, *found], targets, weights, forced=fixed)

            trials += found
            searched += directions
            gains = winner.accuracy(targets) > best.accuracy(targets)
            if winner is best or winner.direction is None or not (gains or fixed):
                break
            vectors |= trier.vector(winner.direction, winner.magnitude)
            chosen.append(best := winner)
            weights = _errors_weighted_up(weights, best.logits.argmax(-1) != targets, targets)

        first_round = [trial for trial in trials if trial.round <= 1]
        temperature = rough_temperature(recording, first_round, self.mask, self.positions, fixed)
        steering = constant_steering(recording, vectors, self.positions)
        return DeepNoirDiscovery.of(
            recording,
            replace(steering, temperature=temperature),
            tabulate(trials, chosen, targets),
            ranking=ranking,
            head_scores=scores,
            directions=tuple(searched),
            mask=self.mask,
        )

    def _layers(self, net: Network, ranked: list[int], used: list[int]) -> list[int]:
        """The layers that a round searches."""
        if self.layers:
            if not set(self.layers) <= set(ranked):
                raise NoirLensError(
                    f"layers={self.layers} is out of range; use 0 to {max(ranked)}."
                )
            return [layer for layer in self.layers if layer not in used]
        if self.positions == "all" and len(ranked) > 1:
            used = [0, *used]  # llama.cpp cannot add after block 0, and all positions are for it
        usable = [layer for layer in ranked if net.has_heads(layer) or self.mask != "heads"]
        return [layer for layer in usable if layer not in used][: self.top_layers]


def _errors_weighted_up(weights: np.ndarray, wrong: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Classes keep their equal shares, so that a round cannot win by favouring one."""
    raised = weights * np.where(wrong, _ERROR_WEIGHT, 1)
    return raised / np.bincount(targets, raised)[targets] / len(set(targets))
