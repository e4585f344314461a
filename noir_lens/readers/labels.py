"""From labels as they were typed to the words that the model should answer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.readers.cells import cell_key, is_number

# What R, pandas, databases and spreadsheets write in place of a missing value.
_PLACEHOLDERS = {"na", "n/a", "nan", "null", "#n/a", "#div/0!", "#name?", "#ref!", "#value!"}
_MOST_MISSING_SHARE = 0.1


def label_words(
    labels: Sequence[str], label_map: Mapping[Any, Any], classes: Sequence[str], template: str
) -> list[str]:
    """One word per label, empty if it is missing or `label_map` drops it.

    `classes` decides a word's spelling, then `label_map`, then the template if it names all
    the words; any other is put in lower case.
    """
    renamed = _by_key(label_map)
    given = {cell_key(word): word for word in (*renamed.values(), *classes)}
    counts = Counter(filter(None, labels))
    missing = _placeholders(counts, named={*renamed, *given})
    keys = {spelling: cell_key(spelling) for spelling in sorted(counts.keys() - missing)}
    _refuse_numbers(sorted({*keys.values()} - renamed.keys() - given.keys()))

    word_of_key: dict[str, str] = {}
    for spelling, key in keys.items():  # Sorted, so that the order of rows has no say.
        word = renamed[key] if key in renamed else _plain(spelling)
        word_of_key.setdefault(key, given.get(cell_key(word), word))
    word_of_key |= _as_in(
        template, {k: w for k, w in word_of_key.items() if w not in given.values()}
    )
    words = [word_of_key[keys[label]] if label in keys else "" for label in labels]

    if unused := sorted(renamed.keys() - word_of_key.keys()):
        notify(f"The label map names {listing(unused)}, which the data does not have.")
    respelled = [s for s, key in keys.items() if key not in renamed and s != word_of_key[key]]
    if respelled:
        result = sorted({word_of_key[keys[spelling]] for spelling in respelled})
        notify(f"Reading the label(s) {listing(respelled)} as {listing(result)}.")
    return words


def _by_key(label_map: Mapping[Any, Any]) -> dict[str, str]:
    if not isinstance(label_map, Mapping):
        raise NoirLensError('label_map is not a dict; write it as {0: "negative", 1: "positive"}.')
    renamed: dict[str, str] = {}
    for label, word in label_map.items():
        if word is not None and not (isinstance(word, str) and word.strip()):
            raise NoirLensError(f"The label map turns {label!r} into {word!r}; give a word.")
        if renamed.setdefault(cell_key(label), word or "") != (word or ""):
            raise NoirLensError(f"The label map gives {label!r} two words; keep one.")
    return renamed


def _placeholders(counts: Counter[str], named: set[str]) -> set[str]:
    """The labels that stand for no label. A frequent "NA" is a class, such as North America."""
    rare = _MOST_MISSING_SHARE * counts.total()
    keys = _PLACEHOLDERS - named
    found = {label for label, count in counts.items() if count <= rare and cell_key(label) in keys}
    if found:
        notify(f"Reading {listing(sorted(found))} as no label; a label map can keep it as one.")
    return found


def _refuse_numbers(keys: Sequence[str]) -> None:
    numbers = list(filter(is_number, keys))
    if numbers:
        raise NoirLensError(
            f"The label(s) {listing(numbers)} are bare numbers, and the model answers in words; "
            'name each, as in label_map={0: "negative", 1: "positive"} or --label-map '
            f"0=negative,1=positive, or drop its rows, as in label_map={{{numbers[0]}: None}} or "
            f"--label-map '{numbers[0]}='."
            if len(numbers) <= limits.MAX_LABELS
            else f"The labels are {len(numbers)} different numbers, over the limit of "
            f"{limits.MAX_LABELS} labels; check that the label column is the right one."
        )


def _plain(spelling: str) -> str:
    """Lower case, as a word follows "Answer:". A lone letter names an option and keeps its case."""
    composed = unicodedata.normalize("NFC", spelling).replace("\u200b", "")
    word = " ".join(composed.split()).removesuffix(".") or spelling
    return word if len(word) == 1 else word.lower()


def _as_in(template: str, words: dict[str, str]) -> dict[str, str]:
    """The words as a template such as "Answer Yes or No:" asks for them, if it names them all."""
    found = {
        key: re.findall(rf"\b{re.escape(word)}\b", template, re.IGNORECASE)
        for key, word in words.items()
    }
    as_typed = any(words[key] in spellings for key, spellings in found.items())
    return {} if as_typed or not all(found.values()) else {k: v[-1] for k, v in found.items()}
