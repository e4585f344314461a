"""Rows of tokens that grow, with constant vectors added at every position: what writing needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.engine.attention import attend_from
from noir_lens.engine.packed import record_packed
from noir_lens.engine.packing import token_budget
from noir_lens.engine.passes import check_finite, choose_engine
from noir_lens.model import Network
from noir_lens.tasks.objectives import AmongLabels
from noir_lens.tasks.prompts import Prompts, common_start

Rows = Sequence[list[int]]
Vectors = Mapping[int, Tensor]
"""By the layer that it enters, one vector for all rows, or `[row, d_model]` with one for each."""
Watch = Callable[[int, Tensor], None]
"""Is shown each layer's `[token, d_model]` stream, before anything is added to it."""

_CACHED_TOKENS = 4096


class Decoder:
    """One batch. If it `packs`, it keeps keys and values; if not, it reruns every row whole."""

    def __init__(
        self, net: Network, starts: Rows, width: int, vectors: Vectors, packs: bool
    ) -> None:
        self.net, self._width, self._vectors, self._packs = net, width, vectors, packs
        self._rows: list[list[int]] = [[] for _ in starts]
        self._cache: dict[tuple[int, int], Tensor] = {}
        alike = packs and all(vector.ndim == 1 for vector in vectors.values())
        if shared := common_start(starts) * alike:
            self.feed([starts[0][:shared], *([] for _ in starts[1:])])
            self._rows = [start[:shared] for start in starts]
            for kept in self._cache.values():
                kept[1:, :shared] = kept[0, :shared]
        if any(rest := [start[shared:] for start in starts]):
            self.feed(rest)

    def feed(
        self, more: Rows, watch: Watch | None = None, keep: bool = True
    ) -> Float[Tensor, "token d_model"]:
        """The final stream at each new token, row after row. Without `keep`, they are forgotten."""
        grown = [old + new for old, new in zip(self._rows, more, strict=True)]
        final = (self._packed if self._packs else self._plain)(more, watch or (lambda *_: None))
        check_finite(self.net, final)
        self._rows = grown if keep else self._rows
        return final

    def _packed(self, more: Rows, watch: Watch) -> Tensor:
        net, counts = self.net, torch.tensor([len(new) for new in more])
        steps = torch.arange(int(counts.max()))
        positions = torch.tensor([len(old) for old in self._rows])[:, None] + steps
        row, column = (steps < counts[:, None]).nonzero().T
        position = positions[row, column]
        tokens = torch.tensor([token for new in more for token in new], device=net.device)
        embedded = net.embed(tokens, position.to(net.device))

        def attend(layer: int, queries: Tensor, *keys_and_values: Tensor) -> Tensor:
            seen = []
            for which, new in enumerate(keys_and_values):
                if (layer, which) not in self._cache:
                    self._cache[layer, which] = new.new_zeros(
                        len(more), self._width, *new.shape[1:]
                    )
                self._cache[layer, which][row, position] = new
                seen.append(self._cache[layer, which][:, : int(position.max()) + 1])
            padded = queries.new_zeros(*positions.shape, *queries.shape[1:])
            padded[row, column] = queries
            return attend_from(positions, net.attention_rule(layer), padded, *seen)[row, column]

        stream, every = embedded.stream, torch.arange(len(tokens), device=net.device)
        for layer in range(net.n_layers + 1):
            watch(layer, stream)
            stream = self._steered(layer, row, stream)
            if layer < net.n_layers:
                stream = net.step(layer, stream, embedded, every, partial(attend, layer))
        return stream

    def _plain(self, more: Rows, watch: Watch) -> Tensor:
        streams: list[list[Tensor]] = [[] for _ in range(self.net.n_layers + 1)]

        def visit(row: int, layer: int, stream: Tensor) -> Tensor:
            streams[layer].append(stream[0, len(self._rows[row]) :])
            return self._steered(layer, row, stream)

        for row in (row for row, new in enumerate(more) if new):
            with ExitStack() as hooks:
                for layer in range(len(streams)):
                    hooks.enter_context(self.net.on_stream(layer, partial(visit, row, layer)))
                self.net.run_blocks(self._rows[row] + more[row])
        for layer, parts in enumerate(streams):
            watch(layer, torch.cat(parts))
        rows = torch.tensor([row for row, new in enumerate(more) for _ in new])
        return self._steered(self.net.n_layers, rows, torch.cat(streams[-1]))

    def _steered(self, layer: int, rows: Tensor | int, stream: Tensor) -> Tensor:
        if (vector := self._vectors.get(layer)) is None:
            return stream
        return stream + (vector if vector.ndim == 1 else vector[rows]).to(stream)


def decoders(
    net: Network, starts: Rows, room: int, vectors: Vectors
) -> Iterator[tuple[slice, Decoder]]:
    """Batch by batch, decoders that have read `starts` and can take `room` more tokens a row.

    Call it inside `net.evaluating()`.
    """
    longest = max(starts, key=len) + [step % len(net.embedding) for step in range(room)]
    packs = choose_engine(net, Prompts([longest], AmongLabels(()), (0, 0))) is record_packed
    size = max(1, max(_CACHED_TOKENS, token_budget(net.device)) // len(longest))
    for first in range(0, len(starts), size):
        rows = slice(first, first + size)
        own = {layer: v if v.ndim == 1 else v[rows] for layer, v in vectors.items()}
        yield rows, Decoder(net, starts[rows], len(longest), own, packs)
