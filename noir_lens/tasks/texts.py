"""An example's text: one string, or several named fields that pass for one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing


class Joined(str):
    """Fields, one to a line. Whatever only needs a text sees a string; prompts use `fields`."""

    fields: dict[str, str]


def text_of(fields: Mapping[str, str]) -> str:
    if list(fields) == ["text"]:
        return fields["text"]
    text = Joined("\n".join(fields.values()))
    text.fields = dict(fields)
    return text


def fields_of(text: str, names: Sequence[str] | None = None) -> dict[str, str]:
    """A text's fields, or those that a template names. A lone field fills a lone slot."""
    fields = text.fields if isinstance(text, Joined) else {"text": text}
    if names is None:
        return fields
    return {names[0]: str(text)} if len(names) == len(fields) == 1 else _picked(fields, names)


def checked_texts(texts: Iterable[Any], names: Sequence[str] | None = None) -> tuple[str, ...]:
    """A string for each row of strings, of mappings from name to string, or of a DataFrame.

    Only the fields in `names` are kept. Without `names`, all that hold strings are.
    """
    plain = names is None or tuple(names) == ("text",)
    if isinstance(texts, pd.DataFrame) and (names is None or not plain):
        texts = texts.to_dict("records")

    def checked(row: int, text: Any) -> str:
        if type(text) is str or not isinstance(text, Mapping | Joined):
            text = _checked_field(text, "text", row)
            if plain:
                return text
        fields = text if isinstance(text, Mapping) else fields_of(text)
        kept = names or [name for name, value in fields.items() if isinstance(value, str)]
        picked = _picked(fields, kept).items()
        return text_of({name: _checked_field(value, name, row) for name, value in picked})

    return tuple(checked(row, text) for row, text in enumerate(_rows(texts, "text")))


def checked_labels(labels: Iterable[Any]) -> tuple[str, ...]:
    rows = enumerate(_rows(labels, "label"))
    return tuple(
        _string(x, "label", row, "give each label as the word to answer") for row, x in rows
    )


def _picked(fields: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    try:
        return {name: fields[name] for name in names}
    except KeyError as error:
        (name,) = error.args
        raise NoirLensError(
            f"The template names {{{name}}}, but the data has only {listing(fields)}; give a "
            f"table with that column, name another, or write {{{{{name}}}}} for literal braces."
        ) from None


def _checked_field(value: Any, name: str, row: int) -> str:
    text = _string(value, name, row, "remove that row or make it a string")
    if len(text) > limits.MAX_TEXT_CHARACTERS:
        raise NoirLensError(
            f"A text has {len(text):,} characters, over the limit of "
            f"{limits.MAX_TEXT_CHARACTERS:,}; shorten it."
        )
    return text


def _rows(values: Iterable[Any], kind: str) -> Iterable[Any]:
    if isinstance(values, str):
        raise NoirLensError(f"Expected a list of {kind}s, not one string; put it in a list.")
    if isinstance(values, pd.DataFrame):
        raise NoirLensError(f"Expected a list of {kind}s, not a table; give one column of it.")
    return values


def _string(value: Any, kind: str, row: int, way_out: str) -> str:
    if not isinstance(value, str):
        raise NoirLensError(f"The {kind} in row {row} is {value!r:.40}; {way_out}.")
    # Half of a surrogate pair, as a cut emoji leaves in JSON, is more than a tokenizer can take.
    return value.encode(errors="replace").decode()
