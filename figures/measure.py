"""Remake the saved results behind the figures: python figures/measure.py DATA_FOLDER [MODEL...]

DATA_FOLDER holds sst2.csv and sms_spam.csv, each with the columns `text,label`.
"""

import argparse
from pathlib import Path

import noir_lens as nl

RESULTS = Path(__file__).parent / "results"
CURVE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FINGERPRINTED = ("gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEMPLATES = {
    "sst2": (
        "Review: {text}\nQuestion: Is this review positive or negative?\nAnswer:",
        "Label each review as negative or positive.\nReview: {text}\nSentiment:",
    ),
    "sms_spam": (
        "Message: {text}\nQuestion: Is this message spam or ham?\nAnswer:",
        "Label each message as ham or spam.\nMessage: {text}\nLabel:",
    ),
}


def load(folder: Path, name: str) -> nl.Task:
    # Models differ in whether they get a BOS token by default, and the prompts should not.
    options = {"template": TEMPLATES[name][0], "max_text_tokens": 96, "prepend_bos": True}
    return nl.load_task(folder / f"{name}.csv", **options).distinct()


def remake(name: str, tasks: dict[str, nl.Task]) -> Path:
    if name == CURVE_MODEL:
        model = nl.load_model(name, dtype="bfloat16")
        curve = nl.chronometry(model, tasks["sst2"].balanced(200))
        return curve.save(RESULTS / "crystallization.safetensors")
    if name == "gpt2":
        nl.patch(nl.load_model(name), nl.load_task("ioi")[:16]).save(
            RESULTS / "patching.safetensors"
        )
    others = {task: templates[1:] for task, templates in TEMPLATES.items()}
    found = nl.fingerprint(nl.load_model(name), tasks.values(), templates=others)
    return found.save(RESULTS / f"{name.rpartition('/')[2]}.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("models", nargs="*", metavar="MODEL", default=[CURVE_MODEL, *FINGERPRINTED])
    given = parser.parse_args()
    tasks = {name: load(given.folder, name) for name in TEMPLATES}
    for name in given.models:
        print(f"Wrote {remake(name, tasks)}")
