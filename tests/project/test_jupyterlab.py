"""A user's sitting in a real JupyterLab, in a narrow window."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import browser
import nbformat
import numpy as np
import pytest
from playwright.sync_api import Error

CELLS = [
    f"import sys; sys.path.insert(0, {str(Path(browser.__file__).parent)!r})\n"
    "import numpy as np, tiny, noir_lens as nl\n"
    "model, (train, held_out) = tiny.model(tiny.SOME_MODELS[-1]), tiny.task(70).split(40)",
    "import time\n"
    "from noir_lens.core.messages import notify, progress\n"
    "notify('A notice.')\n"
    "with progress('Waiting', 2, 'step') as bar: time.sleep(1.1); bar.update()",
    "nl.chronometry(model, train).plot(panels=['decision', 'auroc'])",
    "explorer = nl.discover(model, train, layers=[1]).explore(model, held_out)\nexplorer",
]
KEEP = (
    "kept = nl.load(explorer.steering.save('kept.safetensors'))\n"
    "np.save('margins.npy', nl.evaluate(model, held_out, kept).margins)\n"
    "print('Kept', 'it')"
)
DOTS = """() => {
  const plot = document.querySelector('.jupyter-widgets .js-plotly-plot');
  return plot?.querySelector('.point') && plot._fullData.flatMap(trace => [...trace.y]);
}"""


def sitting():
    cells = [nbformat.v4.new_code_cell(source) for source in (*CELLS, KEEP)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return nbformat.v4.new_notebook(cells=cells, metadata=kernel)


def tour():
    """The real one, with no outputs and fewer examples."""
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/1_tour.ipynb", as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += "\nTRAIN_SIZE, HELD_OUT_SIZE = 10, 10"
    notebook.cells.append(nbformat.v4.new_code_cell("print('The', 'end')"))
    return notebook


@pytest.fixture
def address(request, tmp_path):
    """That of a notebook, on a server of our own that asks nothing of the network."""
    nbformat.write(request.param(), tmp_path / "tour.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    options = [
        *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1"),
        *(f"--port={port}", "--ServerApp.port_retries=0", f"--IdentityProvider.token={token}"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    private = {name: str(tmp_path / ".jupyter") for name in folders}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | private) as server:
        try:
            while not _listens(port):
                assert server.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/tour.ipynb?token={token}"
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.mark.slow
@pytest.mark.parametrize("address", [sitting], indirect=True)
def test_a_steering_is_dialled_and_kept_and_the_notebook_survives_a_reload(address, tmp_path):
    with browser.page_of(900, 2400) as page:

        def run(command):
            page.evaluate("command => void jupyterapp.commands.execute(command)", command)

        def dots():
            return sorted(page.wait_for_function(DOTS, polling=200).json_value())

        def check_is_clean():
            # Once saved, the curve is shown as a picture until the mouse is over it.
            curve = page.locator(".jp-Notebook .jp-OutputArea").nth(2)
            curve.locator(".xtitle:visible, img:visible").first.wait_for()
            page.wait_for_function(f"!({browser.FAULTS})().flat().length", polling=200)
            shown = page.locator(".jp-Notebook .jp-OutputArea").all_inner_texts()
            assert "A notice." in shown[1] and "Waiting" not in shown[1]
            assert ".steering" in shown[3] and "Error" not in "".join(shown)
            assert not page.locator("[data-mime-type$='stderr']").all_inner_texts()

        def reloads_with_its_widgets():
            page.reload()
            live = page.locator(".jupyter-widgets .point")
            with suppress(Error):
                live.or_(missing).first.wait_for(state="attached", timeout=45_000)
            return live.count()

        missing = page.locator(".jp-OutputArea-output", has_text="Error displaying widget")
        notebook = "window.jupyterapp?.shell.currentWidget"
        page.set_default_timeout(180_000)
        page.goto(address)
        page.wait_for_function(f"{notebook}?.sessionContext?.session?.kernel", polling=200)
        for _ in CELLS:
            run("notebook:run-cell-and-select-next")
        page.locator(".noir-lens-note, [data-mime-type$='stderr']").first.wait_for()
        assert not page.locator("[data-mime-type$='stderr']").all_inner_texts()
        start = dots()
        check_is_clean()

        track = page.locator(".widget-slider", has_text="Magnitude").locator(".noUi-base")
        assert track.bounding_box()["width"] > 100
        track.click(position={"x": 10, "y": 2})
        page.evaluate(f"({notebook}.content).activeCellIndex = {len(CELLS)}")
        page.wait_for_function(f"before => Math.min(...({DOTS})()) !== before", arg=start[0])
        run("notebook:run-cell")
        page.get_by_text("Kept it").wait_for()
        margins = sorted(np.load(tmp_path / "margins.npy"))
        assert dots() == pytest.approx(margins, abs=1e-3) and margins != pytest.approx(
            start, abs=0.01
        )

        page.evaluate(f"{notebook}.context.save()")
        # On a busy machine, JupyterLab can give up waiting for the kernel to send its widgets.
        assert any(reloads_with_its_widgets() for _ in range(3))
        assert dots() == pytest.approx(margins, abs=1e-3)
        check_is_clean()

        page.evaluate(f"{notebook}.sessionContext.shutdown()")
        page.reload()
        missing.wait_for(state="attached")
        check_is_clean()


@pytest.mark.slow
@pytest.mark.parametrize("address", [tour], indirect=True)
def test_the_tour_runs_and_reopens_with_no_red_box_and_nothing_cut_off(address):
    with browser.page_of(900, 9000) as page:
        notebook = "window.jupyterapp?.shell.currentWidget"
        red = page.locator("[data-mime-type$='stderr']")

        def check_is_clean():
            page.get_by_text("The end").or_(red).first.wait_for()
            shown = "".join(page.locator(".jp-Notebook .jp-OutputArea").all_inner_texts())
            assert not red.all_inner_texts() and "Error displaying" not in shown
            assert "The end" in shown

        page.set_default_timeout(300_000)
        page.goto(address)
        page.wait_for_function(f"{notebook}?.sessionContext?.session?.kernel", polling=200)
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        check_is_clean()
        page.wait_for_function(f"({browser.FAULTS})().length === 3", timeout=30_000)
        assert page.evaluate(browser.FAULTS) == [[], [], []]

        page.evaluate(f"{notebook}.context.save()")
        page.evaluate(f"{notebook}.sessionContext.shutdown()")
        page.reload()
        check_is_clean()
