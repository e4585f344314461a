"""Files as text, within the size limit."""

import gzip
from pathlib import Path

import chardet

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing, notify


def check_size(name: object, n_bytes: int) -> None:
    if n_bytes > limits.MAX_FILE_BYTES:
        raise NoirLensError(
            f"{name} is over the limit of {limits.MAX_FILE_BYTES / 2**20:,.0f} MiB; "
            "give a sample, as a few thousand rows do."
        )


def read_texts(paths: list[Path], encoding: str | None = None) -> list[str]:
    """Each file's text, with `\\n` for every line end. Says if a code page had to be guessed."""
    texts, used = zip(*(_decoded(path, encoding) for path in paths), strict=True)
    pages = sorted({name for name in used if not name.lower().startswith(("utf", "ascii"))})
    if pages and not encoding:
        letters = listing(sorted(char for char in set().union(*texts) if not char.isascii()))
        notify(f"Read {letters} in {listing(pages)}; if that is wrong, use encoding= (--encoding).")
    return [text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n") for text in texts]


def _decoded(path: Path, encoding: str | None) -> tuple[str, str]:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            check_size(f"Unpacked, {path}", len(content := file.read(limits.MAX_FILE_BYTES + 1)))
    else:
        content = path.read_bytes()
    if not encoding:
        # Offered the code pages of DOS and old Macs too, chardet picks those for short files.
        era = chardet.EncodingEra.MODERN_WEB
        found = chardet.detect(content, encoding_era=era, max_bytes=len(content) + 1)
        encoding = found["encoding"] or "utf-8"
    try:
        return content.decode(encoding), encoding
    except (UnicodeError, LookupError) as error:
        raise NoirLensError(
            f"{path} is not text in {encoding!r}; unpack it if it is an archive, or name its "
            "encoding, as in encoding='cp1250' or --encoding cp1250."
        ) from error
