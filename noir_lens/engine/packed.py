"""The fast engine: prompts packed without padding, and edits replayed on one token each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from noir_lens.engine.attention import Cache, attend_within
from noir_lens.engine.packing import Pack, batches, token_budget
from noir_lens.engine.trace import Edit, Groups, Keep, Replay, Trace, view_weights
from noir_lens.model import Network
from noir_lens.model.network import Embedded
from noir_lens.model.steerable import Stop
from noir_lens.tasks.prompts import Prompts

Finals = Float[Tensor, "edit example d_model"]


def record_packed(net: Network, prompts: Prompts, keep: Keep, edit: Edit) -> Trace:
    passes, parts = [], []
    for rows in batches(prompts.tokens, net.device):
        passes.append(batch := _Pass(net, prompts.take(rows), rows))
        parts.append((rows, batch.record(keep, edit.take(rows))))
    whole = Trace.join(parts, len(prompts.tokens))
    return Trace(whole.resid, whole.heads, _PackedReplay(net, prompts, passes, whole.resid))


class _Pass:
    """One pack on its way through the blocks, and what it leaves behind for replays."""

    def __init__(self, net: Network, prompts: Prompts, rows: list[int]) -> None:
        self.net, self.rows, self.frame = net, rows, prompts.frame
        self.pack = Pack.of(prompts.tokens, net.device)
        self.embedded = net.embed(self.pack.tokens, self.pack.positions)
        self.caches: dict[int, Cache] = {}
        self.streams: dict[int, Tensor] = {}

    def record(self, keep: Keep, edit: Edit) -> Trace:
        return self._sweep(0, self.embedded.stream, keep, edit)

    def rerun(self, edit: Edit) -> Float[Tensor, "example d_model"]:
        """Every token again, from the edit's first layer on."""
        start = _start(self.net, edit)
        return self._sweep(start, self.streams[start], Keep(), edit.take(self.rows)).resid[:, -1]

    def stream_of(self, row: int, layer: int) -> Float[Tensor, "pos d_model"]:
        """One whole prompt, as it was recorded entering a layer."""
        pack, stream, place = self.pack, self.streams[layer], self.rows.index(row)
        own = pack.own[place, pack.real[place]].to(stream.device)
        return torch.cat([stream[: pack.shared], stream[own]])

    def _sweep(self, start: int, stream: Tensor, keep: Keep, edit: Edit) -> Trace:
        net, pack, last = self.net, self.pack, self.net.n_layers - 1
        everyone, answers = torch.arange(len(stream), device=net.device), pack.answers
        first_kept = net.n_layers if keep.replay_from is None else min(keep.replay_from, last)
        resid, heads, caches = [], [], {}

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            rule = net.attention_rule(layer)
            if layer >= first_kept or layer == last:
                caches[layer] = Cache.of(pack, rule, keys, values)
            if layer < last or keep.heads:
                z = attend_within(pack, rule, queries, keys, values)
            if keep.heads:
                weights = self._view_weights.to(z.device)
                heads.append(einsum(weights, z.float(), "b view t, t h d -> b view h d").cpu())
            if layer == last:
                raise Stop
            return z

        def attend_from_answers(*projections: Tensor) -> Tensor:
            return caches[last].attend(*(x[None] for x in projections))[0]

        for layer in range(start, last + 1):
            if keep.everywhere and layer >= first_kept:
                self.streams[layer] = stream
            stream = self._edited(stream, edit, layer)
            with suppress(Stop):
                stream = net.step(layer, stream, self.embedded, everyone, partial(attend, layer))
            resid.append(stream[answers.to(stream.device)])
        # No later block reads the other tokens, so only the answers finish the last one.
        final = net.step(last, resid.pop(), self.embedded, answers, attend_from_answers)
        resid.append(final + edit.stream.get(last + 1, torch.zeros(())).to(final))
        self.caches |= {layer: one for layer, one in caches.items() if layer >= first_kept}
        stacked = torch.stack([x.float().cpu() for x in resid], 1)
        return Trace(stacked, torch.stack(heads, 2) if heads else None)

    def _edited(self, stream: Tensor, edit: Edit, layer: int) -> Tensor:
        if layer not in edit.stream:
            return stream
        addition = edit.stream[layer].to(stream)
        if edit.everywhere:
            return stream + addition[0]
        return stream.index_add(0, self.pack.answers.to(stream.device), addition)

    @cached_property
    def _view_weights(self) -> Float[Tensor, "example view token"]:
        pack = self.pack
        start = torch.arange(pack.shared, device=pack.own.device).expand(len(pack.own), -1)
        real = torch.cat([torch.ones_like(start, dtype=torch.bool), pack.real], 1)
        weights = view_weights(real, self.frame)
        places = torch.cat([start, pack.own], 1)[:, None].expand_as(weights)
        packed = weights.new_zeros(*weights.shape[:2], len(pack.tokens))
        return packed.scatter_add(2, places, weights)


