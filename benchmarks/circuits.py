"""Patching and attribution on IOI prompts, against TransformerLens's own ways to do them."""

from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching

import noir_lens as nl
from benchmarks.cases import Case, without_onednn
from benchmarks.measures import best_seconds, seconds, seconds_and_growth
from benchmarks.tables import Tables

SIZES = (16, 160)
_PROMPTS_TO_TIME = 16 * 8  # the peer's patches are all alike, so it is timed on this many in all


class Peer:
    """The usual TransformerLens code. The prompts have one length, so it needs no padding."""

    def __init__(self, model, task: nl.Completions) -> None:
        prompts = task.tokenized(model)
        self.model = model
        self.clean, self.corrupted = torch.tensor(prompts.tokens), torch.tensor(prompts.corrupted)
        pairs = zip(prompts.objective.rival_ids, prompts.objective.answer_ids, strict=True)
        self.ids = torch.tensor([rival + answer for rival, answer in pairs])

    def margin(self, logits):
        return logits[:, -1].gather(1, self.ids).diff().mean()

    @torch.no_grad()
    def sweep_seconds(self, sweep, axes: dict[str, int]) -> float:
        """The time of the corrupted run and some of the patches, scaled up to all of them."""
        every = pd.MultiIndex.from_product(map(range, axes.values()), names=list(axes))
        some = every.to_frame(index=False).sample(
            max(2, _PROMPTS_TO_TIME // len(self.clean)), random_state=0
        )
        name, caches = sweep.keywords["activation_name"], []
        once = seconds(lambda: caches.append(self._corrupted(f"hook_{name}")))
        part = partial(
            sweep,
            self.model,
            self.clean,
            caches[0],
            self.margin,
            index_axis_names=None,
            index_df=some,
        )
        return once + seconds(part) * len(every) / len(some)

    def attribution(self, frozen: bool):
        """`[layer, head]`, by hooks and `backward`. Frozen weights spare it their gradients."""
        with torch.no_grad():
            donors = self._corrupted("hook_z")
        outputs = {}

        def keep(name, z, hook):
            outputs[name] = z if z.requires_grad else z.detach().requires_grad_()
            outputs[name].retain_grad()
            return outputs[name]

        names = [f"blocks.{layer}.attn.hook_z" for layer in range(self.model.cfg.n_layers)]
        self.model.requires_grad_(not frozen)
        try:
            hooks = [(name, partial(keep, name)) for name in names]
            self.margin(self.model.run_with_hooks(self.clean, fwd_hooks=hooks)).backward()
        finally:
            self.model.requires_grad_(True).zero_grad()
        return torch.stack(
            [((donors[n] - z) * z.grad).sum((0, 1, 3)) for n, z in outputs.items()]
        ).detach()

    def _corrupted(self, ending: str):
        return self.model.run_with_cache(self.corrupted, names_filter=lambda x: x.endswith(ending))[
            1
        ]


def circuits(cases: list[Case], tables: Tables) -> None:
    model, ioi = cases[0].model, nl.load_task("ioi")
    lengths = np.array(list(map(len, ioi.tokens(model))))
    ((length, _),) = Counter(lengths.tolist()).most_common(1)
    layers = {"layer": model.cfg.n_layers}
    tables.start(
        f"Patching {cases[0].name} on IOI prompts of {length} tokens",
        *("job", "prompts", "seconds", "GB added", "seconds, TransformerLens"),
        *("times faster", "times faster, oneDNN off"),
    )
    nl.head_scores(model, ioi[lengths == length][:2])  # the model's one check is out of the way
    for size in SIZES:
        task = ioi[np.resize(np.flatnonzero(lengths == length), size)]
        peer, attribute = Peer(model, task), partial(nl.head_scores, model, task)
        heads = (patching.get_act_patch_attn_head_out_all_pos, layers | {"head": model.cfg.n_heads})
        stream = (patching.get_act_patch_resid_pre, layers | {"pos": length})
        by_position = partial(nl.patch, model, task, at="stream", by_position=True)
        rows = {
            "every head": (
                partial(nl.patch, model, task),
                lambda x=heads, p=peer: {"": p.sweep_seconds(*x)},
            ),
            "the stream by position": (
                by_position,
                lambda x=stream, p=peer: {"": p.sweep_seconds(*x)},
            ),
            "attribution": (attribute, partial(_backward_seconds, peer, cases[0].repeats)),
        }
        for job, (ours, theirs) in rows.items():
            with tables.attempt(job):
                first, growth = seconds_and_growth(ours)
                again = {"on": ours} if first < 5 else {}
                times = best_seconds({"off": without_onednn()(ours), **again}, cases[0].repeats)
                on, off = min(first, times.get("on", first)), times["off"]
                for note, slow in theirs().items():
                    tables.add(job + note, size, on, growth, slow, slow / on, slow / off)


def _backward_seconds(peer: Peer, repeats: int) -> dict[str, float]:
    jobs = {"": False, ", against frozen weights": True}
    return best_seconds({note: partial(peer.attribution, x) for note, x in jobs.items()}, repeats)
