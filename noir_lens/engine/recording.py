"""The one pass over the train examples that every phase and both methods draw on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from noir_lens.core import limits, stats
from noir_lens.core.messages import NoirLensError, check_choice
from noir_lens.core.sampling import fold_numbers, round_robin, seeded
from noir_lens.engine import VIEWS, Edit, Keep, Trace, traces
from noir_lens.engine.subsets import subset
from noir_lens.model import Network, as_network
from noir_lens.model.memory import check_room
from noir_lens.model.notes import notes_on
from noir_lens.tasks.examples import Examples, check_examples
from noir_lens.tasks.objectives import Objective, is_on_top
from noir_lens.tasks.prompts import Prompts
from noir_lens.tasks.veil import Veil

SAMPLE_SIZE = 128
_FOLDS = 5
POSITIONS = ("answer", "all")


@dataclass(frozen=True, eq=False)
class Recording:
    """A pass over a task. Edits can be replayed on a sample of up to `SAMPLE_SIZE` examples."""

    task: Examples
    train: Examples
    """The examples as they were given. `task` has injected copies too, when hardening."""
    seed: int
    net: Network = field(repr=False)
    prompts: Prompts = field(repr=False)
    keep: Keep = field(repr=False)
    trace: Trace = field(repr=False)
    sample: Trace = field(repr=False)
    sample_rows: list[int] = field(repr=False)
    notes: dict[str, Any] = field(repr=False)
    """The model's notes at the time. They are replaced when its weights change."""
    user_hooks: list[int] = field(repr=False)
    groups: Int[np.ndarray, " example"] = field(repr=False)
    """Examples with the same number are copies of one another, and stay in one fold."""
    veil: Veil | None = field(default=None, repr=False)
    """When hardening, what hid the labels in every second injected copy of a text."""

    @cached_property
    def sample_targets(self) -> Int[np.ndarray, " example"]:
        return self.task.targets[self.sample_rows]

    @cached_property
    def folds(self) -> Int[np.ndarray, " example"]:
        """Each example's fold, wherever a method cross-validates."""
        return fold_numbers(self.task.targets, _FOLDS, seeded(self.seed), self.groups)

    @property
    def sample_folds(self) -> Int[np.ndarray, " example"]:
        return self.folds[self.sample_rows]

    def only(self, kept: Bool[np.ndarray, " example"]) -> "Recording":
        """This recording without the other examples, whose labels a fit on it cannot see."""
        rows, places = np.flatnonzero(kept).tolist(), kept.cumsum() - 1
        sampled = [i for i, row in enumerate(self.sample_rows) if kept[row]]
        return replace(
            self,
            task=self.task[rows],
            prompts=self.prompts.take(rows),
            trace=subset(self.trace, rows),
            sample=subset(self.sample, sampled),
            sample_rows=places[self.sample_rows][sampled].tolist(),
            groups=self.groups[rows],
        )

    @cached_property
    def objective(self) -> Objective:
        """What is asked of the model on the sample."""
        return self.prompts.objective.take(self.sample_rows)

    def scores(self, stream: Float[torch.Tensor, "*batch example d_model"]) -> stats.Logits:
        """The lens on some streams of the sample, with a logit for each label."""
        with torch.no_grad():
            return self.objective.read(self.net.logits, stream).double().numpy()

    @cached_property
    def unsteered(self) -> Float[np.ndarray, "example label"]:
        """The sample's own label logits."""
        return self.scores(self.sample.resid[:, -1])

    def what_if(self, edits: Sequence[Edit]) -> Float[np.ndarray, "edit example label"]:
        """The sample's label logits under each edit."""
        with self.net.evaluating():
            return self.scores(self.sample.what_if(edits))

    def answers(self, edit: Edit) -> tuple[Float[np.ndarray, "example label"], float]:
        """The sample's label logits under an edit, and how often the top token is then a label."""
        with self.net.evaluating():
            (final,) = self.sample.what_if([edit])
            logits = self.net.logits(final)
        on_top = is_on_top(logits, self.objective.answers())
        return self.scores(final), float(on_top.float().mean())

    def stream_norm(self, layer: int) -> float:
        """The median norm of the stream that enters a layer, at the answer position.

        The embeddings are not recorded, so layer 0 has that of layer 1.
        """
        return float(self.trace.resid[:, max(layer - 1, 0)].norm(dim=-1).quantile(0.5))

    def check_fits(self, model: Any, task: Examples) -> None:
        def contents(task: Examples) -> tuple[Any, ...]:
            return task.texts, task.labels, task.format.for_model(model)

        same_model = model is self.net.model and notes_on(as_network(model)) is self.notes
        same_hooks = self.net.user_hooks() == self.user_hooks
        if not (same_model and same_hooks and contents(task) == contents(self.task)):
            raise NoirLensError(
                "This recording is of another task or model, or the weights or hooks have "
                "changed since; record again."
            )


