"""Running prompts again from some layer and token on, with a hook that sees every such token.

A change at one layer and position leaves all that is below or before it as it was. So a *job*
reruns only the rest, and attends to the keys and values that were kept of the tokens before.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from noir_lens.engine.attention import attend_from
from noir_lens.engine.packing import plain_batch_size
from noir_lens.model import Network
from noir_lens.model.network import Attend, Embedded
from noir_lens.model.steerable import Stop

Finals = Float[Tensor, "job d_model"]


class Places(NamedTuple):
    """Whose each row of an activation is."""

    job: Int[Tensor, " token"]
    example: Int[Tensor, " token"]
    position: Int[Tensor, " token"]


SiteHook = Callable[[int, Tensor, Places], Tensor | None]
"""Given a layer and its activation as `[token, unit, width]`, returns any replacement."""
Hooks = Mapping[str, SiteHook]
"""By site, as `Network.on_site` names them."""


@dataclass(frozen=True)
class Jobs:
    """Each job reruns an example's tokens from its `start`, and all from the same `layer` up."""

    example: Int[Tensor, " job"]
    start: Int[Tensor, " job"]
    layer: int = 0


class Reruns(ABC):
    """One batch of prompts. No job starts before its prompt's entry in `starts`."""

    def __init__(self, net: Network, prompts: Sequence[list[int]], starts: Sequence[int]) -> None:
        self.net, self.prompts = net, prompts
        self.lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.whole = Jobs(torch.arange(len(prompts)), torch.tensor(starts))
        """A job for each prompt, that reruns all that can be."""

    @abstractmethod
    def run(
        self,
        jobs: Jobs,
        hooks: Hooks,
        prompts: Sequence[list[int]] | None = None,
        keep: bool = False,
    ) -> Finals:
        """Each job's final stream at its last token, in float32 on the CPU.

        Other `prompts`, that differ only from `starts` on, can stand in for the batch's own. Jobs
        that start any later or higher than those of `whole` need a run of `whole` with `keep`.
        """


class PackedReruns(Reruns):
    """The fast way. In the last block, most sites are shown only each job's last token."""

    def __init__(self, net: Network, prompts: Sequence[list[int]], starts: Sequence[int]) -> None:
        super().__init__(net, prompts, starts)
        self._first_row = self.lengths.cumsum(0) - self.lengths
        self._embedded = self._embed(prompts)
        self._kept: dict[tuple[str, int], Tensor] = {}
        if any(starts):
            before = Jobs(self.whole.example, 0 * self.whole.start)
            self._sweep(before, self.whole.start, self._embedded.stream, {}, keep=True)

    def run(
        self,
        jobs: Jobs,
        hooks: Hooks,
        prompts: Sequence[list[int]] | None = None,
        keep: bool = False,
    ) -> Finals:
        entering = self._embed(prompts).stream if prompts else self._embedded.stream
        if jobs.layer:
            entering = self._kept["stream", jobs.layer]
        return self._sweep(jobs, self.lengths[jobs.example], entering, hooks, keep)

    def _embed(self, prompts: Sequence[list[int]]) -> Embedded:
        tokens = torch.tensor([token for prompt in prompts for token in prompt])
        positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
        with torch.no_grad():
            return self.net.embed(tokens.to(self.net.device), positions.to(self.net.device))

    def _sweep(
        self, jobs: Jobs, stops: Tensor, entering: Tensor, hooks: Hooks, keep: bool
    ) -> Finals:
        """Run each job's tokens up to its stop. `entering` has a row for each of the batch's."""
        net, last = self.net, self.net.n_layers - 1
        positions = jobs.start[:, None] + torch.arange(int((stops - jobs.start).max()))
        job, column = (positions < stops[:, None]).nonzero().T
        every = Places(job, jobs.example[job], positions[job, column])
        rows = self._first_row[every.example] + every.position
        ends = (every.position == stops[job] - 1).nonzero()[:, 0]
        # What each job sees: its own tokens, which follow the batch's in a table of both.
        seen = self._first_row[jobs.example, None] + torch.arange(int(stops.max()))
        seen = seen.clamp(max=len(entering) - 1)
        seen[job, every.position] = len(entering) + torch.arange(len(job))
        visible: list[Tensor] = []

        def remember(name: str, layer: int, values: Tensor) -> Tensor:
            if (name, layer) not in self._kept:
                self._kept[name, layer] = values.new_zeros(len(entering), *values.shape[1:])
            if keep:
                self._kept[name, layer][rows] = values.detach()
            return self._kept[name, layer]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            pairs = (("keys", keys), ("values", values))
            visible[:] = [torch.cat([remember(name, layer, x), x])[seen] for name, x in pairs]
            if layer == last:  # no later block reads the other tokens
                raise Stop
            padded = queries.new_zeros(*positions.shape, *queries.shape[1:]).index_put(
                (job, column), queries
            )
            z = attend_from(positions, net.attention_rule(layer), padded, *visible)[job, column]
            return _hooked(hooks.get("z"), layer, every, z)

        def attend_from_ends(queries: Tensor, *_: Tensor) -> Tensor:
            asking, own = at_ends.position[:, None], [x[at_ends.job] for x in visible]
            z = attend_from(asking, net.attention_rule(last), queries[:, None], *own)[:, 0]
            return _hooked(hooks.get("z"), last, at_ends, z)

        def step(layer: int, stream: Tensor, places: Places, own: Tensor, how: Attend) -> Tensor:
            with ExitStack() as handles:
                for site in hooks.keys() - {"stream", "z"}:
                    hook = _once(partial(_hooked, hooks[site], layer, places))
                    handles.enter_context(net.on_site(site, layer, hook))
                return net.step(layer, stream, self._embedded, own.to(net.device), how)

        stream, at_ends = entering[rows], Places(*(index[ends] for index in every))
        for layer in range(jobs.layer, last + 1):
            if keep:
                remember("stream", layer, stream)
            stream = _hooked(hooks.get("stream"), layer, every, stream[:, None])[:, 0]
            with suppress(Stop):
                stream = step(layer, stream, every, rows, partial(attend, layer))
        return step(last, stream[ends], at_ends, rows[ends], attend_from_ends).float().cpu()


