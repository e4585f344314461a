"""The room that a text takes in a figure, in pixels. Texts may hold plotly's tags and entities."""

import re
from unicodedata import east_asian_width

_LINE = 1.3  # plotly's line height, as a multiple of the font's size
_LETTER = 0.53  # likewise, a generous mean width
_CHARACTER = r"(?>(?:<\w+>)*(?:&#\d+;|.)(?:</\w+>)*)"


def width_of(text: str, font: float) -> float:
    return (
        _letter(text) * font * max(len(re.findall(_CHARACTER, line)) for line in text.split("<br>"))
    )


def height_of(text: str | None, font: float) -> float:
    return _LINE * font * (text.count("<br>") + 1) if text else 0.0


def wrapped(text: str | None, room: float, font: float) -> str:
    """The text broken into lines afresh, between words where it can be."""
    most = max(int(room / font / _letter(text or "")), 4)
    line = rf"(?=\S)(?:{_CHARACTER}{{1,{most}}}(?:(?= |$)|(?<=\w[-/_]))|{_CHARACTER}{{{most}}})"
    return "<br>".join(
        re.findall(line, re.sub(r"(?<=\w[-/_])<br>", "", text or "").replace("<br>", " "))
    )


def cut(text: object, room: float, font: float) -> object:
    """A cell's text, shortened to fit, but never to under five characters."""
    most, characters = (
        max(int(room / font / _letter(str(text))), 5),
        re.findall(_CHARACTER, str(text)),
    )
    too_long = isinstance(text, str) and len(characters) > most
    return f"{''.join(characters[: most - 1])}…" if too_long else text


def _letter(text: str) -> float:
    """The mean width of a text's letters. Those of Japanese, and emoji, are as wide as tall."""
    wide = sum(east_asian_width(character) in ("W", "F") for character in text)
    return _LETTER + (1 - _LETTER) * wide / max(len(text), 1)
