"""How a template is written: one string or a list of chat messages, with `{name}` for each field.

Only braces around a name mean anything, so JSON needs no escaping. Doubled, as in `{{name}}`, they
are read as the literal `{name}`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from noir_lens.core.messages import NoirLensError

Messages = Sequence[Mapping[str, str]]
Template = str | Messages
Page = tuple[str, ...]
"""A prompt without its texts: literal pieces, with the name of a field between each two."""

_BRACED = re.compile(r"(\{+)([^\W\d](?:[\w .-]*\w)?)(\}+)")
_MARK = "\U000f0000"  # private use, so no template holds it


def field_names(template: Template | None) -> tuple[str, ...]:
    """The fields that a template names, each once, in order of appearance."""
    if template is None:
        return ("text",)
    template = checked_template(template)
    contents = [template] if isinstance(template, str) else [turn["content"] for turn in template]
    return tuple(dict.fromkeys(name for one in contents for name in page_of(marked(one))[1::2]))


def checked_template(template: Any) -> Template:
    """A string as it is, or a copy of some chat messages that can be saved."""
    if isinstance(template, str):
        return template
    keys = ("role", "content")
    if not isinstance(template, Sequence) or not all(
        isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in keys)
        for turn in template
    ):
        raise NoirLensError(
            "A template is a string or a list of chat messages; write each message as "
            '{"role": "user", "content": "Review: {text}"}.'
        )
    return tuple({key: turn[key] for key in keys} for turn in template)


def marked(template: str) -> str:
    """The literal text, with each field marked in a way that survives a chat template."""

    def read(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        literal, is_field = divmod(min(len(opening), len(closing)), 2)
        inside = f"{_MARK}{name}{_MARK}" if is_field else name
        return opening[literal + is_field :] + inside + closing[literal + is_field :]

    return _BRACED.sub(read, template)


def escaped(text: str) -> str:
    """The template that reads as this very text."""

    def write(match: re.Match[str]) -> str:
        more = min(len(match[1]), len(match[3]))
        return "{" * more + match[0] + "}" * more

    return _BRACED.sub(write, text)


def page_of(text: str) -> Page:
    """The pieces of a `marked` text."""
    return tuple(text.split(_MARK))


def filled(page: Page, fields: Mapping[str, str]) -> str:
    return "".join(fields[piece] if i % 2 else piece for i, piece in enumerate(page))
