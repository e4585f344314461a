"""A plain Hugging Face causal model, steered without TransformerLens."""

from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from noir_lens.core.messages import NoirLensError
from noir_lens.model.network import on_zero_heads
from noir_lens.model.steerable import Hook, Steerable, on_input, on_output

_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention")
_PROJECTION_NAMES = ("o_proj", "c_proj", "dense", "out_proj")


class HuggingFace(Steerable):
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.name = config.name_or_path or type(model).__name__
        self.n_heads = getattr(config, "num_attention_heads", 0)
        stacks = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList))
        self.blocks = list(next((s for s in stacks if len(s) == config.num_hidden_layers), []))
        if not any(map(_output_projection, self.blocks)):
            raise NoirLensError(
                f"Cannot find the blocks and attention heads of {self.name}; "
                "load it with noir_lens.load_model instead."
            )

    @property
    def embedding(self) -> Float[Tensor, "vocab d_embed"]:
        return self.model.get_input_embeddings().weight

    @property
    def embedder(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def on_resid_pre(self, layer: int, hook: Hook) -> RemovableHandle:
        return on_input(self.blocks[layer], hook)

    def on_resid_post(self, layer: int, hook: Hook) -> RemovableHandle:
        return on_output(self.blocks[layer], hook)

    def on_z(self, layer: int, hook: Hook) -> RemovableHandle:
        if projection := _output_projection(self.blocks[layer]):
            return on_input(projection, hook)
        config = self.model.config.get_text_config()
        d_head = getattr(config, "head_dim", None) or config.hidden_size // self.n_heads
        return self.on_resid_pre(layer, on_zero_heads(hook, self.n_heads, d_head))

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        return self.model(tokens, use_cache=False).logits


def _output_projection(block: nn.Module) -> nn.Module | None:
    for path, module in block.named_modules():
        parts = path.split(".")
        if parts[0] in _ATTENTION_NAMES and parts[-1] in _PROJECTION_NAMES:
            return module
    return None
