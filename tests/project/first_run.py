"""A new user's first steps, as a script, so that any environment's Python can take them."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import tiny
import torch

import noir_lens as nl


def command(*words):
    start = "from noir_lens.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", start, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


assert "discover" in command("--help")
assert "--model" in command("discover", "--help")

tiny.huggingface("llama").save_pretrained("model")
tiny.tokenizer().save_pretrained("model")
table = tiny.task(80).to_frame()
table.to_parquet("reviews.parquet")
table.to_csv("reviews.csv", index=False)
task = nl.load_task("reviews.parquet", template=tiny.TEMPLATE)
assert list(task.texts) == list(pd.read_csv("reviews.csv")["text"])

command("discover", "reviews.csv", "--model", "./model", "--out", "run")
assert list(Path("run").glob("*.html"))

model = nl.load_model("./model")
found = nl.discover(model, task, method="deep-noir")
found.save("found.safetensors")
again = nl.load("found.safetensors")
assert again.plot().to_json()
with again.steering.apply(model):
    expected = tiny.label_logits(model, task)
logits = torch.as_tensor(nl.evaluate(model, task, found).logits).float()
torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
