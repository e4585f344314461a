"""Remake the saved results behind the figures: python -m figures.measure DATA_FOLDER [MODEL...]

DATA_FOLDER holds the public data sets that benchmarks/README.md lists.
"""

import argparse
from pathlib import Path

import noir_lens as nl
from benchmarks import public_data

RESULTS = Path(__file__).parent / "results"
CURVE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FINGERPRINTED = (
    *("distilgpt2", "gpt2", "gpt2-medium"),
    *(f"EleutherAI/pythia-{size}" for size in ("70m", "160m", "410m")),
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")),
)
TASKS = ("sst2", "sms_spam", "subj", "email_spam", "ag_news")


def load(folder: Path, name: str) -> nl.Task:
    # Models differ in whether they get a BOS token by default, and the prompts should not.
    return public_data.load(folder, name, max_text_tokens=32, prepend_bos=True).distinct()


def remake(name: str, tasks: dict[str, nl.Task]) -> Path:
    if name == CURVE_MODEL:
        curve = nl.chronometry(nl.load_model(name, dtype="bfloat16"), tasks["sst2"].balanced(50))
        return curve.save(RESULTS / "crystallization.safetensors")
    model = nl.load_model(name)
    if name == "gpt2":
        nl.patch(model, nl.load_task("ioi")[:16]).save(RESULTS / "patching.safetensors")
    found = nl.fingerprint(model, tasks.values(), templates=[], corrections=False)
    return found.save(RESULTS / f"{name.rpartition('/')[2]}.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("models", nargs="*", metavar="MODEL", default=[CURVE_MODEL, *FINGERPRINTED])
    given = parser.parse_args()
    tasks = {name: load(given.folder, name) for name in TASKS}
    for name in given.models:
        print(f"Wrote {remake(name, tasks)}", flush=True)
