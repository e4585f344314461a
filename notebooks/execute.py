"""Run notebooks and store their outputs: python notebooks/execute.py [NOTEBOOK...]

Figures are stored as PNG, which GitHub shows. Warnings, progress bars and widgets are left out.
"""

import base64
import sys
import tempfile
from pathlib import Path

import kaleido
import nbformat
import plotly.graph_objects as go
from ipykernel.kernelspec import make_ipkernel_cmd
from nbclient import NotebookClient

from noir_lens.core.storage import write_atomically
from noir_lens.plots.theme import WIDTH

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
PLOTLY = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"


def executed(path: Path, settings: str = "") -> nbformat.NotebookNode:
    """A notebook, run in an empty folder. `settings` is code that overrides its parameters."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if settings and "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{settings}"
    client = NotebookClient(notebook, timeout=None, record_timing=False, store_widget_state=False)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv = make_ipkernel_cmd(executable=sys.executable)
    with tempfile.TemporaryDirectory() as folder:
        return client.execute(cwd=folder, cleanup_kc=True)


def stored(output: nbformat.NotebookNode) -> nbformat.NotebookNode | None:
    """An output as it is kept, if it is."""
    data = output.get("data", {})
    is_bar = WIDGET in data and not data["text/plain"].startswith("Explorer")
    if output.get("name") == "stderr" or is_bar or output.get("data") == {}:
        return None
    if PLOTLY in data:
        figure = go.Figure(data[PLOTLY]["data"], data[PLOTLY]["layout"])
        # Smaller than `save_figure` would make it, which keeps each notebook under a megabyte.
        options = {"format": "png", "scale": 1.5, "width": figure.layout.width or WIDTH}
        image = kaleido.calc_fig_sync(figure, options, kopts={"mathjax": False})
        size = {"image/png": {"width": options["width"]}}
        png = {"image/png": base64.b64encode(image).decode()}
        return nbformat.v4.new_output("display_data", png, metadata=size)
    data.pop(WIDGET, None)
    return output


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        notebook = executed(path)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = list(filter(None, map(stored, cell.outputs)))
        write_atomically(path, f"{nbformat.writes(notebook)}\n".encode())
        print(f"Wrote {path}")
