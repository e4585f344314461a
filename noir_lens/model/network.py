"""What looking inside needs of a TransformerLens model, whichever class it has."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from noir_lens.core.messages import NoirLensError
from noir_lens.model.kernels import fast_kernels, fused_gelu
from noir_lens.model.precision import Widened
from noir_lens.model.steerable import Hook, Steerable, on_output

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values, each `[token, head, d_head]`, to the heads' outputs."""

_TOKENS_TO_WIDEN = 8192  # of an unembedding in 16 bits, at a time


@dataclass(frozen=True)
class AttentionRule:
    """How one layer turns queries and keys into scores."""

    scale: float
    soft_cap: float | None
    window: int | None


@dataclass(frozen=True)
class Embedded:
    """Loose tokens on their way into the first block."""

    stream: Float[Tensor, "token d_model"]
    positions: Int[Tensor, " token"]
    block_arguments: Sequence[Any] = ()


class Network(Steerable):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = str(model.cfg.model_name)
        self.blocks = list(getattr(model, "blocks", ()))
        attentions = [block.attn for block in self.blocks if hasattr(block, "attn")]
        if not attentions or not all(hasattr(attention, "hook_z") for attention in attentions):
            raise self.unsupported("has no attention heads that TransformerLens can hook")
        self.n_heads: int = model.cfg.n_heads
        self.d_head: int = model.cfg.d_head
        self.d_model: int = model.cfg.d_model

    @abstractmethod
    def embed(self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]) -> Embedded:
        """Embed tokens that need not belong to one prompt."""

    @abstractmethod
    def attention_rule(self, layer: int) -> AttentionRule: ...

    @abstractmethod
    def norm_after_attention(self, layer: int) -> nn.Module | None:
        """The norm between the heads and the stream, in the models that have one."""

    @abstractmethod
    def _call_block(self, layer: int, stream: Tensor, embedded: Embedded, rows: Tensor) -> Tensor:
        """Run a block on `[token, 1, d_model]`, which holds these rows of `embedded`."""

    @abstractmethod
    def _finish_logits(self, logits: Tensor) -> Tensor:
        """What the model does after unembedding, such as a soft cap."""

    def unsupported(self, reason: str) -> NoirLensError:
        return NoirLensError(
            f"{self.name} {reason}, so noir-lens cannot read it; use another model."
        )

    def has_heads(self, layer: int) -> bool:
        """Whether a block has attention. The heads of any other read and write zero."""
        return hasattr(self.blocks[layer], "attn")

    def attention_multiplier(self, layer: int) -> float:
        """What the block multiplies attention's output by as it adds it to the stream."""
        return 1.0

    def check_differentiable(self) -> None:
        """Refuse a model whose gradients would be silently wrong."""

    def _rotate(self, layer: int, vectors: Tensor, positions: Tensor) -> Tensor:
        """Apply rotary positions, unless `_call_block` has."""
        return vectors

    @property
    def embedding(self) -> Float[Tensor, "vocab d_embed"]:
        return self.model.embed.W_E

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        return self.model(tokens, attention_mask=torch.ones_like(tokens))

    @property
    def embedder(self) -> nn.Module:
        return self.model.embed

    def on_resid_pre(self, layer: int, hook: Hook) -> RemovableHandle:
        return on_output(self.blocks[layer].hook_resid_pre, hook)

    def on_resid_post(self, layer: int, hook: Hook) -> RemovableHandle:
        return on_output(self.blocks[layer].hook_resid_post, hook)

    def on_z(self, layer: int, hook: Hook) -> RemovableHandle:
        if not self.has_heads(layer):
            return self.on_resid_pre(layer, on_zero_heads(hook, self.n_heads, self.d_head))
        return on_output(self.blocks[layer].attn.hook_z, hook)

    def n_units(self, site: str) -> int:
        """How many parts a site's activation has: heads, key and value heads, or just one."""
        kv_heads = getattr(self.model.cfg, "n_key_value_heads", None) or self.n_heads
        return {"z": self.n_heads, "q": self.n_heads, "k": kv_heads, "v": kv_heads}.get(site, 1)

    def on_site(self, site: str, layer: int, hook: Hook) -> RemovableHandle:
        """Hook "z", "q", "k", "v", "attention", "mlp" or "stream", as `[token, unit, width]`."""
        units, block = self.n_units(site), self.blocks[layer]
        width = self.d_head if site in ("z", "q", "k", "v") else self.d_model

        def by_token(activation: Tensor) -> Tensor | None:
            replacement = hook(activation.reshape(-1, units, width))
            return None if replacement is None else replacement.reshape(activation.shape)

        if site == "stream":
            return self.on_resid_pre(layer, by_token)
        if site != "mlp" and not self.has_heads(layer):
            return self.on_resid_pre(layer, on_zero_heads(by_token, units, width))
        if site == "attention":  # all that the heads write, before any norm that follows them
            return on_output(block.attn, by_token)
        if site == "mlp" and hasattr(block, "residual_contribution_scale"):
            return on_output(block.mlp, by_token)  # such a block skips its own hook point
        try:
            point = block.hook_mlp_out if site == "mlp" else getattr(block.attn, f"hook_{site}")
        except AttributeError:
            raise self.unsupported(f"has no hook on the {site} of layer {layer}") from None
        return on_output(point, by_token)

    def step(
        self,
        layer: int,
        stream: Float[Tensor, "token d_model"],
        embedded: Embedded,
        rows: Int[Tensor, " token"],
        attend: Attend,
    ) -> Float[Tensor, "token d_model"]:
        """Run one block on loose tokens, with `attend` in place of the model's own attention.

        Each token goes in as a prompt of its own, so the model does all that is particular to it
        (norms, projections, rotary positions, the MLP), and the caller decides who sees whom.
        """
        attention, mlp = self.blocks[layer].attn, getattr(self.blocks[layer], "mlp", None)
        seen: dict[str, Tensor] = {}

        def keep(name: str) -> Hook:
            return lambda x: seen.update({name: x.reshape(len(stream), -1, self.d_head)})

        def replace_z(z: Tensor) -> Tensor:
            positions = embedded.positions[rows]
            queries, keys = (self._rotate(layer, seen[name], positions) for name in "qk")
            # A token that attends only to itself gets its own value back.
            values = z.reshape(queries.shape)[:, :: self.n_heads // keys.shape[1]]
            return attend(queries.to(z.dtype), keys.to(z.dtype), values).reshape(z.shape)

        handles = [self.on_z(layer, replace_z)]
        try:
            for name in "qk":  # the rotated one fires later, where there is one
                for point in (f"hook_{name}", f"hook_rot_{name}"):
                    with suppress(AttributeError):
                        handles.append(on_output(getattr(attention, point), keep(name)))
            with fast_kernels(stream.device), fused_gelu(getattr(mlp, "original_component", mlp)):
                return self._call_block(layer, stream[:, None], embedded, rows)[:, 0]
        finally:
            for handle in handles:
                handle.remove()

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.blocks[layer].attn.W_O.detach().float().cpu()

    def output_bias(self, layer: int) -> Float[Tensor, " d_model"]:
        bias = self.blocks[layer].attn.b_O
        return torch.zeros(self.d_model) if bias is None else bias.detach().float().cpu()

    @property
    def final_norm(self) -> nn.Module | None:
        return getattr(self.model, "ln_final", None)

    def normalise(
        self, norm: nn.Module | None, stream: Float[Tensor, "*row d_model"]
    ) -> Float[Tensor, "*row d_model"]:
        """Put each row through one of the model's norms, out of sight of the user's hooks."""
        if norm is None:
            return stream.float()
        rows = stream.reshape(-1, 1, self.d_model).to(next(norm.parameters(), stream).device)
        dtype = torch.promote_types(self.embedding.dtype, torch.float32)
        widened = nullcontext() if dtype == self.embedding.dtype else Widened(dtype)
        with self.without_user_hooks(norm), widened:
            return norm(rows.to(dtype)).reshape(stream.shape).to(stream.device, torch.float32)

    def unembedding(self, token_ids: Sequence[int]) -> Float[Tensor, "label d_model"]:
        """With the multiplier that some models put on their logits, but with no soft cap."""
        multiplier = self._finish_logits(torch.tensor([2.0**-20])) * 2**20
        return self.model.unembed.W_U.detach().T[list(token_ids)].float().cpu() * multiplier

    def logits(
        self, stream: Float[Tensor, "*row d_model"], token_ids: Sequence[int] | None = None
    ) -> Float[Tensor, "*row token"]:
        """The logit lens: the model's own way from stream to logits, of some tokens or all."""
        with torch.autocast(self.device.type, enabled=False):
            return self.unembed(self.normalise(self.final_norm, stream), token_ids)

    def unembed(
        self, normalised: Float[Tensor, "*row d_model"], token_ids: Sequence[int] | None = None
    ) -> Float[Tensor, "*row token"]:
        """The logits of what the final norm has put out.

        They are taken in float32, since bfloat16 holds a logit near 800 only to the nearest 4.
        """
        weight, bias = self.model.unembed.W_U.detach().T, self.model.unembed.b_U.detach()
        if token_ids is not None:
            weight, bias = weight[list(token_ids)], bias[list(token_ids)]
        size = len(weight) if weight.dtype == torch.float32 else _TOKENS_TO_WIDEN
        rows = normalised.to(weight.device)
        with torch.autocast(weight.device.type, enabled=False), fast_kernels(weight.device):
            parts = [
                nn.functional.linear(rows, w.float(), b.to(rows))
                for w, b in zip(weight.split(size), bias.split(size), strict=True)
            ]
        logits = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return self._finish_logits(logits).to(normalised.device)


def on_zero_heads(hook: Hook, n_heads: int, d_head: int) -> Hook:
    """A hook for the stream of a block without attention, which shows `hook` a `z` of zeros."""

    def show(stream: Tensor) -> None:
        hook(stream.new_zeros(*stream.shape[:2], n_heads, d_head))

    return show


def soft_cap_of(setting: float | None) -> float | None:
    """TransformerLens stores "no cap" as -1."""
    return float(setting) if setting and setting > 0 else None
