"""From texts to the exact tokens that a model is given, and the token that scores each label."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from noir_lens.core.messages import NoirLensError, listing
from noir_lens.core.storage import Saved

SLOT = "{text}"
MAX_TEXT_TOKENS = 512
# No token is this long, so a huge text can be shortened before the tokenizer sees it.
_MOST_CHARACTERS_PER_TOKEN = 64
# Tokens can split differently where a text meets the template.
_SEAM_TOKENS = 4


@dataclass(frozen=True)
class Prompts:
    """Tokenised prompts. The answer position is the last token of each."""

    tokens: list[list[int]]
    label_ids: tuple[int, ...]
    frame: tuple[int, int]
    """How many of the template's tokens come before the text, and how many after it."""
    n_cut: int = 0

    def take(self, rows: Sequence[int]) -> "Prompts":
        return replace(self, tokens=[self.tokens[row] for row in rows])


@dataclass(frozen=True)
class PromptFormat(Saved, tag="prompt-format"):
    """All that decides a prompt, apart from its text. `None` leaves a choice open."""

    classes: tuple[str, ...]
    template: str | None = None
    chat: bool | None = None
    prepend_bos: bool | None = None
    max_text_tokens: int | None = None
    context: int | None = None
    """The most tokens that the model takes."""

    @property
    def text_limit(self) -> int:
        return MAX_TEXT_TOKENS if self.max_text_tokens is None else self.max_text_tokens

    def options(self) -> dict[str, Any]:
        """This format as keywords of `Task`."""
        return {name: value for name, value in vars(self).items() if name != "context"}

    def for_model(self, model: Any) -> "PromptFormat":
        """This format with every open choice made as a TransformerLens model would have it."""
        has_chat = bool(getattr(tokenizer_of(model), "chat_template", None))
        if self.chat and not has_chat:
            raise NoirLensError("This model has no chat template; leave the chat option out.")
        *others, last = self.classes
        question = f"Is this text {', '.join(others)} or {last}?"
        bos = model.cfg.default_prepend_bos if self.prepend_bos is None else self.prepend_bos
        return replace(
            self,
            template=self.template or f"Text: {SLOT}\nQuestion: {question}\nAnswer:",
            chat=has_chat and self.template is None if self.chat is None else self.chat,
            prepend_bos=bool(bos),
            max_text_tokens=self.text_limit,
            context=model.cfg.n_ctx if model.cfg.n_ctx > 0 else None,
        )

    def encode(self, tokenizer: Any, texts: Sequence[str]) -> Prompts:
        """Each text's prompt, up to the token at which the labels part ways."""
        if not texts:
            raise NoirLensError("There are no texts; give at least one.")
        page = self._page(tokenizer)
        answers = [page + _gap(page) + label for label in self.classes]
        samples = [self._fill(tokenizer, answer, ["the"])[0] for answer in answers]
        shared = common_start(samples)
        label_ids = self._label_ids(samples, shared)

        # A prompt is tokenised with a label after it, which is then taken off: a closing space
        # or a word that all labels share thus lands where the tokenizer would put it.
        fitted = self.cut(tokenizer, texts)
        answered = self._fill(tokenizer, answers[0], fitted)
        tokens = [row[: shared - len(samples[0])] for row in answered]
        if not all(tokens):
            raise NoirLensError("A text is empty and so is the template; remove the empty text.")

        other = self._fill(tokenizer, answers[0], ["7"])[0][: shared - len(samples[0])]
        before = common_start([samples[0], other])
        after = common_start([samples[0][:shared][::-1], other[::-1]])
        n_cut = sum(len(short) < len(text) for short, text in zip(fitted, texts, strict=True))
        return Prompts(tokens, label_ids, (before, after), n_cut)

    def cut(self, tokenizer: Any, texts: Sequence[str], reserve: int = 0) -> list[str]:
        """The texts, cut to `max_text_tokens` and to the model's room less `reserve` tokens."""
        limit = self.text_limit
        if self.context:
            page = self._page(tokenizer)
            taken = len(self._fill(tokenizer, f"{page} {max(self.classes, key=len)}", [""])[0])
            limit = min(limit, (self.context - taken) // page.count(SLOT) - _SEAM_TOKENS - reserve)
            if limit < 1:
                raise NoirLensError(
                    f"The template takes {taken} of the model's {self.context} tokens and leaves "
                    "no room for the text; shorten it."
                )

        def shorten(text: str) -> str:
            if len(text.encode(errors="replace")) < limit:
                return text
            text = text[: limit * _MOST_CHARACTERS_PER_TOKEN]
            spans = _tokenize(tokenizer, text, plain=True, return_offsets_mapping=True)
            offsets = spans["offset_mapping"]
            return text[: offsets[limit][0]].rstrip() if len(offsets) > limit else text

        return [shorten(text) for text in texts]

    def _page(self, tokenizer: Any) -> str:
        """The template as the model reads it. In a chat, its closing cue opens the reply."""
        template = self.template or SLOT
        if not self.chat:
            return template
        request, _, cue = template.rpartition("\n")
        if SLOT in cue or not cue.rstrip().endswith((":", "\N{FULLWIDTH COLON}")):
            request, cue = template, ""
        turns = [{"role": "user", "content": request}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(tokenizer.apply_chat_template(turns, **options)) + cue

    def _fill(self, tokenizer: Any, page: str, texts: Sequence[str]) -> list[list[int]]:
        """Tokens of the page with each text in it. Only the page can hold special tokens."""
        special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        names = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        pattern = re.compile(f"({names or '(?!)'})")

        def piecewise(text: str) -> list[int]:
            pieces = [
                _tokenize(tokenizer, piece.replace(SLOT, text), plain=piece not in special)
                for piece in pattern.split(page)
            ]
            return [token for piece in pieces for token in piece["input_ids"]]

        whole = _tokenize(tokenizer, [page.replace(SLOT, text) for text in texts])["input_ids"]
        rows = [
            piecewise(text) if pattern.search(text) else row
            for text, row in zip(texts, whole, strict=True)
        ]
        bos = tokenizer.bos_token_id
        if not self.prepend_bos or bos is None:
            return rows
        return [row if row[:1] == [bos] else [bos, *row] for row in rows]

    def _label_ids(self, samples: list[list[int]], shared: int) -> tuple[int, ...]:
        firsts = [sample[shared] if len(sample) > shared else None for sample in samples]
        clashing = [
            label
            for label, first in zip(self.classes, firsts, strict=True)
            if first is None or firsts.count(first) > 1
        ]
        if clashing:
            rewording = {label: chr(ord("A") + i) for i, label in enumerate(self.classes[:4])}
            raise NoirLensError(
                f"This model cannot tell the labels {listing(clashing)} from the others by their "
                "first token; reword them to start differently, with one plain word each or with "
                f"letters that the template explains, such as label_map={rewording}."
            )
        return tuple(first for first in firsts if first is not None)


def common_start(rows: Sequence[list[int]]) -> int:
    """How many tokens all rows start with."""
    extremes = zip(min(rows), max(rows), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], extremes))


def tokenizer_of(model: Any) -> Any:
    if getattr(model, "tokenizer", None) is None or not hasattr(model, "cfg"):
        raise NoirLensError(
            f"Expected a TransformerLens model with a tokenizer, not this {type(model).__name__}; "
            "get one from noir_lens.load_model(name)."
        )
    return model.tokenizer


def _tokenize(tokenizer: Any, text: str | list[str], plain: bool = False, **options: bool) -> Any:
    return tokenizer(
        text, add_special_tokens=False, split_special_tokens=plain, verbose=False, **options
    )


def _gap(page: str) -> str:
    """The space, if any, that a writer would leave between the prompt and its answer."""
    last = page[-1]
    opens = last in "([" or page.endswith((' "', " '"))
    return "" if last.isspace() or opens or unicodedata.east_asian_width(last) in "WF" else " "
