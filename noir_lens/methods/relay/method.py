"""The relay: a linear probe, wired from the heads that hold the answer to the model's output.

1. Rank every head below the last block, in each of `VIEWS`, by a probe's leave-one-out error.
2. Fit one probe on the best of them, weighted by rank. Its output is the score.
3. Find the directions into the last block that move each label's logit and no other label's.
4. Write `strength * score` along them, less the model's bias between the labels.
5. Choose the strength on out-of-fold scores, with steps 1 and 2 repeated inside each fold.
6. Lift the labels above all other tokens, on the prompts that have the task's template.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.messages import NoirLensError
from noir_lens.engine import Edit, Keep, Trace
from noir_lens.engine.recording import Recording
from noir_lens.instruments.heads import head_name
from noir_lens.methods.discoveries import Discovery
from noir_lens.methods.interface import Method
from noir_lens.methods.relay.lift import Gate, fit_lift
from noir_lens.methods.relay.reader import cross_validated_reader
from noir_lens.methods.relay.wiring import RelaySteering
from noir_lens.plots import theme
from noir_lens.steering.origin import Origin

_STRENGTHS = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0)
_SMALL_SHARE = 0.2  # once the model's own margin has less say than this, the edit is large enough
_HARDENED_SHARE = 0.1  # the same for a hardened relay, since an attack sways that margin most
_EVIDENCE = 4.0  # nats over all examples that the model's own margin must earn for a full share


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RelayDiscovery(Discovery, tag="relay-discovery"):
    steering: RelaySteering

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The (layer, head) pairs that are read for the answer, best first."""
        return self.steering.heads

    def describe(self) -> str:
        best = ", ".join(head_name(*head) for head in self.heads[:3])
        return f"reads {len(self.heads)} heads, most of all {best}"

    def readouts(self) -> dict[str, Callable[[Trace], Float[np.ndarray, "example label"]]]:
        """The relay's own probe, with nothing written into the model."""
        return {"reader": lambda trace: self.steering.reader.score(trace.views).numpy()}


class Relay(Method):
    """The relay trains a linear probe on the attention heads from which the label can be read, and
    adds the probe's answer to the residual stream, so that the model itself says that label. Unlike
    a constant vector, its edit depends on the input. It needs hooks, and is about as accurate as
    its probe.

    It has no settings.
    """

    name = "relay"
    title = "the relay"
    colour = theme.RED
    by_default = True

    def needs(self, n_layers: int) -> Keep:
        return Keep(heads=True, replay_from=n_layers - 1)

    def fit(self, recording: Recording) -> RelayDiscovery:
        return _fit(recording)


