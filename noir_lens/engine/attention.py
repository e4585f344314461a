"""Who sees whom: attention within packed prompts, and from a replayed answer back onto them."""

from dataclasses import dataclass

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from noir_lens.engine.packing import Pack
from noir_lens.model.network import AttentionRule


def attend_from(
    positions: Int[Tensor, "#row query"],
    rule: AttentionRule,
    queries: Float[Tensor, "row query head d_head"],
    keys: Float[Tensor, "row pos kv_head d_head"],
    values: Float[Tensor, "row pos kv_head d_head"],
) -> Float[Tensor, "row query head d_head"]:
    """Causal attention from some positions of each row's prompt onto all of it."""
    seen = torch.arange(keys.shape[1], device=keys.device)
    # Queries that are only padding must see something, or their NaNs would reach the gradients.
    asking = positions.to(keys.device).clamp(max=len(seen) - 1)
    visible = _visible(asking[:, None, :, None], seen, rule)
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    if rule.soft_cap is None:
        z = scaled_dot_product_attention(q, k, v, visible, scale=rule.scale, enable_gqa=True)
    else:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        z = _pattern(q.float() @ k.float().mT, visible, rule).to(v) @ v
    return z.transpose(1, 2)


def attend_within(
    pack: Pack,
    rule: AttentionRule,
    queries: Float[Tensor, "token head d_head"],
    keys: Float[Tensor, "token kv_head d_head"],
    values: Float[Tensor, "token kv_head d_head"],
) -> Float[Tensor, "token head d_head"]:
    """Causal attention, in which each token sees the shared start and its own prompt."""

    def attend(asking: Tensor, seen: Tensor) -> Tensor:
        positions = torch.arange(seen.shape[1])[None, -asking.shape[1] :]
        return attend_from(positions, rule, queries[asking], keys[seen], values[seen])

    own, real = pack.own.to(queries.device), pack.real.to(queries.device)
    start = torch.arange(pack.shared, device=queries.device)[None]
    z = attend(own, torch.cat([start.expand(len(own), -1), own], 1))[real]
    return torch.cat([attend(start, start)[0], z]) if pack.shared else z


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values for one pack. An edit at the answer position changes none."""

    rule: AttentionRule
    start_keys: Float[Tensor, "kv_head start d_head"]
    start_values: Float[Tensor, "kv_head start d_head"]
    keys: Float[Tensor, "example kv_head pos d_head"]
    values: Float[Tensor, "example kv_head pos d_head"]
    visible: Bool[Tensor, "example seen"]
    """Which of the start, the prompt's own tokens and the replayed token the answer sees."""

    @classmethod
    def of(cls, pack: Pack, rule: AttentionRule, keys: Tensor, values: Tensor) -> "Cache":
        own, answers = pack.own.to(keys.device), pack.positions[pack.answers, None].to(keys.device)
        positions = torch.arange(pack.shared + own.shape[1], device=keys.device)
        earlier = _visible(answers, positions, rule) & (positions != answers)
        visible = torch.cat([earlier, torch.ones_like(earlier[:, :1])], 1)
        start_keys, start_values = (
            x[: pack.shared].transpose(0, 1).clone() for x in (keys, values)
        )
        own_keys, own_values = (x[own].transpose(1, 2).contiguous() for x in (keys, values))
        return cls(rule, start_keys, start_values, own_keys, own_values, visible)

    def attend(
        self,
        queries: Float[Tensor, "edit example head d_head"],
        keys: Float[Tensor, "edit example kv_head d_head"],
        values: Float[Tensor, "edit example kv_head d_head"],
    ) -> Float[Tensor, "edit example head d_head"]:
        """Each edit's answer token sees its prompt and itself."""
        edits, _, kv_heads, _ = keys.shape
        q = rearrange(queries, "e b (kv g) d -> b kv (e g) d", kv=kv_heads)
        k, v = (
            rearrange(x, "e b kv d -> b kv e d").repeat_interleave(q.shape[2] // edits, 2)
            for x in (keys, values)
        )
        q = q.float()  # some models' scores are too large to be rounded to 16 bits
        to_start = einsum(q, self.start_keys.float(), "b kv q d, kv start d -> b kv q start")
        scores = [to_start, q @ self.keys.float().mT, (q * k).sum(-1, keepdim=True)]
        pattern = _pattern(torch.cat(scores, -1), self.visible[:, None, None], self.rule).to(v)
        on_start, on_own, on_self = pattern.split([part.shape[-1] for part in scores], -1)
        z = einsum(on_start, self.start_values, "b kv q start, kv start d -> b kv q d")
        z = z + on_own @ self.values + on_self * v
        return rearrange(z, "b kv (e g) d -> e b (kv g) d", e=edits)


def _visible(
    asking: Int[Tensor, "*query 1"], seen: Int[Tensor, " key"], rule: AttentionRule
) -> Bool[Tensor, "*query key"]:
    return (seen <= asking) & (seen > asking - (rule.window or len(seen)))


def _pattern(products: Tensor, visible: Tensor, rule: AttentionRule) -> Tensor:
    scores = products * rule.scale
    if rule.soft_cap:
        scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)
