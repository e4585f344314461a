"""The plain engine: ordinary hooked passes, of one prompt at a time. Slow, and always right."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from einops import einsum
from torch import Tensor

from noir_lens.engine.packing import plain_batch_size
from noir_lens.engine.trace import Edit, Groups, Keep, Replay, Trace, view_weights
from noir_lens.model import Network
from noir_lens.model.steerable import Stop
from noir_lens.tasks.prompts import Prompts


def record_plain(net: Network, prompts: Prompts, keep: Keep, edit: Edit) -> Trace:
    rows = range(len(prompts.tokens))
    parts = (([row], _run(net, prompts, row, keep, [edit])) for row in rows)
    whole = Trace.join(parts, len(rows))
    return Trace(whole.resid, whole.heads, _PlainReplay(net, prompts))


class _PlainReplay(Replay):
    def __init__(self, net: Network, prompts: Prompts) -> None:
        self.net, self.prompts = net, prompts

    def run(self, edits: Sequence[Edit], wanted: Sequence[int] | None = None) -> Groups:
        for row in range(len(self.prompts.tokens)) if wanted is None else wanted:
            size = plain_batch_size(self.net, len(self.prompts.tokens[row]))
            groups = (edits[i : i + size] for i in range(0, len(edits), size))
            runs = [_run(self.net, self.prompts, row, Keep(), some) for some in groups]
            yield [row], torch.cat([run.resid[:, -1:] for run in runs])


def _run(net: Network, prompts: Prompts, row: int, keep: Keep, edits: Sequence[Edit]) -> Trace:
    """One prompt, with a copy of it in the batch for each edit."""
    tokens, edits = prompts.tokens[row], [edit.take([row]) for edit in edits]
    weights = view_weights(torch.ones(len(edits), len(tokens), dtype=torch.bool), prompts.frame)
    resid: list[Tensor] = []
    heads: list[Tensor] = []

    def add(additions: list[Tensor | None], activation: Tensor) -> Tensor:
        edited = activation.clone()
        for copy, (edit, addition) in enumerate(zip(edits, additions, strict=True)):
            if addition is not None:
                where = slice(None) if edit.everywhere else slice(-1, None)
                edited[copy, where] += addition.to(activation).reshape(activation.shape[2:])
        return edited

    def read_heads(z: Tensor) -> None:
        z = z.float().cpu().reshape(-1, len(tokens), net.n_heads, net.d_head)
        heads.append(einsum(weights, z, "b view pos, b pos h d -> b view h d"))

    def read_resid(stream: Tensor) -> None:
        resid.append(stream[:, -1].to("cpu", torch.float32, copy=True))
        if len(resid) == net.n_layers:
            raise Stop

    with ExitStack() as hooks, suppress(Stop):
        for layer in {layer for edit in edits for layer in edit.stream}:
            additions = [edit.stream.get(layer) for edit in edits]
            hooks.enter_context(net.on_stream(layer, partial(add, additions)))
        for layer in {layer for edit in edits for layer in edit.z}:
            hooks.enter_context(
                net.on_z(layer, partial(add, [edit.z.get(layer) for edit in edits]))
            )
        for layer in range(net.n_layers):
            hooks.enter_context(net.on_resid_post(layer, read_resid))
            if keep.heads:
                hooks.enter_context(net.on_z(layer, read_heads))
        net.forward(torch.tensor([tokens] * len(edits), device=net.device))
    return Trace(torch.stack(resid, 1), torch.stack(heads, 2) if heads else None)
