"""Files as text, within the size limit."""

import gzip
from pathlib import Path

import chardet

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, listing, notify

# Those that people save text in. Offered every code page, chardet picks rare ones for short files.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (*range(1250, 1259), 866, 874, 932, 949)),
    *("gb18030", "big5", "euc-jp", "koi8-r", "iso8859-2", "iso8859-5", "mac-roman"),
]


def check_size(name: object, n_bytes: int) -> None:
    if n_bytes > limits.MAX_FILE_BYTES:
        raise NoirLensError(
            f"{name} is over the limit of {limits.MAX_FILE_BYTES / 2**20:,.0f} MiB; "
            "give a sample, as a few thousand rows do."
        )


def read_texts(paths: list[Path], encoding: str | None = None) -> list[str]:
    """Each file's text, with `\\n` for every line end. Says if a code page had to be guessed."""
    texts, used = zip(*(_decoded(path, encoding) for path in paths), strict=True)
    pages = {name for text, name in zip(texts, used, strict=True) if not text.isascii()}
    if not encoding and (guessed := sorted(p for p in pages if not p.lower().startswith("utf"))):
        notify(f"Reading as {listing(guessed)}; if letters look wrong, use encoding= (--encoding).")
    return [text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n") for text in texts]


def _decoded(path: Path, encoding: str | None) -> tuple[str, str]:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            check_size(f"Unpacked, {path}", len(content := file.read(limits.MAX_FILE_BYTES + 1)))
    else:
        content = path.read_bytes()
    if not encoding:
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
        encoding = found["encoding"] or "utf-8"
    try:
        return content.decode(encoding), encoding
    except (UnicodeError, LookupError) as error:
        raise NoirLensError(
            f"{path} is not text in {encoding!r}; unpack it if it is an archive, or name its "
            "encoding, as in encoding='cp1250' or --encoding cp1250."
        ) from error
