"""The token with which a word continues a prompt."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from noir_lens.tasks.prompts import common_start
from noir_lens.tasks.tokenizing import tokenize

Words = str | tuple[str, ...]
Row = tuple[str, Words, Words | None, str | None]
"""A prompt, its answer, its rival and its corrupted prompt."""

_LAST_WORD = re.compile(r"\s*\S{0,24}\s*\Z")
_MOST_CHARACTERS_PER_TOKEN = 64


class Continued(NamedTuple):
    """A row in tokens. What its answer and rival start with is part of both prompts."""

    tokens: list[int]
    corrupted: list[int]
    answer: tuple[int, ...]
    rival: tuple[int, ...]
    problem: str | None
    """Why the row cannot be used, if it cannot."""


def continued(
    tokenizer: Any, rows: Sequence[Row], bos: int | None, context: int
) -> list[Continued]:
    @cache
    def ids(text: str) -> list[int]:
        return tokenize(tokenizer, text)["input_ids"]

    def start(prompt: str) -> list[int]:
        # Closing spaces go with the word, where a tokenizer puts them. Too long is too long.
        most = context * _MOST_CHARACTERS_PER_TOKEN if context > 0 else None
        tokens = ids(prompt.rstrip(" ")[:most])
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def one(prompt: str, answer: Words, rival: Words | None, corrupted: str | None) -> Continued:
        answers, rivals = ([_after(prompt, x, ids) for x in _each(w)] for w in (answer, rival))
        every = answers + rivals
        shared = common_start(every)
        if not rivals:  # only a space or bracket is passed over, as before a number or in (A)
            blank = [not tokenizer.decode([token]).strip(" ([{") for token in every[0][:shared]]
            shared = min([*blank, False].index(False), min(map(len, every)) - 1)
        tokens, other = (start(text) + every[0][:shared] for text in (prompt, corrupted or ""))
        own, theirs = (
            tuple(sorted({x[shared] for x in xs if x[shared:]})) for xs in (answers, rivals)
        )

        problem = None
        if set(own) & set(theirs) or any(len(x) <= shared for x in every):
            problem = "the answer and the rival share their first token"
        elif not tokens:
            problem = "the prompt is empty"
        elif 0 < context < len(tokens):
            problem = f"the prompt is longer than the model's {context:,} tokens"
        elif corrupted is not None and len(other) != len(tokens):
            problem = f"the prompt has {len(tokens)} tokens and the corrupted one {len(other)}"
        return Continued(tokens, other, own, theirs, problem)

    return [one(*row) for row in rows]


def _each(words: Words | None) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else words or ()


def _after(prompt: str, word: str, ids: Callable[[str], list[int]]) -> list[int]:
    """A word's tokens after a prompt. If it would fuse with the prompt's end, it stands alone."""
    stem = prompt.rstrip(" ")
    spaces = prompt[len(stem) :]
    written = spaces + word.lstrip(" ") if spaces else _gap(prompt, word) + word
    end = next(_LAST_WORD.finditer(stem[-48:]))[0]
    before, both = ids(end), ids(end + written)
    return both[len(before) :] if both[: len(before)] == before else ids(written)


def _gap(prompt: str, word: str) -> str:
    """The space, if any, that a writer would put before the word."""
    last = prompt[-1:] or " "
    opens = (
        last in "([{$£€"
        or word[0] in ".,;:!?)]}'\N{RIGHT SINGLE QUOTATION MARK}%"
        or prompt.endswith((' "', " '"))
    )
    runs_on = (last.isdigit() and word[0].isdigit()) or unicodedata.east_asian_width(last) in "WF"
    return "" if last.isspace() or word[0].isspace() or opens or runs_on else " "
