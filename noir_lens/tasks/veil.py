"""Hiding the labels' names inside a text, so that the model cannot tell which one is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from noir_lens.core.storage import Saved
from noir_lens.tasks.prompts import Prompts

_FILLER = " something"
_RARE = 0.05  # a spelling that a larger share of clean texts has is one that the task needs

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Veil(Saved, tag="veil"):
    """Puts a filler token wherever a prompt's text names a label. It needs no tokenizer.

    The text is what lies between the template's two parts, so any other prompt is left as it is.
    """

    spellings: tuple[Tokens, ...]
    filler: int
    before: Tokens
    """The template before the text, less its first token, which may be a BOS, and its last."""
    after: Tokens
    """The template after the text, less its first token, which may merge with the text's last."""

    @classmethod
    def of(cls, tokenizer: Any, labels: Iterable[str], clean: Prompts) -> "Veil | None":
        """The veil for a task's prompts, or `None` if too little template follows their texts."""

        def encoded(text: str) -> Tokens:
            return tuple(tokenizer.encode(text, add_special_tokens=False))

        (start, end), first = clean.frame, clean.tokens[0]
        if end < 2:
            return None
        texts = [_as_string(tokens[start:-end]) for tokens in clean.tokens]
        cased = {case(x) for x in labels for case in (str, str.lower, str.capitalize, str.upper)}
        spellings = [
            tokens
            for tokens in sorted({encoded(gap + word) for word in cased for gap in ("", " ")})
            if sum(_as_string(tokens) in text for text in texts) <= _RARE * len(texts)
        ]
        before, after = tuple(first[:start][1:-1]), tuple(first[1 - end :])
        return cls(tuple(spellings), encoded(_FILLER)[-1], before, after)

    def over(self, tokens: list[int]) -> list[int]:
        """A prompt, which may be padded or continued, with its length unchanged."""
        prompt, before = _as_string(tokens), _as_string(self.before)
        start, end = prompt.find(before), prompt.rfind(_as_string(self.after))
        if not 0 <= start < end:
            return tokens
        start, end = start + len(before), end - 1
        text = prompt[start:end]
        for spelling in sorted(self.spellings, key=len, reverse=True):
            text = text.replace(_as_string(spelling), chr(self.filler) * len(spelling))
        return [*tokens[:start], *map(ord, text), *tokens[start + len(text) :]]

    def over_all(self, prompts: Prompts) -> Prompts:
        return replace(prompts, tokens=list(map(self.over, prompts.tokens)))


def _as_string(tokens: Iterable[int]) -> str:
    """A character for each token, so that a run of tokens can be looked for as a substring."""
    return "".join(map(chr, tokens))
