"""A copy of the project in which the docs' commands run as typed, on tiny models and data."""

import os
import shutil
import sys
from pathlib import Path

import nbformat
import tiny

from benchmarks import public_data

ROOT = Path(__file__).parents[1]
ARCHITECTURES = {
    "gpt2": "gpt2",
    "EleutherAI/pythia-160m": "neox",
    **{f"HuggingFaceTB/SmolLM2-{size}-Instruct": "llama" for size in ("135M", "360M", "1.7B")},
}
_COMMIT = "0" * 40
_CELL = "import plotly.graph_objects as go\ngo.Figure(layout_width=300)"


def workplace(folder):
    """Fill a folder, and return the environment in which to run commands there."""
    for name in ("benchmarks", "figures", "studies"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, folder)
    (folder / ".venv").symlink_to(sys.prefix)
    _notebooks(folder / "notebooks")
    _data(folder / "DATA_FOLDER")
    shutil.copy(folder / "DATA_FOLDER/sst2.csv", folder / "reviews.csv")
    for name, architecture in ARCHITECTURES.items():
        _cached_model(folder / "hub" / f"models--{name.replace('/', '--')}", architecture)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}


def _notebooks(folder):
    folder.mkdir()
    shutil.copy(ROOT / "notebooks/execute.py", folder)
    cells = [nbformat.v4.new_code_cell(_CELL)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "one.ipynb")


def _data(folder):
    folder.mkdir()
    table = tiny.task(800).to_frame()
    for name in public_data.TEMPLATES:
        table.to_csv(public_data.path(folder, name), index=False)
    table["text"] += "\nA. bad\nB. good"
    table["label"] = table["label"].map({"bad": "A", "good": "B"})
    table.to_csv(public_data.path(folder, "mcq"), index=False)


def _cached_model(folder, architecture):
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text(_COMMIT)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder / "snapshots" / _COMMIT)
    # HookedTransformer reads the context of gpt2 from this older key.
    tiny.huggingface(architecture, n_ctx=640).save_pretrained(folder / "snapshots" / _COMMIT)
