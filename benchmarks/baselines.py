"""The ordinary ways to run prompts, each done as well as a careful user would do it.

The peers' environments import this too, so it needs only torch and transformers.
"""

from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor

BATCH_SIZE = 16
Tokens = Sequence[Sequence[int]]


def load_plain(name: str) -> torch.nn.Module:
    """The Hugging Face model in float32, with its default attention."""
    return transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()


def padded(prompts: Tokens) -> tuple[Tensor, Tensor]:
    """Tokens padded on the right, and their attention mask."""
    pad = torch.nn.utils.rnn.pad_sequence
    rows = [torch.tensor(prompt) for prompt in prompts]
    return pad(rows, batch_first=True), pad([torch.ones_like(r) for r in rows], batch_first=True)


def plain_pass(model, prompts: Tokens) -> Tensor:
    """`[example, vocabulary]` logits from a Hugging Face model. Its time is one pass."""

    def run(tokens: Tensor, mask: Tensor) -> Tensor:
        final = model.base_model(tokens, attention_mask=mask, use_cache=False).last_hidden_state
        return model.get_output_embeddings()(_at_answers(final, mask))

    return _in_batches(run, prompts)


def hooked_pass(model, prompts: Tokens, fwd_hooks: list) -> Tensor:
    """`[example, vocabulary]` logits from a TransformerLens model's `run_with_hooks`."""

    def run(tokens: Tensor, mask: Tensor) -> Tensor:
        with _unembedding_answers_only(model, mask):
            return model.run_with_hooks(tokens, fwd_hooks=fwd_hooks)[:, 0]

    return _in_batches(run, prompts)


def cached_lens(model, prompts: Tokens, label_ids: Sequence[int]) -> Tensor:
    """`[example, layer, label]` log probabilities, by `run_with_cache` and the logit lens."""
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]

    def run(tokens: Tensor, mask: Tensor) -> Tensor:
        with _unembedding_answers_only(model, mask):
            _, cache = model.run_with_cache(tokens, names_filter=names)
        streams = torch.stack([_at_answers(cache[name], mask) for name in names], 1)
        return model.unembed(model.ln_final(streams)).log_softmax(-1)[..., list(label_ids)]

    return _in_batches(run, prompts)


@torch.no_grad()
def _in_batches(run: Callable[[Tensor, Tensor], Tensor], prompts: Tokens) -> Tensor:
    order = torch.tensor([len(prompt) for prompt in prompts]).argsort(stable=True)
    outputs = [run(*padded([prompts[row] for row in rows])) for rows in order.split(BATCH_SIZE)]
    return torch.cat(outputs)[order.argsort()]


def _at_answers(stream: Tensor, mask: Tensor) -> Tensor:
    return stream[torch.arange(len(mask)), mask.sum(1) - 1]


def _unembedding_answers_only(model, mask: Tensor) -> torch.utils.hooks.RemovableHandle:
    return model.unembed.register_forward_pre_hook(
        lambda _, inputs: _at_answers(inputs[0], mask)[:, None]
    )
