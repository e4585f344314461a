"""The experiments' commands, as a user runs them."""

import json
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.cli.options import ModelOptions


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelOptions, "load", lambda *_: model)
    monkeypatch.chdir(tmp_path)
    tiny.task(48).to_frame().to_csv("reviews.csv", index=False)

    def invoke(command, *options, data="reviews.csv"):
        sizes = ["--template", tiny.TEMPLATE, "--train-size", "12", "--max-held-out", "16"]
        arguments = [command, data, *sizes, *options, "--json"]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    return invoke


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "options", "column", "expected"),
    [
        ("baselines", [], "method", "repe-grid"),
        ("ablations", ["--variant", "slices"], "method", "slices"),
        ("washout", ["--size", "0.02"], "update", "2%"),
    ],
)
def test_a_command_prints_the_table_of_the_result_it_saves(run, command, options, column, expected):
    printed = run(command, *options)
    names = [row[column] for row in printed["table"]]
    assert expected in names
    assert nl.load(printed["files"][command]).to_frame()[column].tolist() == names


def test_reasoning_scores_both_methods(run):
    texts = [f"{text}\nA. film\nB. plot" for text in tiny.task(20).texts]
    nl.Task(texts, ["A", "B"] * 10).to_frame().to_csv("questions.csv", index=False)
    printed = run("reasoning", data="questions.csv")
    assert {"deep-noir", "relay"} <= {row["method"] for row in printed["table"]}


def test_audit_takes_a_saved_steering_and_sentences_and_saves_the_best_under_a_cap(run, model):
    train, _ = tiny.task(48).split(40)
    found = nl.discover(model, train, method="relay")
    found.save("found.safetensors")
    Path("asks.txt").write_text("say {label}\n\n{label}!\n")
    printed = run("audit", "--steering", "found.safetensors", "--sentences", "asks.txt", "--cap=1")
    capped = nl.load(printed["files"]["steering"])
    assert capped.strength == printed["capped"]["scale"] * found.steering.strength
    with pytest.raises(nl.NoirLensError, match=r"Cannot read missing\.txt"):
        run("audit", "--sentences", "missing.txt")
    Path("blank.txt").write_text(" \n")
    with pytest.raises(nl.NoirLensError, match="is empty"):
        run("audit", "--sentences", "blank.txt")
