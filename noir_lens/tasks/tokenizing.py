"""Tokenising a page with texts in it, so that only the page can hold special tokens."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from noir_lens.tasks.templates import Page, filled

_MOST_TOKENS_A_CHARACTER = 8  # a token can end one character and start the next
# A fast tokenizer keeps `split_special_tokens` as a setting of its own between two calls.
_one_at_a_time = threading.Lock()


def tokenize(tokenizer: Any, text: str | list[str], plain: bool = False, **options: bool) -> Any:
    """What the tokenizer returns. With `plain`, a special token's name is ordinary characters."""
    with _one_at_a_time:
        return tokenizer(
            text, add_special_tokens=False, split_special_tokens=plain, verbose=False, **options
        )


def special_tokens(tokenizer: Any) -> re.Pattern[str]:
    """A pattern whose one group matches any special token."""
    special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
    names = "|".join(map(re.escape, sorted(special, key=lambda name: (-len(name), name))))
    return re.compile(f"({names or '(?!)'})")


def fill(tokenizer: Any, page: Page, rows: Sequence[Mapping[str, str]]) -> list[list[int]]:
    """The tokens of the page with each row's fields in it."""
    special = special_tokens(tokenizer)

    def piecewise(fields: Mapping[str, str]) -> list[int]:
        runs = [""]  # plain text and special tokens, in turn
        for i, piece in enumerate(page):
            first, *rest = [fields[piece]] if i % 2 else special.split(piece)
            runs[-1:] = [runs[-1] + first, *rest]
        parts = [tokenize(tokenizer, run, plain=i % 2 == 0) for i, run in enumerate(runs)]
        return [token for part in parts for token in part["input_ids"]]

    whole = tokenize(tokenizer, [filled(page, fields) for fields in rows])["input_ids"]
    return [
        piecewise(fields) if special.search("".join(fields.values())) else tokens
        for fields, tokens in zip(rows, whole, strict=True)
    ]


def readable(tokenizer: Any, tokens: Sequence[int]) -> tuple[str, ...]:
    """Each token's text. Tokens that share a character, as an emoji's do, show it and a count."""
    texts: list[str] = []
    while (start := len(texts)) < len(tokens):
        ends = range(start + 1, min(start + _MOST_TOKENS_A_CHARACTER, len(tokens)) + 1)
        pieces = ((end - start, _decoded(tokenizer, tokens, start, end)) for end in ends)
        count, text = next((x for x in pieces if "\ufffd" not in x[1]), (1, "\ufffd"))
        texts += [text] if count == 1 else [f"{text} {i + 1}/{count}" for i in range(count)]
    return tuple(texts)


def _decoded(tokenizer: Any, tokens: Sequence[int], start: int, end: int) -> str:
    """Some tokenizers drop the space before a text's first word, so the token before comes too."""
    before, both = (tokenizer.decode(tokens[max(start - 1, 0) : stop]) for stop in (start, end))
    whole = "\ufffd" not in before and both.startswith(before)
    return both[len(before) :] if whole else tokenizer.decode(tokens[start:end])
