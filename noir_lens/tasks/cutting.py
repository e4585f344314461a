"""Shortening a text to a number of tokens. What is kept is kept character for character."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from noir_lens.tasks.tokenizing import tokenize

# No token is this long, so a huge text can be shortened before the tokenizer sees it.
_MOST_CHARACTERS_PER_TOKEN = 64


def shortened(
    tokenizer: Any, fields: Mapping[str, str], limit: int, keep_end: bool
) -> dict[str, str]:
    """Fields of `limit` tokens in all. The longest lose their middles, or else their ends."""
    reach = limit * _MOST_CHARACTERS_PER_TOKEN
    texts = {name: _Tokenised(tokenizer, text, reach, keep_end) for name, text in fields.items()}
    # Short fields stay whole, and the others share what is left equally.
    lengths = [text.length for text in texts.values()]
    most = bisect_right(range(1, limit + 1), limit, key=lambda n: sum(min(n, x) for x in lengths))
    end = most // 2 if keep_end else 0
    return {
        name: text.text if text.length <= most else text.first(most - end) + text.last(end).rstrip()
        for name, text in texts.items()
    }


class _Tokenised:
    """A text and where its tokens lie. A slow tokenizer does not say, so that is searched for."""

    def __init__(self, tokenizer: Any, text: str, reach: int, keep_end: bool) -> None:
        if len(text) > reach:
            text = text[: reach // 2] + text[-reach // 2 :] if keep_end else text[:reach]
        fast = getattr(tokenizer, "is_fast", False)
        found = tokenize(tokenizer, text, plain=True, return_offsets_mapping=fast)
        self.tokenizer, self.text = tokenizer, text
        self.length, self.offsets = len(found["input_ids"]), found.get("offset_mapping")

    def first(self, n: int) -> str:
        if self.offsets:
            return self.text[: self.offsets[n][0]].rstrip()
        sizes = range(1, len(self.text))
        return self.text[: bisect_right(sizes, n, key=lambda i: self._count(slice(i)))].rstrip()

    def last(self, n: int) -> str:
        if self.offsets:
            return self.text[self.offsets[-n - 1][1] :] if n else ""
        sizes = range(1, len(self.text))
        size = bisect_right(sizes, n, key=lambda i: self._count(slice(-i, None)))
        return self.text[len(self.text) - size :]

    def _count(self, part: slice) -> int:
        return len(tokenize(self.tokenizer, self.text[part], plain=True)["input_ids"])
