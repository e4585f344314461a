"""What counts as the same example, so that none is trained on and then scored as held-out.

A text's *letters* are what is left of it without case, spacing and punctuation. Its *cores* are
its letters with up to five more taken off either end. Two texts that share a core are copies of
one another. Of a text that is long enough to be cut, the start alone makes a core.

A short text would have too little left, so it has *weak* cores: itself without a short word at
either end. Those match only another text that is just that core.

Many texts can share a core and differ in the very characters that decide their labels, as in "Is
this number even? 17". Such a core is *boilerplate*, and those texts are only ever compared whole.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_64_intdigest

Hashes = Int[np.ndarray, " hash"]
Groups = Int[np.ndarray, " example"]

_MOST_TRIMMED = 5
_TRIMS = np.array(list(product(range(_MOST_TRIMMED + 1), repeat=2)))
_SHORTEST_CORE, _SHORTEST_WEAK_CORE, _SHORTEST_START = 18, 6, 24
_LETTERS_PER_TOKEN = 4
_OTHER_LABELS = 0.25  # the share of them that makes a core boilerplate; fewer may be mislabelled
_WEAK = 1  # the bit that marks the hash of a weak core


def digests(texts: Iterable[str]) -> Int[np.ndarray, " example"]:
    """A number per text, the same for texts that differ only in case or spacing."""
    plain = (" ".join(text.casefold().split()).encode() for text in texts)
    joined = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in plain)
    return np.frombuffer(joined, dtype="<i8").copy()


def prompt_digests(prompts: Iterable[Sequence[int]]) -> Int[np.ndarray, " example"]:
    """A number per prompt, the same for the texts that the model cannot tell apart."""
    hashes = [xxh3_64_intdigest(np.array(tokens, "<i8").tobytes()) for tokens in prompts]
    return np.array(hashes, np.uint64).view(np.int64)


def cores(texts: Sequence[str], text_limit: int) -> Int[np.ndarray, "example core"]:
    """Hashes of each text's cores, the whole text first. The model sees `text_limit` tokens."""
    letters = [_letters(text) for text in texts]
    lengths = np.array([len(row) for row in letters], np.int64)
    # A text that is cut keeps half of the limit at its start.
    start = max(_LETTERS_PER_TOKEN * text_limit // 2, _SHORTEST_START)
    is_long = lengths > 1.5 * start
    spare = np.minimum(lengths - _SHORTEST_CORE, lengths // 4)

    hashes = np.tile(_hashes(letters)[:, None], len(_TRIMS) + 4)
    for column, (front, back) in enumerate(_TRIMS.tolist(), 1):
        rows = np.flatnonzero((front + back <= spare) & (is_long | (front + back > 0)))
        ends = np.where(is_long, front + start, lengths - back)[rows]
        pairs = zip(rows.tolist(), ends.tolist(), strict=True)
        hashes[rows, column] = _hashes(letters[row][front:end] for row, end in pairs)
    for row in np.flatnonzero(spare < 2 * _MOST_TRIMMED).tolist():
        weak = _hashes(_without_end_words(texts[row], letters[row])) | _WEAK
        hashes[row, hashes.shape[1] - len(weak) :] = weak
    return hashes


def wholes(texts: Sequence[str]) -> Int[np.ndarray, "example 1"]:
    """Cores under which only the very same text is a copy."""
    return _hashes(texts)[:, None]


def groups(
    text_cores: Int[np.ndarray, "example core"],
    targets: Int[np.ndarray, " example"],
    across_labels: bool = False,
) -> Groups:
    """A number for each example, from 0 in order of appearance, that its copies share.

    Texts with different labels are different examples, however alike they are. Join them
    `across_labels` to keep them in one fold all the same.
    """
    links = _shared(text_cores, targets).query("not boilerplate or core == whole")
    anchors = links.groupby(["core"] if across_labels else ["core", "target"])["row"].transform(
        "first"
    )
    return _connected(len(targets), links["row"].to_numpy(), anchors.to_numpy())


def merged(*groupings: Groups) -> Groups:
    """The groups in which examples end up when they share a number in any of the groupings."""
    rows, anchors = np.arange(len(groupings[0])), []
    for numbers in groupings:
        _, firsts, group_of = np.unique(numbers, return_index=True, return_inverse=True)
        anchors.append(firsts[group_of])
    return _connected(len(rows), np.tile(rows, len(anchors)), np.concatenate(anchors))


def telltale(
    text_cores: Int[np.ndarray, "example core"], targets: Int[np.ndarray, " example"]
) -> Hashes:
    """The cores by which a copy of one of some train examples is known."""
    shared = _shared(text_cores, targets)
    others = np.delete(text_cores, shared["row"][shared["boilerplate"]], axis=0)
    return np.union1d(others, text_cores[:, 0])


def among(
    text_cores: Int[np.ndarray, "example core"], known: Hashes
) -> Bool[np.ndarray, " example"]:
    """Which texts have one of the `known` cores."""
    return _is_in(text_cores & ~_WEAK, known).any(1) | _is_in(text_cores[:, 0] | _WEAK, known)


def _shared(text_cores: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
    """A row for each text and each core that it shares with another text."""
    ordered, weak = text_cores.copy(), text_cores & _WEAK > 0
    matched = np.where(_is_in(ordered[weak] ^ _WEAK, text_cores[:, 0]), _WEAK, 0)
    ordered[weak] ^= matched
    ordered.sort(axis=1)
    fresh = ordered & _WEAK == 0
    fresh[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    every = np.sort(ordered[fresh])
    rows, columns = np.nonzero(fresh & _is_in(ordered, every[1:][every[1:] == every[:-1]]))
    table = pd.DataFrame({"row": rows, "core": ordered[rows, columns], "target": targets[rows]})
    table["whole"] = text_cores[rows, 0]

    distinct = table.drop_duplicates(["core", "whole"])
    counts = distinct.groupby(["core", "target"]).size().groupby("core").agg(["sum", "max"])
    sizes, commonest = (table["core"].map(counts[column]) for column in counts)
    # A text goes by the core that it shares most widely, where one wrong label weighs least.
    widest = sizes == sizes.groupby(table["row"]).transform("max")
    mixed = widest & (commonest <= (1 - _OTHER_LABELS) * sizes)
    return table.assign(boilerplate=table["row"].isin(table["row"][mixed]))


def _is_in(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    return pd.Series(hashes.ravel()).isin(known).to_numpy().reshape(hashes.shape)


def _hashes(texts: Iterable[str]) -> Hashes:
    hashes = [xxh3_64_intdigest(text.encode()) for text in texts]
    return np.array(hashes, np.uint64).view(np.int64) & ~_WEAK


def _without_end_words(text: str, letters: str) -> list[str]:
    words = [word for word in _plain(text).split() if word.translate(_unwritten())] or [""]
    first, last = (len(words[end].translate(_unwritten())) for end in (0, -1))
    return [
        letters[front : len(letters) - back]
        for front, back in ((first, 0), (0, last), (first, last))
        if max(front, back) <= _MOST_TRIMMED and len(letters) - front - back >= _SHORTEST_WEAK_CORE
    ]


def _connected(count: int, rows: np.ndarray, others: np.ndarray) -> Groups:
    links = coo_array((np.ones(len(rows), bool), (rows, others)), shape=(count, count))
    return pd.factorize(connected_components(links, directed=False)[1])[0]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _letters(text: str) -> str:
    return _plain(text).translate(_unwritten()) or text.strip()


@cache
def _unwritten() -> dict[int, None]:
    """Punctuation, spaces and invisible marks. Symbols, such as + and emoji, carry meaning."""
    common = range(0x10000)
    return {code: None for code in common if unicodedata.category(chr(code))[0] in "PZC"}
