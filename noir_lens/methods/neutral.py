"""Everyday sentences, whose next token a steering should leave as it is."""

from dataclasses import replace
from functools import partial
from importlib import resources

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import kl_div

from noir_lens.engine import Edit, Keep, traces
from noir_lens.engine.subsets import subset
from noir_lens.model import Network
from noir_lens.tasks.objectives import AmongLabels
from noir_lens.tasks.prompts import SLOT, PromptFormat, Prompts

_COMMON_TOKENS = 2048
_HELD_BACK = 32


class Neutral:
    """A pass over them. Some are to fit on, and `kl_under` is measured on the others.

    None is among the unrelated text that `evaluate` measures on.
    """

    def __init__(self, net: Network, keep: Keep, most_fitted: int) -> None:
        texts = (resources.files("noir_lens") / "data/neutral.txt").read_text("utf-8").splitlines()
        texts = texts[: _HELD_BACK + most_fitted]
        bare = PromptFormat(("a", "the"), SLOT).for_model(net.model)
        prompts = Prompts(bare.encode(net.model.tokenizer, texts).tokens, AmongLabels(()), (1, 1))
        self.net, rows = net, list(range(len(texts)))
        self.held_back, self.to_fit = rows[:_HELD_BACK], rows[_HELD_BACK:]
        ((_, self.trace),) = traces(net, prompts, replace(keep, heads=False), together=rows)
        self.log_probs = net.logits(self.trace.resid[:, -1]).log_softmax(-1)

    def kl(self, rows: list[int], final: Float[Tensor, "example d_model"]) -> Tensor:
        steered = self.net.logits(final).log_softmax(-1)
        return kl_div(steered, self.log_probs[rows], reduction="batchmean", log_target=True)

    def kl_under(self, edit: Edit) -> float:
        (final,) = subset(self.trace, self.held_back).what_if([edit])
        return float(self.kl(self.held_back, final))

    def sensitivity(self) -> Float[Tensor, "d_model d_model"]:
        """About how the KL grows with a vector after the last block: its Fisher information."""
        net, usual = self.net, self.log_probs.exp().mean(0)
        chances, tokens = usual.topk(min(_COMMON_TOKENS, len(usual)))
        chances, outputs = chances / chances.sum(), net.unembedding(tokens.tolist())
        typical = self.trace.resid[:, -1].mean(0).repeat(len(tokens), 1)
        normalise = partial(net.normalise, net.final_norm)
        _, slopes = torch.autograd.functional.vjp(normalise, typical, outputs - chances @ outputs)
        fisher = slopes.T @ (chances[:, None] * slopes)
        return fisher / fisher.diag().mean()
