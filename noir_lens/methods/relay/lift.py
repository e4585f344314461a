"""Making the model say the label: a lift of all labels' logits, on the task's prompts alone."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.core import stats
from noir_lens.core.storage import Saved
from noir_lens.engine import VIEWS, Edit
from noir_lens.engine.recording import Recording
from noir_lens.steering.base import Views

_TEMPLATE_VIEWS = [VIEWS.index("answer"), VIEWS.index("question")]
_HEADS = 8
_NEAR, _FAR = 0.27, 0.7  # the least and the most that a gate's radius may be
_LEAD = 1.0  # in logits, of the best label over every other token
_STEPS = 8
_LONGEST_STEP = 0.2  # as a share of the stream's norm
_RIVALS = 8


@dataclass(frozen=True, eq=False)
class Gate(Saved, tag="relay-gate"):
    """Tells the task's prompts by the heads that show its template alike, whatever the text.

    A head's distance from its centre is in units of its `reach`, the distance of ordinary text.
    """

    layers: Int[Tensor, "2 read"]
    """Of the heads that are read at the answer position, and of those read over the question."""
    heads: Int[Tensor, "2 read"]
    centres: Float[Tensor, "2 read d_head"]
    reach: Float[Tensor, "2 read"]
    radius: float
    """The gate is wide open within this distance, and shut a fifth further out."""

    @classmethod
    def of(cls, views: Views) -> "Gate | None":
        """The gate for some prompts, or `None` if no template sets them apart from other text."""
        template, text = views[:, _TEMPLATE_VIEWS], views[:, [VIEWS.index("text")]]
        centres = template.mean(0)
        distances, reach = (template - centres).norm(dim=-1), (text - centres).norm(dim=-1).mean(0)
        spreads = (distances.amax(0) / reach).nan_to_num(torch.inf).flatten(1)
        best = torch.unravel_index(spreads.argsort(stable=True)[:, :_HEADS], reach.shape[1:])
        place = (torch.arange(2)[:, None], *best)
        gate = cls(best[0], best[1], centres[place], reach[place], _NEAR)
        radius = 1.4 * float(gate.distance(views).max())
        return replace(gate, radius=max(radius, _NEAR)) if radius < _FAR else None

    def distance(self, views: Views) -> Float[Tensor, " example"]:
        """The median over the heads, since a few go far astray on an unusual text."""
        read = views[:, torch.tensor(_TEMPLATE_VIEWS)[:, None], self.layers, self.heads]
        return ((read - self.centres).norm(dim=-1) / self.reach).quantile(0.5, -1).amax(-1)

    def opening(self, views: Views) -> Float[Tensor, "example 1"]:
        """1 for a prompt of the task, and 0 for any other."""
        return (6 - 5 * self.distance(views) / self.radius).clamp(0, 1)[:, None]


def fit_lift(
    recording: Recording,
    writes: Float[Tensor, "example d_model"],
    directions: Float[Tensor, "label d_model"],
) -> Float[Tensor, " d_model"]:
    """A short vector that, added to the sample's `writes`, puts a label above every other token.

    Each step follows the gradient of the labels' lead over the tokens that are then in their way.
    The labels' own `directions` are kept out of it, so that the choice among them stays the same.
    """
    net, labels = recording.net, list(recording.objective.candidates)
    last, lift = net.n_layers - 1, torch.zeros(net.d_model)
    onto_labels, biases = torch.linalg.pinv(directions, 1e-4) @ directions, []
    for step in range(_STEPS + 1):
        edit = Edit({last: writes + lift})
        logits = net.logits(recording.sample.what_if([edit])[0])
        own = logits[:, labels]
        biases.append(stats.mean_logits(own.double().numpy(), recording.sample_targets))
        lift = lift - torch.from_numpy(biases[-1] - biases[0]).float() @ directions
        rivals = logits.index_fill_(1, torch.tensor(labels), -torch.inf).topk(_RIVALS)
        shortfalls = _LEAD + rivals.values[:, 0] - own.amax(1)
        if (needed := shortfalls.quantile(0.98)) <= 0 or step == _STEPS:
            break
        tokens = labels + rivals.indices.unique().tolist()
        slope = _slope_of_lead(recording, edit, tokens, (shortfalls > 0).float())
        slope = slope - slope @ onto_labels
        # A step aims beyond what is needed, since new rivals come up as the old ones fall.
        length = min((needed + _LEAD) / slope.norm(), _LONGEST_STEP * recording.stream_norm(last))
        lift = lift + length * torch.nn.functional.normalize(slope, dim=0)
    return lift


def _slope_of_lead(
    recording: Recording, edit: Edit, tokens: list[int], weights: Float[Tensor, " example"]
) -> Float[Tensor, " d_model"]:
    """The mean gradient of the lead of the labels, which are the first `tokens`, over the rest."""
    n_labels = len(recording.objective.candidates)

    def lead(rows: list[int], final: Tensor) -> Tensor:
        logits = recording.net.logits(final, tokens)
        return (logits[:, :n_labels].mean(1) - logits[:, n_labels:].logsumexp(1)) @ weights[rows]

    return recording.sample.gradients(edit, lead)[0].sum(0) / weights.sum()
