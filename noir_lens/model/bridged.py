"""TransformerBridge, which wraps a Hugging Face model in TransformerLens's hooks."""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from noir_lens.core.messages import NoirLensError
from noir_lens.model.network import AttentionRule, Embedded, Network, soft_cap_of
from noir_lens.model.steerable import Stop, shadowed


class Bridged(Network):
    def check_differentiable(self) -> None:
        states = (getattr(weight, "quant_state", None) for weight in self.model.parameters())
        if any(getattr(state, "packing_format_for_cpu", False) for state in states):
            raise NoirLensError(
                "bitsandbytes has repacked this model for a CPU kernel that has no gradient; "
                "load it with noir_lens.load_model(name, load_in_4bit=True)."
            )

    def modules(self) -> list[nn.Module]:
        return list(nn.ModuleList([self.model, self.model.original_model]).modules())

    def embed(self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]) -> Embedded:
        # The model prepares each block's arguments in its own way: call it, and collect them.
        calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

        def collect(*args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            if len(calls) == self.n_layers:
                raise Stop
            return calls[0][0][0]

        with ExitStack() as stack, suppress(Stop):
            for block in self.blocks:
                stack.enter_context(shadowed(block, "forward", collect))
            self.model(tokens[:, None], position_ids=positions[:, None], use_cache=False)
        arguments = [(args[1:], kwargs) for args, kwargs in calls]
        return Embedded(calls[0][0][0][:, 0], positions, arguments)

    def attention_rule(self, layer: int) -> AttentionRule:
        attention = self.blocks[layer].attn.original_component
        config = self.model.original_model.config.get_text_config()
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or kinds[layer] == "sliding_attention"
        return AttentionRule(
            scale=float(getattr(attention, "scaling", self.d_head**-0.5)),
            soft_cap=soft_cap_of(getattr(attention, "attn_logit_softcapping", None)),
            window=getattr(config, "sliding_window", None) if slides else None,
        )

    def norm_after_attention(self, layer: int) -> nn.Module | None:
        block = self.blocks[layer]
        last_step = block.hook_aliases.get("hook_attn_out", "attn").partition(".")[0]
        return None if last_step == "attn" else getattr(block, last_step)

    def attention_multiplier(self, layer: int) -> float:
        block = self.blocks[layer]
        unknown_to_bridge = getattr(block.original_component, "attn_out_multiplier", 1.0)
        return float(getattr(block, "residual_contribution_scale", unknown_to_bridge))

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        projection = self.blocks[layer].attn.o.original_component
        if not hasattr(projection.weight, "quant_state"):
            return super().output_weights(layer)
        # Quantised weights cannot be read, but they can be applied.
        identity = torch.eye(self.n_heads * self.d_head, dtype=self.embedding.dtype)
        weights = projection(identity.to(projection.weight.device)).float().cpu()
        return (weights - self.output_bias(layer)).reshape(self.n_heads, self.d_head, -1)

    def _call_block(self, layer: int, stream: Tensor, embedded: Embedded, rows: Tensor) -> Tensor:
        def for_rows(x: Tensor) -> Tensor:
            # Without a cache, the bridge fails on rotary tables that are wider than the weights.
            x = x.to(self.embedding.dtype) if x.is_floating_point() else x
            return x[rows.to(x.device)] if x.shape[:1] == embedded.positions.shape else x

        args, kwargs = tree_map_only(Tensor, for_rows, embedded.block_arguments[layer])
        with _rotation_shown(self.blocks[layer].attn):
            output = self.blocks[layer](stream, *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def _finish_logits(self, logits: Tensor) -> Tensor:
        return self.model.adapter.apply_output_logits_transform(logits)


def _rotation_shown(attention: Any) -> AbstractContextManager[None]:
    """In 3.9 one kind of attention has no `hook_rot_q`; make it show its rotated vectors."""
    if not hasattr(type(attention), "_apply_rotary_pos_emb"):
        return nullcontext()
    rotate = attention._apply_rotary_pos_emb

    def rotate_and_show(*args: Any) -> tuple[Tensor, Tensor]:
        queries, keys = rotate(*args)
        return attention.hook_q(queries), attention.hook_k(keys)

    return shadowed(attention, "_apply_rotary_pos_emb", rotate_and_show)