def _fit(recording: Recording) -> RelayDiscovery:
    rows, targets = recording.sample_rows, recording.sample_targets
    last = recording.net.n_layers - 1
    if not last:
        raise NoirLensError(
            "The relay reads below the last block; use a model of 2 layers or more."
        )
    reader, unseen_scores = cross_validated_reader(recording)
    scores, directions = unseen_scores[rows], _label_directions(recording)
    unsteered = recording.unsteered

    def replay(biases: Tensor) -> np.ndarray:
        return recording.what_if([Edit({last: write}) for write in (wanted - biases) @ directions])

    def bias_of(logits: np.ndarray) -> Tensor:
        return torch.from_numpy(stats.mean_logits(logits, targets)).float()[..., None, :]

    strengths = torch.tensor(_STRENGTHS)[:, None, None]
    wanted = strengths * scores
    # The last block is not linear, so measure the bias that is left, and take that off too.
    biases = bias_of(unsteered) + bias_of(replay(bias_of(unsteered)) - wanted.numpy())
    writes = (strengths * reader.score(recording.sample.views) - biases) @ directions
    own, written = (_spread(x) for x in (unsteered, scores.numpy()))

    def trial(stage: str, strength: float, logits: np.ndarray, write: Tensor) -> dict[str, Any]:
        temperature = stats.fit_temperature(logits, targets)
        return {
            "stage": stage,
            "strength": strength,
            "relative_norm": float(write.norm(dim=-1).quantile(0.5)) / recording.stream_norm(last),
            "own_share": own / (own + strength * written + 1e-12),
            "balanced_accuracy": float(stats.balanced_accuracy(logits, targets)),
            "auroc": float(stats.auroc(logits, targets)),
            "log_loss": float(stats.log_loss(logits / temperature, targets)),
            "temperature": temperature,
        }

    trials = [trial("unsteered", 0.0, unsteered, 0 * writes[0])]
    for one in zip(_STRENGTHS, replay(biases), writes, strict=True):
        trials.append(trial("out-of-fold scores", *one))
    best = _smallest_good_trial(pd.DataFrame(trials), targets, hardened=reader.guard is not None)
    strength, bias, lift = trials[best]["strength"], biases[best - 1, 0] * bool(best), None
    if gate := Gate.of(recording.trace.views[:, :, :-1]) if best else None:
        unseen = (strength * scores - bias) @ directions
        lift = fit_lift(recording, unseen, directions)
        (lifted,) = recording.what_if([Edit({last: unseen + lift})])
        trials.append(trial("with the lift", strength, lifted, writes[best - 1] + lift))
        best = len(trials) - 1
    steering = RelaySteering(
        origin=Origin.of(recording),
        relative_norm=trials[best]["relative_norm"],
        temperature=trials[best]["temperature"],
        reader=reader,
        frame=recording.prompts.frame,
        directions=directions,
        bias=bias,
        strength=strength,
        gate=gate,
        lift=lift,
        veil=recording.veil if best else None,
    )
    table = pd.DataFrame(trials).assign(chosen=np.arange(len(trials)) == best)
    return RelayDiscovery.of(recording, steering, table)


def _label_directions(recording: Recording) -> Float[Tensor, "label d_model"]:
    """The shortest edits that, to first order, add 1 to one label's centred logit."""
    net, label_ids = recording.net, recording.objective.candidates
    net.check_differentiable()
    centring = torch.eye(len(label_ids)) - 1 / len(label_ids)

    def mean_gradient(contrast: Tensor) -> Tensor:
        def total(_rows: list[int], final: Tensor) -> Tensor:
            return (net.logits(final, label_ids) @ contrast).sum()

        nudge = Edit({net.n_layers - 1: torch.zeros(net.d_model)})
        return recording.sample.gradients(nudge, total)[0] / len(recording.sample_rows)

    with net.evaluating():
        slopes = torch.stack([mean_gradient(contrast) for contrast in centring[:-1]]).double()
    slopes = torch.cat([slopes, -slopes.sum(0, keepdim=True)])
    return torch.linalg.pinv(slopes, 1e-6).T.float().contiguous()


def _spread(logits: Float[np.ndarray, "example label"]) -> float:
    """How much the differences between the labels vary over the examples."""
    return float((logits - logits.mean(1, keepdims=True)).var(0).mean() ** 0.5)


def _smallest_good_trial(trials: pd.DataFrame, targets: np.ndarray, hardened: bool) -> int:
    """The row of the strength to use, or row 0 if steering does not help.

    A small edit leaves the model's own margin a say. That is a gain where the margin is good, but
    on 50 examples it often looks good by luck, so its share has a price. Once that share is
    small, a larger edit only disturbs the other tokens.
    """
    size, steered = stats.effective_size(targets), trials[1:]
    small = _HARDENED_SHARE if hardened else _SMALL_SHARE
    needed = steered[steered["own_share"].shift(fill_value=1.0) > small]
    needed = needed[-1:] if hardened else needed
    best = int((needed["log_loss"] + _EVIDENCE / size * needed["own_share"]).idxmin())
    accuracy, loss = trials["balanced_accuracy"], trials["log_loss"]
    beats_unsteered = (accuracy[best], -loss[best]) > (accuracy[0], -loss[0])
    # A low bar, of one standard error: on few examples a real effect seldom shows more.
    separates = trials["auroc"][best] > 0.5 + stats.auroc_noise(targets)
    beats_chance = separates and accuracy[best] > stats.chance(targets)
    return best if beats_unsteered and beats_chance else 0
