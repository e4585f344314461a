"""What a pass records, and the edits that can be tried on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float
from torch import Tensor

VIEWS = ("answer", "text", "question", "end")
"""Where heads are read: at the answer position, averaged over the text, averaged over what
follows it, and at the first token after it, where models tend to sum the text up."""

Groups = Iterator[tuple[list[int], Tensor]]


def view_weights(
    real: Bool[Tensor, "batch pos"], frame: tuple[int, int]
) -> Float[Tensor, "batch view pos"]:
    """The weights that average each of `VIEWS` over the prompt's real tokens."""
    position, length = real.cumsum(-1) - 1, real.sum(-1, keepdim=True)
    answer = real & (position == length - 1)
    question = real & (position >= length - max(frame[1], 1))
    # The first token is left out even when it is the text's: models park their attention there.
    text = real & (position >= max(frame[0], 1)) & (position < length - frame[1])
    text = torch.where(text.any(-1, keepdim=True), text, answer)
    end = question & (question.cumsum(-1) == 1)
    views = torch.stack([answer, text, question, end], 1).float()
    return views / views.sum(-1, keepdim=True).clamp(min=1)


@dataclass(frozen=True)
class Edit:
    """Things to add, by layer: one for all examples, or one each along a leading axis."""

    stream: Mapping[int, Tensor] = field(default_factory=dict)
    """Added to the stream as it enters a layer."""
    z: Mapping[int, Tensor] = field(default_factory=dict)
    """Added to a layer's `hook_z`."""
    everywhere: bool = False
    """At every position, and not only the answer's."""

    def first_layer(self, n_layers: int) -> int:
        return min([*self.stream, *self.z], default=n_layers)

    def take(self, rows: Sequence[int]) -> "Edit":
        """This edit for some of the examples, with an example axis on everything."""

        def each(additions: Mapping[int, Tensor], ndim: int) -> dict[int, Tensor]:
            return {
                layer: x[list(rows)] if x.ndim > ndim else x.expand(len(rows), *x.shape)
                for layer, x in additions.items()
            }

        return Edit(each(self.stream, 1), each(self.z, 2), self.everywhere)


@dataclass(frozen=True)
class Keep:
    """What a pass keeps. Only `replay_from` and `everywhere` cost memory per token."""

    heads: bool = False
    replay_from: int | None = None
    """The lowest layer at which edits will be tried."""
    everywhere: bool = False
    """Whether some of those edits will be at every position."""


class Replay(ABC):
    """Reruns recorded prompts with edits."""

    @abstractmethod
    def run(self, edits: Sequence[Edit], wanted: Sequence[int] | None = None) -> Groups:
        """Groups of examples, with their final streams as `[edit, example, d_model]`.

        If only some examples are `wanted`, the others are left out where that saves work.
        """


@dataclass(frozen=True)
class Trace:
    """The answer position of some prompts, in float32 on the CPU."""

    resid: Float[Tensor, "example layer d_model"]
    """The stream after each block."""
    heads: Float[Tensor, "example view layer head d_head"] | None = None
    replay: Replay | None = None

    @property
    def views(self) -> Float[Tensor, "example view layer head d_head"]:
        assert self.heads is not None, "recorded without Keep(heads=True)"
        return self.heads

    @property
    def z(self) -> Float[Tensor, "example layer head d_head"]:
        return self.views[:, VIEWS.index("answer")]

    def what_if(self, edits: Sequence[Edit]) -> Float[Tensor, "edit example d_model"]:
        """The final stream at the answer position under each edit."""
        final = torch.empty(len(edits), len(self.resid), self.resid.shape[-1])
        for rows, group in self._groups(edits):
            final[:, rows] = group
        return final

    def gradients(
        self, edit: Edit, objective: Callable[[list[int], Tensor], Tensor]
    ) -> list[Tensor]:
        """The gradient of `objective(rows, final stream)` for each of an edit's tensors."""
        leaves = [x.requires_grad_() for x in (*edit.stream.values(), *edit.z.values())]
        totals = [torch.zeros_like(leaf) for leaf in leaves]
        with torch.enable_grad():
            for rows, final in self._groups([edit]):
                # Unlike `backward`, this leaves no `.grad` on the user's weights.
                # An edit to the heads of a block without attention is unused, and gets zeros.
                value = objective(rows, final[0])
                parts = torch.autograd.grad(value, leaves, materialize_grads=True)
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
        return totals

    def joint_gradients(
        self, edit: Edit, objective: Callable[[Tensor], Tensor]
    ) -> tuple[Float[Tensor, "example d_model"], list[Tensor]]:
        """The final stream, and `gradients` for an objective of all the examples together.

        Only one group's graph is held at a time, so several groups cost a second forward pass.
        """
        leaves = [x.requires_grad_() for x in (*edit.stream.values(), *edit.z.values())]
        held: Tensor | None
        with torch.enable_grad():
            rows, held = next(self._groups([edit]))
        final = torch.empty(self.resid[:, -1].shape)
        if len(rows) == len(final):
            final[rows] = held[0].detach()
        else:
            held = None
            with torch.no_grad():
                (final,) = self.what_if([edit])
        with torch.enable_grad():
            point = final.clone().requires_grad_()
            (slopes,) = torch.autograd.grad(objective(point), point)
        size = float(slopes.norm()) or 1.0  # small slopes would underflow in float16
        if held is None:
            parts = self.gradients(edit, lambda rows, x: (x * slopes[rows] / size).sum())
        else:
            parts = list(torch.autograd.grad(held, leaves, slopes[None, rows] / size))
        return final, [size * part for part in parts]

    def _groups(self, edits: Sequence[Edit]) -> Groups:
        assert self.replay is not None, "recorded without Keep(replay_from=...)"
        return self.replay.run(edits)

    @staticmethod
    def join(parts: Iterable[tuple[Sequence[int], "Trace"]], n: int) -> "Trace":
        """Traces of some rows each, as one of all `n` rows. It cannot be replayed."""
        whole = None
        for rows, part in parts:
            if whole is None:
                heads = None if part.heads is None else torch.empty(n, *part.heads.shape[1:])
                whole = Trace(torch.empty(n, *part.resid.shape[1:]), heads)
            whole.resid[list(rows)] = part.resid
            if whole.heads is not None:
                whole.heads[list(rows)] = part.views
        assert whole is not None
        return whole
