"""Running the cells that are missing, here or on Dask, and saving each as it ends."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from noir_lens.core.messages import NoirLensError, first_line, import_extra, log, notify
from noir_lens.core.result import Result
from noir_lens.core.storage import StrPath, load
from noir_lens.experiments.study.cells import Cell, run_cell, unload
from noir_lens.experiments.study.plan import plan_cells
from noir_lens.experiments.study.table import Outcome, Study

Job = tuple[Cell, str | None]
"""The arguments of `run_cell`."""
Pending = Generator[tuple[int, Callable[[], Result]], None, None]
"""Each job's number, and a call that returns its result or raises its error."""


def run_study(
    path: StrPath, out: StrPath, *, data: StrPath | None = None, scheduler: str | None = None
) -> Study:
    """Run a study file's cells, except those that are saved and have not changed.

    A cell that fails is listed in `.failures`, and is tried again by the next run.

    Args:
        path: The study's TOML file.
        out: The folder for its results.
        data: The folder of its data files. By default, that of the study file.
        scheduler: The address of a Dask scheduler, whose workers then run the cells.
    """
    path, folder = Path(path).expanduser(), Path(out).expanduser() / "cells"
    cells = plan_cells(path, None if data is None else Path(data).expanduser())
    contents = {model: model.contents() for model in dict.fromkeys(cell.model for cell in cells)}
    files = [folder / cell.file_name(contents[cell.model]) for cell in cells]
    results = [_saved(file) for file in files]
    jobs = {i: (cell, contents[cell.model]) for i, cell in enumerate(cells) if results[i] is None}
    log.info(f"{len(cells) - len(jobs)} of {len(cells)} cells are saved; running {len(jobs)}.")

    errors = {}
    with closing(_on_dask(jobs, scheduler) if scheduler and jobs else _here(jobs)) as pending:
        for count, (i, finish) in enumerate(pending, 1):
            try:
                results[i] = result = finish()
            except Exception as error:  # whatever one cell raises, the others should still run
                errors[i] = _describe(error)
                notify(f"[{count}/{len(jobs)}] Failed: {cells[i].place}. {errors[i]}")
            else:
                result.save(files[i])
                log.info(f"[{count}/{len(jobs)}] Saved: {cells[i].place}.")
    outcomes = [Outcome(cell.place, results[i], errors.get(i)) for i, cell in enumerate(cells)]
    return Study(name=path.stem, cells=tuple(outcomes))


def _saved(file: Path) -> Result | None:
    if file.exists():
        with suppress(NoirLensError):
            return load(file)
        notify(f"{file} is damaged, so its cell runs again.")
    return None


def _describe(error: Exception) -> str:
    ours = isinstance(error, NoirLensError)
    return str(error) if ours else f"{type(error).__name__}: {first_line(error)}"


def _here(jobs: dict[int, Job]) -> Pending:
    try:
        for i, job in jobs.items():
            yield i, partial(run_cell, *job)
    finally:
        unload()


def _on_dask(jobs: dict[int, Job], address: str) -> Pending:
    """Results come back to this process, so the workers need not share its disk."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NoirLensError(
            f"Cannot reach a Dask scheduler at {address} ({first_line(error)}); start one, "
            "or leave the scheduler out."
        ) from error
    with client:
        # In the file's order, so that a worker keeps its model for as long as it can.
        futures = {
            client.submit(run_cell, *job, pure=False, priority=-i): i for i, job in jobs.items()
        }
        for future in distributed.as_completed(futures, loop=client.loop):
            yield futures.pop(future), future.result
