"""From a study file to its cells. Every mistake that can be seen in it is refused here."""

import tomllib
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from noir_lens.core.messages import NoirLensError, check_choice, first_line
from noir_lens.experiments.study.catalogue import checked_options
from noir_lens.experiments.study.cells import Cell, ModelSource
from noir_lens.experiments.study.table import Place
from noir_lens.readers import BUILT_IN_TEMPLATES, load_task
from noir_lens.readers.huggingface import PREFIX
from noir_lens.tasks.task import Task

Names = Annotated[list[str], Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _TaskEntry(_Table):
    source: str
    text: str | int | None = None
    label: str | int | None = None
    # TOML has no null, so "" drops a label.
    label_map: dict[str, Annotated[str | None, AfterValidator(lambda x: x or None)]] | None = None
    sep: str | None = None
    encoding: str | None = None
    header: bool | int | None = None
    sheet: str | int | None = None
    template: str | list[dict[str, str]] | None = None
    chat: bool | None = None
    prepend_bos: bool | None = None
    max_text_tokens: Count | None = None


class _Grid(_Table):
    models: Names
    tasks: Names
    experiments: Names
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = [0]
    name: str | None = None
    train_size: Count | None = None
    folds: Count | None = None
    max_held_out: Count | None = None
    options: dict[str, Any] = {}
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    revision: str | None = None
    load_in_4bit: bool = False


class _File(_Table):
    tasks: dict[str, _TaskEntry]
    grid: Annotated[list[_Grid], Field(min_length=1)]


def plan_cells(path: Path, data: Path | None) -> list[Cell]:
    """The cells in the file's order. Data files are looked for in `data`, or beside the file."""
    study, tasks = _read(path), {}
    cells: dict[Place, Cell] = {}
    settings: dict[Place, Any] = {}
    for grid in study.grid:
        for name in grid.tasks:
            check_choice("task", name, study.tasks)
            if name not in tasks:
                tasks[name] = _load(name, study.tasks[name], data or path.parent)
        for cell in _cells(grid, tasks, path.parent):
            own = (cell.model, cell.options)
            if settings.setdefault(replace(cell.place, seed=0), own) != own:
                raise NoirLensError(
                    f"The {cell.place} has two sets of settings; give one of its grids a name."
                )
            cells[cell.place] = cell
    return list(cells.values())


def _read(path: Path) -> _File:
    try:
        return _File.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the more telling.
        first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        place = ".".join(str(x + 1 if isinstance(x, int) else x) for x in first["loc"])
        raise NoirLensError(
            f"{path} has a mistake at {place!r} ({first['msg']}); see docs/experiments.md."
        ) from error
    except (OSError, ValueError) as error:
        raise NoirLensError(
            f"Cannot read the study {path} ({first_line(error)}); give a TOML file."
        ) from error


def _load(name: str, entry: _TaskEntry, folder: Path) -> Task:
    source: str | Path = entry.source
    if entry.source not in BUILT_IN_TEMPLATES and not entry.source.startswith(PREFIX):
        source = folder / Path(source).expanduser()
        if not source.exists():
            raise NoirLensError(
                f"The task {name!r} finds no {source}; name the data's folder with --data."
            )
    return load_task(source, name=name, **entry.model_dump(exclude={"source"}))


def _cells(grid: _Grid, tasks: dict[str, Task], folder: Path) -> list[Cell]:
    sizes = grid.model_dump(include={"train_size", "folds", "max_held_out"}, exclude_none=True)
    loading = grid.model_dump(include={"device", "dtype", "revision", "load_in_4bit"})
    options = {name: sizes | checked_options(name, grid.options) for name in grid.experiments}
    cells = []
    # Models vary slowest, so that each is loaded once.
    for model, task, experiment, seed in product(
        grid.models, grid.tasks, grid.experiments, grid.seeds
    ):
        local = folder / Path(model).expanduser()
        source = ModelSource(
            str(local.resolve()) if (local / "config.json").is_file() else model, **loading
        )
        place = Place(model, task, f"{experiment} ({grid.name})" if grid.name else experiment, seed)
        cells.append(Cell(place, source, tasks[task], experiment, options[experiment]))
    return cells
