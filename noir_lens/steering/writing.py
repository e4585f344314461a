"""What a model writes under a steering, and what that costs in fluency."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from noir_lens.core.messages import NoirLensError, check_whole
from noir_lens.core.sampling import seeded
from noir_lens.engine.decoding import Vectors, decoders
from noir_lens.model import Network, as_network
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.tasks.passages import (
    Passage,
    Texts,
    as_chats,
    check_length,
    passage_of,
    writing_format,
)
from noir_lens.tasks.prompts import PromptFormat

MAX_NEW_TOKENS, TOP_K = 32, 50
N_SAMPLES = 16
_TOKENS_TO_UNEMBED = 128
_DOSE_TOLERANCE, _MOST_DOSE_STEPS = 0.03, 12


@dataclass(frozen=True)
class Writer:
    """Continues some prompts. Each has its own random numbers, the same under every steering."""

    net: Network
    prompts: list[list[int]]
    draws: Float[Tensor, "prompt step"]
    top_k: int

    @classmethod
    def of(
        cls,
        net: Network,
        form: PromptFormat,
        prompts: Texts,
        max_new_tokens: int,
        top_k: int,
        seed: int,
    ) -> "Writer":
        check_whole("max_new_tokens", max_new_tokens, 1)
        check_whole("top_k", top_k, 0)
        passages = [
            passage_of(net.model, form, x) for x in as_chats(prompts, bool(form.chat), "user")
        ]
        if not (rows := [passage.given + passage.written for passage in passages]):
            raise NoirLensError("There are no prompts; give at least one.")
        for row in rows:
            check_length(form, row, max_new_tokens)
        return cls(net, rows, torch.tensor(seeded(seed).random((len(rows), max_new_tokens))), top_k)

    def write(self, vectors: Vectors) -> list[Passage]:
        """Sample after each prompt, up to and including the first special token."""
        net, written = self.net, [Passage(prompt, []) for prompt in self.prompts]
        ends = {n for n, token in net.model.tokenizer.added_tokens_decoder.items() if token.special}
        starts = [prompt[:-1] for prompt in self.prompts]
        for rows, decoder in decoders(net, starts, self.draws.shape[1], vectors):
            latest = [prompt[-1:] for prompt in self.prompts[rows]]
            for draws in self.draws[rows].T:
                if not (going := [row for row, token in enumerate(latest) if token]):
                    break
                tokens = self._sample(net.logits(decoder.feed(latest)), draws[going])
                for row, token in zip(going, tokens, strict=True):
                    written[rows.start + row].written.append(token)
                    latest[row] = [] if token in ends else [token]
        return written

    def texts(self, passages: Sequence[Passage]) -> list[str]:
        """What was written. It is decoded after its prompt, which keeps a leading space."""

        def decode(tokens: list[int]) -> str:
            return str(self.net.model.tokenizer.decode(tokens, skip_special_tokens=True))

        return [decode(p.given + p.written)[len(decode(p.given)) :] for p in passages]

    def _sample(self, logits: Tensor, draws: Tensor) -> list[int]:
        ids = torch.arange(logits.shape[1]).expand(len(logits), -1)
        if self.top_k:
            logits, ids = logits.topk(min(self.top_k, logits.shape[1]))
        shares = logits.softmax(-1).cpu().cumsum(-1)
        chosen = torch.searchsorted(shares, draws[:, None].float() * shares[:, -1:])
        return ids.cpu().gather(1, chosen)[:, 0].tolist()


def predicting(net: Network, passages: Sequence[Passage], vectors: Vectors) -> Iterator[Tensor]:
    """The final streams from which the written tokens are predicted, in order, a few at a time."""
    starts, room = [p.given[:-1] for p in passages], max(len(p.written) for p in passages)
    for rows, decoder in decoders(net, starts, room, vectors):
        finals = decoder.feed([p.given[-1:] + p.written[:-1] for p in passages[rows]])
        yield from finals.split(_TOKENS_TO_UNEMBED)


def log_likelihoods(net: Network, passages: Sequence[Passage], vectors: Vectors) -> list[Tensor]:
    """For each passage, the log-probability of each of its written tokens."""
    tokens, found = torch.tensor([token for p in passages for token in p.written]), []
    for finals in predicting(net, passages, vectors):
        some, tokens = tokens[: len(finals), None].to(finals.device), tokens[len(finals) :]
        found.append(net.logits(finals).log_softmax(-1).gather(1, some)[:, 0].cpu())
    return list(torch.cat(found).split([len(p.written) for p in passages]))


class Gauge:
    """Measures vectors on the starts of a few texts that the unsteered model wrote."""

    def __init__(self, net: Network, samples: Sequence[Passage]) -> None:
        self.net = net
        self.samples = [Passage(x.given, x.written[:MAX_NEW_TOKENS]) for x in samples[:N_SAMPLES]]
        streams = predicting(net, self.samples, {})
        self._unsteered = [net.logits(x).log_softmax(-1) for x in streams]
        self._entropy = sum(float(-(x.exp() * x).sum()) for x in self._unsteered)
        self._count = sum(map(len, self._unsteered))

    def measure(self, vectors: Vectors, slope: Tensor | None = None) -> tuple[float, float]:
        """KL(steered || unsteered) and the rise of the entropy, both in nats a token.

        The entropy's gradient, for a vector added after the last block, is added to `slope`.
        """
        kl, rise = 0.0, -self._entropy / self._count
        streams = predicting(self.net, self.samples, vectors)
        for finals, before in zip(streams, self._unsteered, strict=True):
            with torch.set_grad_enabled(slope is not None):
                after = self.net.logits(finals := finals.float().requires_grad_()).log_softmax(-1)
                entropy = -((chances := after.exp()) * after).sum() / self._count
            if slope is not None:
                slope += torch.autograd.grad(entropy, finals)[0].sum(0).cpu()
            kl += float((chances * (after - before)).sum()) / self._count
            rise += float(entropy.detach())
        return max(kl, 0.0), rise

    def dosed(
        self, vectors: Vectors, nats: float, with_entropy: bool = False
    ) -> tuple[dict[int, Tensor], float, float]:
        """The multiple of the vectors that costs just under `nats`, and its two measures.

        The cost is the KL, and `with_entropy` also any rise of the entropy.
        """
        scale, power, last = 1.0, 2.0, None
        for _ in range(_MOST_DOSE_STEPS):
            kl, rise = self.measure(dose := {n: scale * v for n, v in vectors.items()})
            share = max(kl + max(rise, 0) * with_entropy, 1e-12) / nats
            if 1 - 2 * _DOSE_TOLERANCE <= share <= 1:
                break
            if last:  # the cost grows as some power of the scale, at first as its square
                power = np.clip(np.log(share / last[1]) / np.log(scale / last[0]), 1, 8)
            last = scale, share
            scale *= float(np.clip(((1 - _DOSE_TOLERANCE) / share) ** (1 / power), 1 / 8, 8))
        return dose, kl, rise


def writer_for(
    model: Any, steering: Steering, prompts: Texts, max_new_tokens: int, top_k: int, seed: int
) -> Writer:
    """A writer in the chat format if the steering was fitted in it, once the two are checked."""
    if not steering.everywhere:
        raise NoirLensError(
            "This steering edits only the answer position, and no generated token; use one from "
            "contrast, or one found with positions='all'."
        )
    steering.check_fits(net := as_network(model))
    form = writing_format(model, steering.origin.format.chat)
    return Writer.of(net, form, prompts, max_new_tokens, top_k, seed)


def generate(
    model: Any,
    steering: Steering | HoldsSteering,
    prompts: Texts,
    *,
    scale: float = 1.0,
    max_new_tokens: int = MAX_NEW_TOKENS,
    top_k: int = TOP_K,
    seed: int = 0,
) -> list[str]:
    """What the model writes with the steering times `scale`. `sweep` explains the arguments."""
    steering = steering_of(steering)
    writer = writer_for(model, steering, prompts, max_new_tokens, top_k, seed)
    with writer.net.evaluating():
        return writer.texts(writer.write(steering.scaled(scale).additions(None)))
