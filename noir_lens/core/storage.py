"""The file format: one safetensors file, whose metadata holds the rest as JSON."""

import hashlib
import json
import os
import secrets
import sys
from dataclasses import fields
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy

import noir_lens
from noir_lens.core.messages import NoirLensError, first_line
from noir_lens.core.migration import from_format_1

FORMAT_VERSION = 2
_LIBRARIES = ("torch", "transformer-lens", "transformers", "numpy")

StrPath = str | os.PathLike[str]


class Saved:
    """Base of the frozen dataclasses that a file may hold.

    A subclass gives its `tag`, as in `class Lens(Saved, tag="lens")`. The tag and the names of the
    fields are part of the file format; the names of the class and its module are not.
    """

    tag: ClassVar[str]
    kinds: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if tag:
            cls.tag, Saved.kinds[tag] = tag, cls


def save(result: Saved, path: StrPath) -> Path:
    arrays: dict[str, np.ndarray] = {}
    content = json.dumps(_encode(result, arrays))
    versions = {"noir-lens": noir_lens.__version__} | {
        name: _installed(name) for name in _LIBRARIES
    }
    header = {
        "format": "noir-lens",
        "format_version": str(FORMAT_VERSION),
        "versions": json.dumps(versions),
        "content": content,
        "sha256": _checksum(content, arrays),
    }
    return write_atomically(path, safetensors.numpy.save(arrays, header))


def load(path: StrPath) -> Any:
    """Open a saved result. It needs no model, and nothing in the file is run.

    Args:
        path: The file that `.save` wrote.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise NoirLensError(f"There is no file {path}; check the path.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            _check_version(path, header)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["sha256"] != _checksum(header["content"], arrays):
            raise ValueError("its checksum does not match")
        return _decode(json.loads(header["content"]), arrays, int(header["format_version"]))
    except NoirLensError:
        raise
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise NoirLensError(
            f"{path} is damaged or was not saved by noir-lens ({first_line(error)}); "
            "copy it again or redo the run."
        ) from error


def write_atomically(path: StrPath, content: bytes) -> Path:
    """Replace the file in one step: it is either as it was or complete."""
    path = Path(path).expanduser()
    target = path.resolve()
    draft = target.parent / f".noir-lens-{secrets.token_hex(8)}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise NoirLensError(
            f"Cannot write {path} ({error.strerror}); choose another place."
        ) from error
    return path


def _check_version(path: Path, header: dict[str, str]) -> None:
    if header.get("format") != "noir-lens":
        raise ValueError("it holds other tensors")
    if int(header["format_version"]) > FORMAT_VERSION:
        raise NoirLensError(
            f"{path} has the newer format {header['format_version']}, and this noir-lens reads "
            f"up to {FORMAT_VERSION}; upgrade noir-lens."
        )


def _installed(library: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=library)), None)


def _checksum(content: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(content.encode())
    for name in sorted(arrays):
        digest.update(f"{arrays[name].dtype}{arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for a value: itself if plain, else `{tag: body}`. Arrays move to `arrays`."""

    def encode(part: Any) -> Any:
        return _encode(part, arrays)

    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return {"tensor": encode(value.numpy(force=True))}
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case np.ndarray():
            arrays[name := str(len(arrays))] = value.copy(order="C")
            return {"array": name}
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case dict():
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        case pd.DataFrame():
            columns = {
                name: column.to_numpy() if column.dtype.kind in "biuf" else column.tolist()
                for name, column in value.items()
            }
            return {"frame": encode(columns)}
        case Saved() if "tag" in vars(type(value)):
            names = [field.name for field in fields(value)]  # type: ignore[arg-type]
            return {value.tag: {name: encode(getattr(value, name)) for name in names}}
    raise TypeError(f"A {type(value).__name__} cannot be saved.")


def _decode(value: Any, arrays: dict[str, np.ndarray], version: int) -> Any:
    def decode(part: Any) -> Any:
        return _decode(part, arrays, version)

    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, body),) = value.items()
    match tag:
        case "array":
            return arrays[body]
        case "tensor":
            return import_module("torch").tensor(decode(body))
        case "tuple":
            return tuple(decode(body))
        case "dict":
            return dict(decode(body))
        case "frame":
            return pd.DataFrame(decode(body))
    parts = {name: decode(item) for name, item in body.items()}
    if version == 1:
        tag, parts = from_format_1(tag, parts)
    return _kind(tag)(**parts)


def _kind(tag: str) -> type:
    """The class with a tag. Classes register when imported, and the public names lead to all."""
    for name in noir_lens.__all__:
        if tag in Saved.kinds:
            break
        getattr(noir_lens, name)
    if tag not in Saved.kinds:
        raise NoirLensError(
            f"The file holds a {tag!r:.40}, which this noir-lens does not know; upgrade it, or "
            "import the code that defines it first."
        )
    return Saved.kinds[tag]
