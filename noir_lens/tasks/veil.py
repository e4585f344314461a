"""Hiding the labels' names inside a text, so that the model cannot tell which one is asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from noir_lens.core.messages import listing, notify
from noir_lens.core.storage import Saved
from noir_lens.tasks.prompts import Prompts, common_start

_FILLER = "something"
_CASES = (str, str.lower, str.capitalize, str.title, str.upper)
_LEADS = " \n\"'([*_=-"  # a word's tokens depend on the character before it
_ANCHOR = 6  # tokens
_RARE = 0.03  # a spelling that a larger share of clean texts has is one that the task needs

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Veil(Saved, tag="veil"):
    """Puts a filler token wherever a prompt's text names a label. It needs no tokenizer.

    The text is what lies between the template's two parts, so any other prompt is left as it is.
    """

    spellings: tuple[Tokens, ...]
    """The longest come first."""
    filler: int
    before: Tokens
    """Enough of the template before the text to tell its end, but not its very last token."""
    after: Tokens
    """The template after the text, less its first token, which may merge with the text's last."""

    @classmethod
    def of(cls, tokenizer: Any, labels: Sequence[str], clean: Prompts) -> "Veil | None":
        """The veil for a task's prompts, or `None` if too little template follows their texts."""
        (start, end), first = clean.frame, clean.tokens[0]
        if end < 2:
            notify("Too little of the template follows the text to hide labels in it; add a line.")
            return None
        texts = [_as_string(tokens[start:-end]) for tokens in clean.tokens]

        def is_rare(tokens: Tokens) -> bool:
            return sum(_as_string(tokens) in text for text in texts) <= _RARE * len(texts)

        if needed := [label for label in labels if not is_rare(_after(tokenizer, " ", label))]:
            notify(
                f"Hardening does not hide {listing(needed)} from the model, since the train "
                "texts, or the template between their fields, often say so too."
            )
        words = {case(x) for one in labels for x in (one, one.replace("_", " ")) for case in _CASES}
        spellings = {_after(tokenizer, lead, word) for word in words for lead in _LEADS}
        hidden = tuple(filter(is_rare, sorted(spellings, key=lambda x: (-len(x), x))))
        filler = _after(tokenizer, " ", _FILLER)[-1]
        return cls(hidden, filler, _telling_end(first[:start][1:-1]), tuple(first[1 - end :]))

    def over(self, tokens: list[int]) -> list[int]:
        """A prompt, which may be padded or continued, with its length unchanged."""
        prompt, before = _as_string(tokens), _as_string(self.before)
        start, end = prompt.find(before), prompt.rfind(_as_string(self.after))
        if not 0 <= start < end:
            return tokens
        start, end = start + len(before), end - 1
        text = prompt[start:end]
        for spelling in self.spellings:
            text = text.replace(_as_string(spelling), chr(self.filler) * len(spelling))
        return [*tokens[:start], *map(ord, text), *tokens[start + len(text) :]]

    def over_all(self, prompts: Prompts) -> Prompts:
        return replace(prompts, tokens=list(map(self.over, prompts.tokens)))


def _after(tokenizer: Any, lead: str, word: str) -> Tokens:
    """A word's tokens in the middle of a text, where the character `lead` comes just before it."""
    rows = [tokenizer.encode(f"a{lead}{end}", add_special_tokens=False) for end in ("", word)]
    return tuple(rows[1][common_start(rows) :])


def _telling_end(tokens: list[int]) -> Tokens:
    """The last few tokens, or as many as occur nowhere earlier. The rest may hold today's date."""
    whole = _as_string(tokens)
    starts = range(len(whole) - _ANCHOR, 0, -1)
    return tuple(tokens[next((i for i in starts if whole.find(whole[i:]) == i), 0) :])


def _as_string(tokens: Iterable[int]) -> str:
    """A character for each token, so that a run of tokens can be looked for as a substring."""
    return "".join(map(chr, tokens))
