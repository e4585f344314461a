"""Redraw the pictures in this folder from the saved results. Needs no model and no data."""

from pathlib import Path

import noir_lens as nl
from noir_lens.plots import save_figure

HERE = Path(__file__).parent
FINGERPRINTED = (
    *("distilgpt2", "gpt2", "gpt2-medium", "pythia-70m", "pythia-160m", "pythia-410m"),
    *("SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"),
)


def saved(name: str):
    return nl.load(HERE / "results" / f"{name}.safetensors")


def figures() -> dict:
    comparison = nl.compare_fingerprints(map(saved, FINGERPRINTED))
    return {
        "crystallization": saved("crystallization").plot(),
        "column": saved("crystallization").plot(size="column"),
        "topology": saved("gpt2").topology("sst2").plot(),
        "patching": saved("patching").plot(),
        "fingerprints": comparison.plot_tree(),
        "fingerprint_profiles": comparison.plot_profiles("sst2"),
    }


if __name__ == "__main__":
    for name, figure in figures().items():
        print(f"Wrote {save_figure(figure, HERE / f'{name}.png')}")
