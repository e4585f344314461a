"""A file's size and its text."""

import math
from pathlib import Path

import charset_normalizer

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, notify

# In order of trust. Left to choose among all code pages, the detector mistakes one for another.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
# Read as Windows-1252, spam scores up to 0.4 on the detector's scale, and Russian or Chinese 2.
_MOST_CHAOS = 1.0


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
    content = path.read_bytes()
    # Spam looks like noise to the detector, whose own best match would then misread valid UTF-8.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    legacy = match is not None and match.encoding == "cp1252"
    if match is None or "\0" in str(match) or (legacy and match.chaos > _MOST_CHAOS):
        raise NoirLensError(
            f"{path} holds NUL bytes or is not text in UTF-8, UTF-16 or Windows-1252; "
            "unpack it if it is compressed, or save it as CSV UTF-8."
        )
    return str(match).lstrip("\ufeff"), legacy
