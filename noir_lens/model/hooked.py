"""HookedTransformer, which TransformerLens has up to 3.9."""

import torch
from jaxtyping import Int
from torch import Tensor, nn

from noir_lens.model.network import AttentionRule, Embedded, Network, soft_cap_of


class Hooked(Network):
    def embed(self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]) -> Embedded:
        stream = self.model.embed(tokens[:, None])[:, 0]
        if self.model.cfg.positional_embedding_type == "standard":
            stream = stream + self.model.pos_embed.W_pos[positions]
        return Embedded(stream, positions)

    def attention_rule(self, layer: int) -> AttentionRule:
        attention, cfg = self.blocks[layer].attn, self.model.cfg
        window = cfg.window_size if attention.attn_type == "local" else None
        scale = 1 / float(attention.attn_scale)
        return AttentionRule(scale, soft_cap_of(cfg.attn_scores_soft_cap), window)

    def norm_after_attention(self, layer: int) -> nn.Module | None:
        from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

        if self.model.cfg.original_architecture in POST_NORM_ARCHITECTURES:
            return self.blocks[layer].ln1
        return getattr(self.blocks[layer], "ln1_post", None)

    def _call_block(self, layer: int, stream: Tensor, embedded: Embedded, rows: Tensor) -> Tensor:
        block = self.blocks[layer]
        return block(stream.to(block.attn.b_O.device))

    def _rotate(self, layer: int, vectors: Tensor, positions: Tensor) -> Tensor:
        # The block has rotated every token as if it were at position 0, which changes nothing.
        attention, cfg = self.blocks[layer].attn, self.model.cfg
        if cfg.positional_embedding_type != "rotary":
            return vectors
        positions = positions.to(vectors.device)
        cos, sin = attention.rotary_cos[positions, None], attention.rotary_sin[positions, None]
        turning, still = vectors[..., : cfg.rotary_dim], vectors[..., cfg.rotary_dim :]
        return torch.cat([turning * cos + attention.rotate_every_two(turning) * sin, still], -1)

    def _finish_logits(self, logits: Tensor) -> Tensor:
        cap = soft_cap_of(self.model.cfg.output_logits_soft_cap)
        return cap * torch.tanh(logits / cap) if cap else logits
