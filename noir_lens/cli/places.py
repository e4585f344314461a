"""Where a command's files go. Nothing is replaced unasked, and a folder holds one whole run."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from noir_lens.core.messages import NoirLensError, listing

DEFAULT_PARENT = Path("noir-lens-out")
# The run's name and its files' checksums, by which a later run tells those from the user's own.
_RECORD = ".noir-lens-run.json"


def check_file(file: Path, overwrite: bool, reads: Iterable[str | Path | None] = ()) -> None:
    """Refuse a file that may not be written now, and not after the work is done."""
    file = file.expanduser()
    nearest = next(folder for folder in file.absolute().parents if os.path.lexists(folder))
    if file.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        place = file if file.is_dir() else nearest
        raise NoirLensError(f"Cannot write to {place}; choose another place.")
    sources = filter(os.path.exists, map(os.path.expanduser, filter(None, reads)))
    if file.exists() and any(map(file.samefile, sources)):  # Names may differ, as in their case.
        raise NoirLensError(f"This would replace {file}, which it reads; choose another place.")
    if os.path.lexists(file) and not overwrite:
        raise NoirLensError(f"{file} exists; choose another place, or add --overwrite.")


@dataclass(frozen=True)
class RunFolder:
    """The place for one run's files. Make it before the work, since that is when it refuses.

    Without a `path`, the run gets a new folder that is called after its `name`. `files` has the
    file's name for each key of `write`. A run that `resumes` may replace one of the same name.
    """

    path: Path | None
    name: str
    files: Mapping[str, str]
    overwrite: bool = False
    reads: Iterable[str | Path | None] = ()
    resumes: bool = False

    def __post_init__(self) -> None:
        self._replaced(self._folder())

    def write(self, writers: Mapping[str, Callable[[Path], object]]) -> dict[str, Path]:
        """Have each file written out of sight, and then put all of them in place."""
        folder = self._folder()
        draft = (folder if folder.is_dir() else folder.parent) / f".{secrets.token_hex(8)}.tmp"
        try:
            draft.mkdir(parents=True)
            for key, write in writers.items():
                write(draft / self.files[key])
            record = {"name": self.name, "files": {f.name: _checksum(f) for f in draft.iterdir()}}
            (draft / _RECORD).write_text(json.dumps(record))
            # Another run may have ended in the meantime.
            if (folder := self._folder()).is_dir():
                _exchange(self._replaced(folder), draft, folder)
            else:
                draft.rename(folder)
        except (OSError, NoirLensError) as error:
            if not isinstance(cause := error.__cause__ or error, OSError):
                raise
            raise NoirLensError(
                f"Cannot write to {folder} ({cause.strerror}); choose another place."
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return {key: folder / self.files[key] for key in writers}

    def _folder(self) -> Path:
        if self.path:
            return self.path.expanduser()
        numbered = (DEFAULT_PARENT / f"{self.name}-{number}" for number in count(1))
        return next(folder for folder in numbered if not os.path.lexists(folder))

    def _replaced(self, folder: Path) -> list[Path]:
        """The files that have to make way, if they may."""
        name, earlier = _earlier_run(folder)
        if earlier and not self.overwrite and not (self.resumes and name == self.name):
            raise NoirLensError(
                f"{folder} holds an earlier run ({listing((file.name for file in earlier), 3)}); "
                "choose another folder with --out, or add --overwrite to replace that whole run."
            )
        files = dict.fromkeys([*earlier, *(folder / name for name in self.files.values())])
        for file in files:
            check_file(file, self.overwrite or file in earlier, self.reads)
        return [file for file in (*files, folder / _RECORD) if os.path.lexists(file)]


def _earlier_run(folder: Path) -> tuple[str | None, list[Path]]:
    """The name of the run in a folder, and those of its files that nobody has changed since."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        ours = [file for file in sorted(folder.iterdir()) if file.name in record["files"]]
        return record["name"], [f for f in ours if _checksum(f) == record["files"][f.name]]
    except (OSError, ValueError, KeyError, TypeError):
        return None, []


def _exchange(old: list[Path], draft: Path, folder: Path) -> None:
    """Move the old files out and then the new ones in, or else move everything back."""
    moves = [(file, draft / f"old-{file.name}") for file in old]
    moves += [(file, folder / file.name) for file in sorted(draft.iterdir())]
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(source.rename(target).rename, source)
        undo.pop_all()


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
