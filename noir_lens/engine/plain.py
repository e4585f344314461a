"""The plain engine: an ordinary hooked pass for each prompt and edit. Slow, and always right."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from einops import einsum
from torch import Tensor

from noir_lens.engine.trace import Edit, Keep, Replay, Trace, view_weights
from noir_lens.model import Network
from noir_lens.tasks.prompts import Prompts


def record_plain(net: Network, prompts: Prompts, keep: Keep, edit: Edit) -> Trace:
    rows = range(len(prompts.tokens))
    parts = (([row], _run(net, prompts, row, keep, edit)) for row in rows)
    whole = Trace.join(parts, len(rows))
    return Trace(whole.resid, whole.heads, _PlainReplay(net, prompts))


class _PlainReplay(Replay):
    def __init__(self, net: Network, prompts: Prompts) -> None:
        self.net, self.prompts = net, prompts

    def run(self, edits: Sequence[Edit]) -> Iterator[tuple[list[int], Tensor]]:
        for row in range(len(self.prompts.tokens)):
            runs = [_run(self.net, self.prompts, row, Keep(), edit) for edit in edits]
            yield [row], torch.stack([run.resid[:, -1] for run in runs])


def _run(net: Network, prompts: Prompts, row: int, keep: Keep, edit: Edit) -> Trace:
    tokens, edit = prompts.tokens[row], edit.take([row])
    weights = view_weights(torch.ones(1, len(tokens), dtype=torch.bool), prompts.frame)
    resid: list[Tensor] = []
    heads: list[Tensor] = []

    def add(addition: Tensor, activation: Tensor) -> Tensor:
        edited = activation.clone()
        where = slice(None) if edit.everywhere else slice(-1, None)
        edited[:, where] += addition.to(activation).reshape(activation.shape[2:])
        return edited

    def read_heads(z: Tensor) -> None:
        z = z.float().cpu().reshape(1, len(tokens), net.n_heads, net.d_head)
        heads.append(einsum(weights, z, "b view pos, b pos h d -> b view h d"))

    def read_resid(stream: Tensor) -> None:
        resid.append(stream[:, -1].to("cpu", torch.float32, copy=True))

    with ExitStack() as hooks:
        for layer, addition in edit.stream.items():
            hooks.enter_context(net.on_stream(layer, partial(add, addition)))
        for layer, addition in edit.z.items():
            hooks.enter_context(net.on_z(layer, partial(add, addition)))
        for layer in range(net.n_layers):
            hooks.enter_context(net.on_resid_post(layer, read_resid))
            if keep.heads:
                hooks.enter_context(net.on_z(layer, read_heads))
        net.run_blocks(tokens)
    return Trace(torch.stack(resid, 1), torch.stack(heads, 2) if heads else None)
