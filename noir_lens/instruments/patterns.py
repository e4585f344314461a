"""What chosen heads attend to."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core.messages import NoirLensError
from noir_lens.core.result import Result
from noir_lens.engine.packing import plain_batch_size
from noir_lens.instruments.heads import checked_heads, head_name
from noir_lens.model import Network, as_network
from noir_lens.model.kernels import fast_kernels
from noir_lens.model.memory import check_room
from noir_lens.model.steerable import Stop, on_output
from noir_lens.plots import circuits, sized
from noir_lens.tasks.examples import Examples, check_examples
from noir_lens.tasks.prompts import lone_prompt
from noir_lens.tasks.tokenizing import readable

Heads = tuple[tuple[int, int], ...]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Attention(Result, tag="attention"):
    """Attention patterns. It holds the prompts, as `tokens`."""

    model: str
    heads: Heads
    tokens: tuple[tuple[str, ...], ...]
    patterns: Float[np.ndarray, "example head query key"]
    """Each query's row sums to 1. Both position axes are aligned on the right, padded with NaN."""

    def pattern(self, example: int = 0) -> Float[np.ndarray, "head query key"]:
        """One prompt's patterns, without the padding."""
        if not -len(self.tokens) <= example < len(self.tokens):
            raise NoirLensError(f"There is no example {example}; use 0 to {len(self.tokens) - 1}.")
        length = len(self.tokens[example])
        return self.patterns[example, :, -length:, -length:]

    def to_frame(self) -> pd.DataFrame:
        """A row per example and head: the token that the last position attends to most."""
        rows = [
            (example, layer, head, (key := int(row.argmax())), tokens[key], float(row[key]))
            for example, tokens in enumerate(self.tokens)
            for (layer, head), row in zip(self.heads, self.pattern(example)[:, -1], strict=True)
        ]
        return pd.DataFrame(
            rows, columns=["example", "layer", "head", "position", "token", "weight"]
        )

    def summary(self) -> str:
        first = self.to_frame().head(min(len(self.heads), 4)).itertuples()
        said = "; ".join(
            f"{head_name(x.layer, x.head)} to {x.token!r} ({x.weight:.0%})" for x in first
        )
        which = "first prompt" if len(self.tokens) > 1 else "prompt"
        return f"on {self.model}, the last token of the {which} attends most: in {said}."

    @sized
    def plot(self, example: int = 0) -> Any:
        """One prompt's pattern in each head."""
        names = [head_name(*head) for head in self.heads]
        return circuits.attention(self.pattern(example), names, self.tokens[example], self.model)


def attention(model: Any, task: Examples | str, heads: Iterable[tuple[int, int]]) -> Attention:
    """Read what some heads attend to.

    Args:
        model: A TransformerLens model.
        task: A `Task`, some `Completions`, or one prompt.
        heads: A list of (layer, head) pairs.
    """
    if not isinstance(task, str):
        check_examples(task)
    net = as_network(model)
    prompts = (lone_prompt(model, task) if isinstance(task, str) else task.tokenized(model)).tokens
    chosen, width = checked_heads(heads, net.n_layers, net.n_heads), max(map(len, prompts))
    if lacking := [layer for layer, _ in chosen if not net.has_heads(layer)]:
        raise NoirLensError(f"Layer {lacking[0]} of {net.name} has no attention; choose another.")
    shape = (len(prompts), len(chosen), width, width)
    check_room(4 * np.prod(shape, dtype=float), torch.device("cpu"), "use fewer examples or heads")
    patterns = np.full(shape, np.nan, np.float32)
    with net.evaluating():
        for rows in _of_equal_length(net, prompts):
            length = len(prompts[rows[0]])
            patterns[rows, :, -length:, -length:] = _read(net, [prompts[i] for i in rows], chosen)
    tokens = tuple(readable(model.tokenizer, prompt) for prompt in prompts)
    return Attention(model=net.name, heads=chosen, tokens=tokens, patterns=patterns)


def _of_equal_length(net: Network, prompts: list[list[int]]) -> Iterator[list[int]]:
    lengths = list(map(len, prompts))
    for length, group in groupby(np.argsort(lengths).tolist(), lengths.__getitem__):
        rows, size = list(group), plain_batch_size(net, length)
        yield from (rows[i : i + size] for i in range(0, len(rows), size))


def _read(
    net: Network, prompts: list[list[int]], heads: Heads
) -> Float[Tensor, "example head q k"]:
    seen: dict[tuple[int, int], Tensor] = {}

    def keep(layer: int, pattern: Tensor) -> None:
        seen.update({head: pattern[:, head[1]].float().cpu() for head in heads if head[0] == layer})
        if len(seen) == len(heads):
            raise Stop

    with ExitStack() as hooks, suppress(Stop), fast_kernels(net.device):
        for layer in {layer for layer, _ in heads}:
            hooks.enter_context(
                on_output(net.blocks[layer].attn.hook_pattern, partial(keep, layer))
            )
        net.forward(torch.tensor(prompts, device=net.device))
    if len(seen) < len(heads):
        raise net.unsupported("does not show its attention patterns")
    return torch.stack([seen[head] for head in heads], 1)
