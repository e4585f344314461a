"""A file's size and its text."""

import math
from pathlib import Path

import charset_normalizer

from noir_lens import limits
from noir_lens.messages import NoirLensError, notify

# In order of trust. Left to choose among all code pages, the detector mistakes one for another.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]


def check_size(name: object, n_bytes: int) -> None:
    if n_bytes > limits.MAX_FILE_BYTES:
        raise NoirLensError(
            f"{name} holds {n_bytes / 2**20:,.0f} MiB, over the limit of "
            f"{limits.MAX_FILE_BYTES / 2**20:,.0f} MiB; give a sample, as a few thousand rows do."
        )


def read_texts(paths: list[Path]) -> list[str]:
    """Each file's text, with `\\n` for every line end. Says if any was not in Unicode."""
    decoded = [_decode(path) for path in paths]
    if legacy := [path for path, (_, old) in zip(paths, decoded, strict=True) if old]:
        which = legacy[0].name if len(legacy) == 1 else f"{len(legacy)} files"
        notify(f"Reading {which} as Windows-1252; if accents look wrong, save as UTF-8.")
    return [text.replace("\r\n", "\n").replace("\r", "\n") for text, _ in decoded]


def _decode(path: Path) -> tuple[str, bool]:
    """The text, and whether it was in Windows-1252."""
    with path.open("rb") as file:
        # A pipe has no size to check beforehand.
        content = file.read(limits.MAX_FILE_BYTES + 1) if path.is_fifo() else file.read()
    check_size(path, len(content))
    # Spam looks like noise to the detector, so no amount of noise rules an encoding out.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise NoirLensError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252; unpack it if it is "
            "compressed, or save it as CSV UTF-8."
        )
    return str(match).lstrip("\ufeff"), match.encoding == "cp1252"
