"""Single tokens that are scored in place of labels which start alike, and their legend."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from string import ascii_uppercase
from typing import Any

from noir_lens.core.messages import NoirLensError
from noir_lens.tasks.templates import Page, page_of
from noir_lens.tasks.tokenizing import special_tokens, tokenize

LEGEND_TITLE = "Answer with the code of the right label."
_VOCABULARY_TRIED = 4096


def gap_after(page: Page) -> str:
    """The space, if any, that a writer would leave between the prompt and its answer."""
    end = page[-1] or "text"
    opens = end[-1] in "([" or end.endswith((' "', " '"))
    return (
        "" if end[-1].isspace() or opens or unicodedata.east_asian_width(end[-1]) in "WF" else " "
    )


def choose_stand_ins(tokenizer: Any, page: Page, classes: Sequence[str]) -> tuple[str, ...]:
    """A continuation of the page for each class. They differ in their last token alone."""
    for candidates in _candidates(tokenizer, gap_after(page)):
        unused = [one for one in candidates if one.strip() not in classes]
        rows = tokenize(tokenizer, [f"the{page[-1]}{one}" for one in unused])["input_ids"]
        by_start: defaultdict[tuple[int, ...], dict[int, str]] = defaultdict(dict)
        for candidate, (*start, last) in zip(unused, rows, strict=True):
            alike = by_start[tuple(start)]
            repeated = candidate.strip() in map(str.strip, alike.values())
            if last != tokenizer.unk_token_id and not repeated:
                alike.setdefault(last, candidate)
            if len(alike) == len(classes):
                return tuple(alike.values())
    raise NoirLensError(
        f"This model's tokenizer has too few tokens to tell {len(classes)} labels apart; "
        "merge some with a label map."
    )


def with_legend(tokenizer: Any, text: str, stand_ins: Mapping[str, str]) -> str:
    """A marked text with a legend ahead of the paragraph that holds its first field."""
    lines = [f"{code}: {label.replace('_', ' ')}" for label, code in stand_ins.items()]
    legend = "\n".join([LEGEND_TITLE, *lines, "\n"])
    # A template that spells out a chat has its special tokens, and a role, ahead of the request.
    breaks = rf"(?s).*(\n\n|{special_tokens(tokenizer).pattern}(\w*\n)?)|"
    start = re.match(breaks, page_of(text)[0]).end()  # type: ignore[union-attr]
    return text if legend in text else text[:start] + legend + text[start:]


def _candidates(tokenizer: Any, gap: str) -> Iterator[list[str]]:
    """Letters, numbers, pairs of letters, and at last any words that the vocabulary has."""
    pairs = map("".join, product(ascii_uppercase, repeat=2))
    for family in (ascii_uppercase, map(str, range(1, 201)), [*ascii_uppercase, *pairs]):
        yield [gap + one for one in family]
    ids = range(min(len(tokenizer), _VOCABULARY_TRIED))
    words = [word for i in ids if (word := tokenizer.decode([i]).strip()).isalnum()]
    yield [space + word for space in (gap, "") for word in words]
