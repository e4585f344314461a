"""The text that a tuned lens is fitted on: passages of the user's, or of the model's own."""

from collections.abc import Iterable

import numpy as np
import torch

from noir_lens.core.messages import NoirLensError
from noir_lens.model import Network
from noir_lens.steering.writing import Writer
from noir_lens.tasks.prompts import tokenizer_of
from noir_lens.tasks.texts import checked_texts
from noir_lens.tasks.tokenizing import tokenize

_FEWEST_TOKENS = 2_000
_FEWEST_PASSAGES = 16
_TOP_K = 500
_LONGEST = 256  # tokens
_CHARACTERS_A_TOKEN = 5  # roughly, so that a long text need not be tokenised whole
_OPENINGS = range(300, 5_000)  # common tokens, in most vocabularies


def corpus(
    net: Network, texts: Iterable[str] | None, max_tokens: int, rng: np.random.Generator
) -> list[list[int]]:
    """Passages in random order. About half of them start with the BOS token, if there is one."""
    tokenizer = tokenizer_of(net.model)
    longest = max(min(_LONGEST, net.model.cfg.n_ctx - 1, max_tokens // _FEWEST_PASSAGES), 1)
    size = longest * _CHARACTERS_A_TOKEN
    pieces = [
        text[start : start + size]
        for text in (
            _written(net, max_tokens, longest // 2, rng) if texts is None else checked_texts(texts)
        )
        for start in range(0, len(text), size)
    ]
    found: list[list[int]] = []
    count, bos = 0, [tokenizer.bos_token_id][: tokenizer.bos_token_id is not None]
    for piece in rng.permutation(len(pieces)):
        tokens = tokenize(tokenizer, pieces[piece])["input_ids"][: min(longest, max_tokens - count)]
        found += [bos * int(rng.integers(2)) + tokens] if tokens else []
        if (count := count + len(tokens)) >= max_tokens:
            break
    if count < _FEWEST_TOKENS or len(found) < _FEWEST_PASSAGES:
        raise NoirLensError(
            f"{count:,} tokens in {len(found)} passages are too few to fit a lens; give at least "
            f"{_FEWEST_TOKENS:,} in {_FEWEST_PASSAGES}, or no texts, and the model writes its own."
        )
    return found


def _written(net: Network, n_tokens: int, length: int, rng: np.random.Generator) -> list[str]:
    """The model's own samples, each from a random first token, which keeps their subjects apart."""
    tokenizer, texts, count = net.model.tokenizer, [], 0
    openings = _OPENINGS if len(tokenizer) > _OPENINGS.stop else range(len(tokenizer))
    bos = [tokenizer.bos_token_id][: tokenizer.bos_token_id is not None]
    while count < n_tokens and length:
        starts = [[*bos, int(x)] for x in rng.choice(openings, (n_tokens - count) // length + 1)]
        draws = torch.tensor(rng.random((len(starts), length)))
        rows = [x.given[-1:] + x.written for x in Writer(net, starts, draws, _TOP_K).write({})]
        texts += tokenizer.batch_decode(rows, skip_special_tokens=True)
        count += sum(map(len, rows))
    return texts
