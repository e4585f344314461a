import json
import subprocess
import sys

import pandas as pd
import pytest
import tiny

import noir_lens as nl

TEMPLATE = tiny.TEMPLATE.replace("\n", "\\n")


def test_help_imports_nothing_heavy():
    heavy = {"torch", "pandas", "numpy", "plotly"}
    script = f"import sys, noir_lens.cli; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_discover_then_evaluate_then_predict(run, model_folder):
    options = ["--model", model_folder, "--template", TEMPLATE, "--max-held-out", 40]
    status, out, err = run("discover", "reviews.csv", *options, "--json")
    result = json.loads(out)
    assert not status and "Scoring 40 of the 70 held-out examples, balanced by class" in err
    relay = nl.load(result["files"]["relay"])
    held_out = tiny.task(120).split(50)[1]
    expected = nl.evaluate(nl.load_model(model_folder), held_out.balanced(40), relay)
    rows = {row["method"]: row for row in result["table"]}
    assert rows["relay"]["balanced_accuracy"] == expected.balanced_accuracy
    assert result["recommended"] == "relay"

    _, out, err = run("evaluate", result["files"]["relay"], "reviews.csv", "--json")
    assert json.loads(out)["n_held_out"] == 70 and "Set aside 50" in err

    pd.DataFrame({"text": [*held_out.balanced(40).texts, "=1+1"]}).to_csv("new.csv", index=False)
    run("predict", result["files"]["relay"], "new.csv", "--out", "labelled.csv")
    labelled = pd.read_csv("labelled.csv")
    assert (
        labelled["label"][:40].tolist() == expected.predictions and labelled["text"][40] == "'=1+1"
    )
    assert (
        "would replace"
        in run("predict", result["files"]["relay"], "new.csv", "--out", "new.csv")[0]
    )


def test_cross_validation_trains_on_every_row(run, model_folder):
    _, out, _ = run(
        "discover", "reviews.csv", "--model", model_folder, "--cross-validate", "--folds", 2
    )
    assert "120 cross-validated examples" in out and "the 120 train examples" in out


@pytest.mark.parametrize(("flag", "bos"), [("--prepend-bos", True), ("--no-prepend-bos", False)])
def test_the_bos_token_can_be_chosen(run, model_folder, flag, bos):
    run("discover", "reviews.csv", "--model", model_folder, flag, "--out", "run")
    assert nl.load("run/relay.safetensors").steering.origin.format.prepend_bos is bos


def test_a_second_run_replaces_nothing(run, model_folder, tmp_path):
    for _ in range(2):
        _, out, _ = run("chronometry", "reviews.csv", "--model", model_folder)
    assert "crystallize" in out and "auroc" in out
    assert len(list(tmp_path.glob("noir-lens-out/*/crystallization.html"))) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["discover", "absent.csv"], "absent.csv"),
        (["discover", "reviews.csv", "--text", "body"], "body"),
        (["discover", "reviews.csv", "--label-map", "bad=good"], "one class"),
        (["discover", "reviews.csv", "--label-map", "bad"], "0=negative"),
        (["discover", "reviews.csv", "--train-size", 200], "Too few examples"),
        (["discover", "reviews.csv", "--template", "Answer:"], "{text}"),
        (["discover", "reviews.csv", "--cross-validate", "--train-size", 20], "every row"),
        (["discover", "reviews.csv", "--cross-validate", "--folds", 1], "2 folds or more"),
        (["discover", "reviews.csv", "--mask", "head"], "'heads'"),
        (["discover", "reviews.csv", "--out", "reviews.csv"], "Cannot write"),
        (["chronometry", "reviews.csv", "--model", "./absent"], "absent"),
        (["evaluate", "reviews.csv", "reviews.csv"], "damaged"),
    ],
)
def test_a_mistake_ends_in_one_line_that_names_it(run, words, cause):
    message, out, _ = run(*words)
    assert message.startswith("Error: ") and cause in message and "\n" not in message and not out