class PlainReruns(Reruns):
    """Ordinary hooked passes over whole prompts. Slow, and always right."""

    def run(
        self,
        jobs: Jobs,
        hooks: Hooks,
        prompts: Sequence[list[int]] | None = None,
        keep: bool = False,
    ) -> Finals:
        prompts = prompts or self.prompts
        parts = [(group, self._pass(jobs, group, prompts, hooks)) for group in self._groups(jobs)]
        numbers, finals = (torch.cat(column) for column in zip(*parts, strict=True))
        return finals[numbers.argsort()]

    def _groups(self, jobs: Jobs) -> Iterator[Int[Tensor, " job"]]:
        for example in jobs.example.unique():
            size = plain_batch_size(self.net, int(self.lengths[example]))
            yield from (jobs.example == example).nonzero()[:, 0].split(size)

    def _pass(
        self, jobs: Jobs, group: Tensor, prompts: Sequence[list[int]], hooks: Hooks
    ) -> Finals:
        net, prompt, finals = self.net, prompts[int(jobs.example[group[0]])], []
        copy, position = (torch.arange(len(prompt)) >= jobs.start[group, None]).nonzero().T
        places = Places(group[copy], jobs.example[group[copy]], position)
        rows = copy * len(prompt) + position

        def show(hook: SiteHook, layer: int, activation: Tensor) -> Tensor:
            return activation.index_put((rows,), _hooked(hook, layer, places, activation[rows]))

        def finish(stream: Tensor) -> None:
            finals.append(stream[:, -1].float().cpu())
            raise Stop

        with ExitStack() as handles, suppress(Stop):
            for site, hook in hooks.items():
                for layer in range(jobs.layer, net.n_layers):
                    handles.enter_context(net.on_site(site, layer, partial(show, hook, layer)))
            handles.enter_context(net.on_stream(net.n_layers, finish))
            net.forward(torch.tensor([prompt] * len(group), device=net.device))
        return finals[0]


def _hooked(hook: SiteHook | None, layer: int, places: Places, activation: Tensor) -> Tensor:
    replacement = hook(layer, activation, places) if hook else None
    return activation if replacement is None else replacement


def _once(hook: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor | None]:
    """`Network.step` may show queries and keys at their hook again, once they are rotated."""
    waiting = [hook]
    return lambda activation: waiting.pop()(activation) if waiting else None