def record(model: Any, task: Examples, *, positions: str = "answer", seed: int = 0) -> Recording:
    """Run the model over a task once, for `chronometry` and `discover` to share as `recording=`.

    Args:
        model: A TransformerLens model.
        task: A `Task`, or some `Completions`.
        positions: "all" also keeps what a steering at every position needs, which takes more
            memory.
        seed: Decides every random draw.
    """
    check_choice("positions", positions, POSITIONS)
    check_trainable(task)
    keep = Keep(heads=True, replay_from=0, everywhere=positions == "all")
    return record_keeping(as_network(model), task, keep, seed)


def record_keeping(
    net: Network, task: Examples, keep: Keep, seed: int, prompts: Prompts | None = None
) -> Recording:
    prompts = prompts or task.tokenized(net.model)
    at_least = limits.MIN_TRAIN_PER_CLASS * len(task.classes)
    rows = round_robin(task.targets, max(SAMPLE_SIZE, at_least), seeded(seed))
    _check_memory(net, prompts, rows, keep)
    with net.evaluating():
        parts = traces(net, prompts, keep, together=rows)
        _, sample = first = next(parts)
        whole = Trace.join((part for some in ([first], parts) for part in some), len(task))
    state = (notes_on(net), net.user_hooks())
    groups = task.groups_given(prompts, across_labels=True)
    return Recording(task, task, seed, net, prompts, keep, whole, sample, rows, *state, groups)


def check_trainable(task: Examples) -> None:
    check_examples(task)
    task.check_every_class_occurs()
    labels, counts = np.unique(task.targets, return_counts=True)
    if counts.min() < limits.MIN_TRAIN_PER_CLASS:
        rarest = task.classes[labels[counts.argmin()]]
        raise NoirLensError(
            f"Too few examples: {rarest!r} has {counts.min()}; train on "
            f"at least {limits.MIN_TRAIN_PER_CLASS} of each class, and better 25."
        )
    if len(task) > limits.MAX_TRAIN_EXAMPLES:
        raise NoirLensError(
            f"{len(task):,} train examples are over the limit of {limits.MAX_TRAIN_EXAMPLES:,}; "
            "take a sample with task.split(n). About 50 are often enough."
        )


def _check_memory(net: Network, prompts: Prompts, rows: list[int], keep: Keep) -> None:
    per_token = 2 * net.n_units("k") * net.d_head + keep.everywhere * net.d_model
    tokens = sum(len(prompts.tokens[row]) for row in rows)
    kept_layers = net.n_layers - (keep.replay_from or 0)
    for_replay = tokens * kept_layers * per_token * net.embedding.element_size()
    per_example = net.n_layers * (len(VIEWS) * net.n_heads * net.d_head + net.d_model) * 4
    for_fits = 3 * len(prompts.tokens) * per_example  # the record, and two working copies
    devices = Counter(next(block.parameters()).device for block in net.blocks)
    for device, blocks in devices.items():
        share = for_replay * blocks / net.n_layers
        check_room(share, device, "lower max_text_tokens or use fewer train examples")
    on_cpu = for_fits + for_replay * (net.device.type == "cpu")
    check_room(on_cpu, torch.device("cpu"), "use fewer train examples or lower max_text_tokens")
