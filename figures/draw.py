"""Redraw the pictures in this folder from the saved results. Needs no model and no data."""

from pathlib import Path

import noir_lens as nl
from noir_lens.plots import save_figure

HERE = Path(__file__).parent
FINGERPRINTED = ("gpt2", "pythia-160m", "SmolLM2-135M-Instruct")


def saved(name: str):
    return nl.load(HERE / "results" / f"{name}.safetensors")


def figures() -> dict:
    comparison = nl.compare_fingerprints(map(saved, FINGERPRINTED))
    return {
        "crystallization": saved("crystallization").plot(),
        "patching": saved("patching").plot(),
        "fingerprints": comparison.plot("sst2"),
        "fingerprints_spam": comparison.plot("sms_spam"),
        "fingerprint_correlations": comparison.plot_correlations("sst2"),
    }


if __name__ == "__main__":
    for name, figure in figures().items():
        print(f"Wrote {save_figure(figure, HERE / f'{name}.png')}")