class _PackedReplay(Replay):
    def __init__(self, net: Network, prompts: Prompts, passes: list[_Pass], resid: Tensor) -> None:
        self.net, self.prompts, self.passes = net, prompts, passes
        self.rows = [row for batch in passes for row in batch.rows]
        self.resid = resid[self.rows]

    def run(self, edits: Sequence[Edit], wanted: Sequence[int] | None = None) -> Groups:
        if all(edit.everywhere for edit in edits):  # a pack at a time, so that graphs stay small
            starts = {_start(self.net, edit) for edit in edits}
            for batch in self.passes if wanted is None else self._repacked(wanted, starts):
                yield batch.rows, torch.stack([batch.rerun(edit) for edit in edits])
        else:
            asked = set(self.rows if wanted is None else wanted)
            places = [place for place, row in enumerate(self.rows) if row in asked]
            yield [self.rows[place] for place in places], self._together(edits, places)

    def _repacked(self, wanted: Sequence[int], layers: set[int]) -> Iterator[_Pass]:
        """Some of the prompts in packs of their own, ready to be rerun from these layers."""
        home = {row: batch for batch in self.passes for row in batch.rows}
        for places in batches(self.prompts.take(wanted).tokens, self.net.device):
            rows = [wanted[place] for place in places]
            with torch.no_grad():
                batch = _Pass(self.net, self.prompts.take(rows), rows)
            shared = batch.pack.shared
            for layer in layers:
                first, *others = (home[row].stream_of(row, layer) for row in rows)
                batch.streams[layer] = torch.cat([first, *(x[shared:] for x in others)])
            yield batch

    def _together(self, edits: Sequence[Edit], places: list[int]) -> Finals:
        """For the examples at these places of `rows`."""
        # Edits that start late are replayed together, and skip the blocks below them.
        starts = [edit.first_layer(self.net.n_layers) for edit in edits]
        order = sorted(range(len(edits)), key=lambda i: (edits[i].everywhere, starts[i]))
        size = max(1, token_budget(self.net.device) // len(places))
        finals = []
        for everywhere, group in groupby((edits[i] for i in order), lambda edit: edit.everywhere):
            alike = list(group)
            if everywhere:
                finals += [self._all_tokens(edit)[None, places] for edit in alike]
            else:
                finals += [
                    self._answers(alike[i : i + size], places) for i in range(0, len(alike), size)
                ]
        return torch.cat(finals)[torch.tensor(order).argsort()]

    def _all_tokens(self, edit: Edit) -> Float[Tensor, "example d_model"]:
        return torch.cat([batch.rerun(edit) for batch in self.passes])

    def _answers(self, edits: Sequence[Edit], places: list[int]) -> Finals:
        """Replay edits that are sorted by first layer. Each joins the batch at its own."""
        net, waiting = self.net, [edit.take([self.rows[i] for i in places]) for edit in edits]
        running: list[Edit] = []
        streams: list[Tensor] = []
        for layer in range(waiting[0].first_layer(net.n_layers), net.n_layers + 1):
            while waiting and waiting[0].first_layer(net.n_layers) == layer:
                running.append(waiting.pop(0))
                recorded = self.resid[:, layer - 1] if layer else self._embedded.stream
                streams.append(
                    recorded[places].to(streams[0] if streams else self._embedded.stream)
                )
            stream = _stacked(streams, [edit.stream.get(layer) for edit in running])
            if layer < net.n_layers:
                rows = torch.tensor(places, device=net.device).repeat(len(running))
                attend = partial(self._attend, layer, running, places)
                flat = net.step(layer, stream.flatten(0, 1), self._embedded, rows, attend)
                streams = list(flat.view_as(stream))
        return stream.float().cpu()

    def _attend(
        self, layer: int, edits: list[Edit], places: list[int], *projections: Tensor
    ) -> Tensor:
        def of_everyone(some: Tensor) -> Tensor:
            """With zeros for the other examples, which costs less than copying the caches."""
            some = some.unflatten(0, (len(edits), -1))
            if len(places) == len(self.rows):
                return some
            zeros = some.new_zeros(len(edits), len(self.rows), *some.shape[2:])
            return zeros.index_copy(1, torch.tensor(places, device=some.device), some)

        sizes = [len(batch.rows) for batch in self.passes]
        by_batch = (of_everyone(x).split(sizes, 1) for x in projections)
        pairs = zip(self.passes, *by_batch, strict=True)
        z = torch.cat([batch.caches[layer].attend(*qkv) for batch, *qkv in pairs], 1)
        return _stacked(list(z[:, places]), [edit.z.get(layer) for edit in edits]).flatten(0, 1)

    @cached_property
    def _embedded(self) -> Embedded:
        packs = [batch.pack for batch in self.passes]
        tokens = torch.cat([pack.tokens[pack.answers] for pack in packs])
        positions = torch.cat([pack.positions[pack.answers] for pack in packs])
        with torch.no_grad():
            return self.net.embed(tokens, positions)


def _start(net: Network, edit: Edit) -> int:
    """The first block that an edit at every position has to rerun."""
    return min(edit.first_layer(net.n_layers), net.n_layers - 1)


def _stacked(values: Sequence[Tensor], additions: Sequence[Tensor | None]) -> Tensor:
    pairs = zip(values, additions, strict=True)
    return torch.stack([x if addition is None else x + addition.to(x) for x, addition in pairs])
