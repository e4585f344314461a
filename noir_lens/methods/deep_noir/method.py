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
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from noir_lens import plots
from noir_lens.core import limits, stats
from noir_lens.core.messages import NoirLensError, check_choice, check_whole
from noir_lens.engine.recording import POSITIONS, Recording
from noir_lens.instruments.heads import HeadScores, score_heads
from noir_lens.methods.deep_noir.directions import MASKS, Direction, masked_directions
from noir_lens.methods.deep_noir.magnitudes import Trial, Trier, search_magnitudes
from noir_lens.methods.deep_noir.ranking import LayerRanking, rank_layers
from noir_lens.methods.deep_noir.selection import out_of_fold_logits, select, tabulate
from noir_lens.methods.interface import Discovery
from noir_lens.steering.constant import ConstantSteering, constant_steering

_ERROR_WEIGHT = 2.0  # how much more an example counts in the next round, if it is still wrong


@dataclass(frozen=True)
class Settings:
    """Deep Noir's options. The last five are the paper's constants, there to be ablated."""

    mask: str = "heads"
    positions: str = "answer"
    rounds: int = 1
    head_counts: Sequence[int] = (1, 2, 4)
    top_layers: int = 5
    lens_weight: float = 0.4
    layers: Sequence[int] | None = None
    """Search these layers, whatever their rank."""
    magnitude: float | None = None
    """Use this magnitude, without a search."""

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


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DeepNoirDiscovery(Discovery, tag="deep-noir-discovery"):
    """The steering, and each phase's result: `ranking`, `head_scores`, `directions`, `trials`."""

    steering: ConstantSteering
    ranking: LayerRanking
    head_scores: HeadScores
    directions: tuple[Direction, ...]
    mask: str

    @property
    def layer(self) -> int | None:
        """The layer whose heads were chosen, in the first round. The vector enters the next."""
        return int(self.chosen["layer"].iloc[0]) if self.helps else None

    @property
    def heads(self) -> tuple[int, ...]:
        return tuple(self.chosen["heads"].iloc[0])

    def describe(self) -> str:
        return "; then ".join(
            f"layer {row.layer}, heads {list(row.heads)}, magnitude {row.magnitude:.3g}"
            for row in self.chosen.itertuples()
        )

    def plot(self) -> Any:
        """The magnitude search, with every trial."""
        return plots.magnitude_search(self.trials)


def find_vector(recording: Recording, settings: Settings) -> DeepNoirDiscovery:
    net, targets = recording.net, recording.sample_targets
    if not set(settings.layers or ()) <= set(range(net.n_layers)):
        raise NoirLensError(
            f"layers={settings.layers} is out of range; use 0 to {net.n_layers - 1}."
        )
    lens = recording.label_logits(recording.sample.resid)
    scores = score_heads(net, recording.sample, recording.prompts.label_ids, targets)
    ranking = rank_layers(lens, scores, settings.lens_weight, settings.top_layers)

    # llama.cpp cannot add after block 0, and running there is what all positions are for.
    order = [n for n in ranking.order if n or settings.positions == "answer" or net.n_layers == 1]
    order = [n for n in order if net.has_heads(n) or settings.mask != "heads"]

    best = Trial(None, 0.0, "unsteered", lens[:, -1], round=0)
    trials, chosen, weights = [best], [], stats.class_weights(targets)
    vectors: dict[int, Tensor] = {}
    searched: list[Direction] = []
    for number in range(1, settings.rounds + 1):
        unused = [n for n in settings.layers or order if n + 1 not in vectors]
        layers = unused if settings.layers else unused[: settings.top_layers]
        head_sets = {n: [scores.top_heads(n, k) for k in settings.head_counts] for n in layers}
        directions = masked_directions(recording, head_sets, settings.mask, best.logits, weights)
        trier = Trier(recording, dict(vectors), settings.positions, number)
        found = search_magnitudes(trier, directions, best.logits, weights, settings.magnitude)
        winner = select([best, *found], targets, weights)

        trials += found
        searched += directions
        if winner.direction is None or winner.accuracy(targets) <= best.accuracy(targets):
            break
        vectors |= trier.vector(winner.direction, winner.magnitude)
        chosen.append(best := winner)
        weights = _errors_weighted_up(weights, best.logits.argmax(-1) != targets, targets)

    kept = [trial for trial in trials if trial.round <= len(chosen)]
    unseen = out_of_fold_logits(kept, targets, recording.sample_folds)
    steering = constant_steering(recording, vectors, settings.positions)
    return DeepNoirDiscovery(
        steering=replace(steering, temperature=stats.fit_temperature(unseen, targets)),
        trials=_marked(tabulate(trials, targets), trials, chosen or trials[:1]),
        train_accuracy=float(stats.balanced_accuracy(unseen, targets)),
        unsteered_train_accuracy=trials[0].accuracy(targets),
        n_searched=len(targets),
        ranking=ranking,
        head_scores=scores,
        directions=tuple(searched),
        mask=settings.mask,
    )


def _errors_weighted_up(weights: np.ndarray, wrong: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Classes keep their equal shares, so that a round cannot win by favouring one."""
    raised = weights * np.where(wrong, _ERROR_WEIGHT, 1)
    return raised / np.bincount(targets, raised)[targets] * stats.chance(targets)


def _marked(table: pd.DataFrame, trials: list[Trial], chosen: list[Trial]) -> pd.DataFrame:
    return table.assign(chosen=[trial in chosen for trial in trials])
