"""The notebooks run, and are committed fit to read. The README's figures can be redrawn."""

import runpy
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
SMALLER = "TRAIN_SIZE, HELD_OUT_SIZE, SEEDS, N_PROMPTS = 10, 10, 1, 2"

every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def count_outputs(notebook, kind):
    return sum(kind in out.get("data", {}) for cell in code_cells(notebook) for out in cell.outputs)


@every_notebook
def test_a_notebook_is_committed_with_the_clean_outputs_of_one_run(path):
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert count_outputs(notebook, "image/png")
    assert path.stat().st_size < 1e6
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert set(output.get("data", {})) <= {"text/plain", "text/html", "image/png"}


@pytest.mark.slow
@every_notebook
def test_a_notebook_runs_at_a_smaller_setting_and_draws_all_its_figures(path):
    script = runpy.run_path(str(ROOT / "notebooks/execute.py"))
    committed, fresh = nbformat.read(path, as_version=4), script["executed"](path, SMALLER)
    assert any(SMALLER in cell.source for cell in fresh.cells)
    assert count_outputs(fresh, script["PLOTLY"]) == count_outputs(committed, "image/png")


def test_every_committed_picture_is_drawn_from_the_saved_results():
    figures = runpy.run_path(str(ROOT / "figures/draw.py"))["figures"]()
    assert set(figures) == {picture.stem for picture in ROOT.glob("figures/*.png")}
    assert all(figure.data for figure in figures.values())
