"""A cell: one experiment on one model, task and seed. Its key is all that decides its result."""

import gc
import hashlib
import json
import re
import threading
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import noir_lens
from noir_lens.core.messages import log
from noir_lens.core.result import Result
from noir_lens.experiments.study.catalogue import EXPERIMENTS
from noir_lens.experiments.study.table import Place
from noir_lens.model.loading import load_model, locate
from noir_lens.model.quiet import quietly
from noir_lens.tasks.task import Task

_LIBRARIES = ("torch", "transformer-lens", "transformers", "numpy", "scipy", "scikit-learn")


@dataclass(frozen=True)
class ModelSource:
    """The arguments of `load_model`."""

    name: str
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    load_in_4bit: bool = False

    def contents(self) -> str | None:
        """What the name stands for now: a hash of a folder's files, or a commit on the hub."""
        source, revision = locate(self.name, self.revision)
        if (folder := Path(source)).is_absolute() and folder.is_dir():
            digest = hashlib.sha256()
            for path in sorted(filter(Path.is_file, folder.iterdir())):
                with path.open("rb") as file:
                    digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
            return digest.hexdigest()
        from huggingface_hub import hf_hub_download

        try:
            with quietly():
                config = hf_hub_download(source, "config.json", revision=revision)
        except (OSError, ValueError):  # a name that loading will refuse
            return None
        return Path(config).parent.name


@dataclass(frozen=True)
class Cell:
    place: Place
    model: ModelSource
    task: Task
    experiment: str
    options: dict[str, Any]
    """The experiment's keywords, apart from the seed."""

    def file_name(self, model_contents: str | None) -> str:
        """Changes with the data, the settings, the model, our code, or a library's version."""
        key = {
            "data": [self.task.texts, self.task.labels, self.task.format.options()],
            "settings": [self.experiment, self.place.seed, self.options],
            "model": vars(self.model) | {"name": model_contents or self.model.name},
            "versions": [_own_code(), *map(metadata.version, _LIBRARIES)],
        }
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        place = self.place
        words = f"{Path(place.model).name}-{place.task}-{self.experiment}-{place.seed}"
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', words)[:120]}-{digest[:16]}.safetensors"


@cache
def _own_code(package: Path = Path(noir_lens.__file__).parent) -> str:
    """A hash of this package's code and data, which can change while its version does not."""
    digest = hashlib.sha256()
    for path in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".txt")):
        digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


# The threads of a Dask worker share its model, and would trip over each other's hooks.
_one_at_a_time = threading.Lock()
_loaded: dict[tuple[ModelSource, str | None], Any] = {}


def run_cell(cell: Cell, model_contents: str | None) -> Result:
    """The cell's result. Its model stays loaded in this process until a cell needs another."""
    with _one_at_a_time:
        if (key := (cell.model, model_contents)) not in _loaded:
            unload()
            log.info(f"Loading {cell.place.model}.")
            _loaded[key] = load_model(**vars(cell.model))
        experiment = EXPERIMENTS[cell.experiment].run
        return experiment(_loaded[key], cell.task, seed=cell.place.seed, **cell.options)


def unload() -> None:
    _loaded.clear()
    gc.collect()  # a model's hooks refer back to it, so it would outlive the next one's loading
