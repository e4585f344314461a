"""What counts as the same example, so that none is trained on and then scored as held-out.

A text's *letters* are what is left of it without case, spacing and punctuation. Its *cores* are
its letters with up to five more taken off either end. Two texts that share a core are copies of
one another. Only the start of a long core counts, since the model is not shown all of the rest.

Many texts can share a core and differ in the very characters that decide their labels, as in "Is
this number even? 17". Such a core is a *frame*, and those texts are only ever compared whole.
"""

import hashlib
import sys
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

_TRIMS = np.array(list(product(range(6), repeat=2)))
_MOST_TRIMMED = 0.25  # as a share of the letters
_SHORTEST_CORE = 18
_LETTERS_PER_TOKEN = 2  # about half of a token's: a long text keeps half of its limit at the start
_SHORTEST_START = 24
_MOST_COPIES_AT_ODDS = 10  # more texts than this, with one core and several labels, share a frame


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
    """Hashes of each text's cores, for a model that is shown `text_limit` tokens of it."""
    start = max(_LETTERS_PER_TOKEN * text_limit, _SHORTEST_START)
    # Four bytes a letter, so that a core is a slice in any script.
    letters = [_letters(text[: 8 * start])[: 2 * start].encode("utf-32-le") for text in texts]
    lengths = np.array([len(row) // 4 for row in letters], np.int64)
    hashes = np.empty((len(texts), len(_TRIMS)), np.uint64)
    for column, (front, back) in enumerate(_TRIMS):
        spare = np.minimum(lengths - _SHORTEST_CORE, _MOST_TRIMMED * lengths)
        rows = np.flatnonzero((front + back <= spare) | (column == 0))
        ends = 4 * np.minimum(lengths[rows] - back, front + start)
        begin, pairs = 4 * int(front), zip(rows.tolist(), ends.tolist(), strict=True)
        hashes[:, column] = hashes[:, 0]
        hashes[rows, column] = [xxh3_64_intdigest(letters[row][begin:end]) for row, end in pairs]
    return hashes.view(np.int64)


def groups(
    text_cores: Int[np.ndarray, "example core"],
    targets: Int[np.ndarray, " example"],
    across_labels: bool = False,
) -> Groups:
    """A number for each example, from 0 in order of appearance, that its copies share.

    Texts with different labels are different examples, however alike they are. Join them
    `across_labels` to keep them in one fold all the same.
    """
    links = _shared(text_cores, targets).query("not framed or core == whole")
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
    shared = _shared(text_cores, targets, most_copies_at_odds=1)  # a sample shows little of a frame
    unframed = np.delete(text_cores, shared["row"][shared["framed"]], axis=0)
    return np.union1d(unframed, text_cores[:, 0])


def among(
    text_cores: Int[np.ndarray, "example core"], known: Hashes
) -> Bool[np.ndarray, " example"]:
    """Which texts have one of the `known` cores."""
    return pd.Series(text_cores.ravel()).isin(known).to_numpy().reshape(text_cores.shape).any(1)


def _shared(
    text_cores: np.ndarray, targets: np.ndarray, most_copies_at_odds: int = _MOST_COPIES_AT_ODDS
) -> pd.DataFrame:
    """A row for each text and each core that it shares with another text."""
    ordered = np.sort(text_cores, axis=1)
    fresh = np.ones(ordered.shape, bool)
    fresh[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    every = np.sort(ordered[fresh])
    repeated = pd.Series(ordered.ravel()).isin(every[1:][every[1:] == every[:-1]]).to_numpy()
    rows, columns = np.nonzero(fresh & repeated.reshape(fresh.shape))
    table = pd.DataFrame({"row": rows, "core": ordered[rows, columns], "target": targets[rows]})
    table["whole"] = text_cores[rows, 0]
    counts = table.groupby("core")[["target", "whole"]].transform("nunique")
    is_frame = (counts["target"] > 1) & (counts["whole"] > most_copies_at_odds)
    return table.assign(framed=table["row"].isin(table["row"][is_frame]))


def _connected(count: int, rows: np.ndarray, others: np.ndarray) -> Groups:
    links = coo_array((np.ones(len(rows), bool), (rows, others)), shape=(count, count))
    return pd.factorize(connected_components(links, directed=False)[1])[0]


def _letters(text: str) -> str:
    plain = unicodedata.normalize("NFKC", text).casefold()
    return plain.translate(_unwritten()) or plain.strip()


@cache
def _unwritten() -> dict[int, None]:
    """Punctuation, spaces and invisible marks. Symbols, such as + and emoji, carry meaning."""
    common = range(min(sys.maxunicode, 0xFFFF))
    return {code: None for code in common if unicodedata.category(chr(code))[0] in "PZC"}
