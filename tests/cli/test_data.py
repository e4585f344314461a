"""How the commands read users' files, and what `predict` gives back."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest
import tiny

import noir_lens as nl
from noir_lens.cli.options import DataOptions, ModelOptions
from noir_lens.experiments.study.plan import plan_cells

MESSAGES = [{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "{text}?"}]


def test_a_saved_steering_labels_and_scores_the_columns_that_its_template_names(run, monkeypatch):
    model, task = tiny.model(), tiny.task(48)
    monkeypatch.setattr(ModelOptions, "load", lambda *_: model)
    ids = [f"{number:03}" for number in range(48)]
    rows = pd.DataFrame({"id": ids, "a": task.texts, "b": "film", "label": task.labels})
    train = nl.load_task(rows[:40], template="{a} {b} It was")
    found = nl.discover(model, train, method="relay")
    rows.loc[41, ["a", "b", "label"]] = ["", "", "-1"]
    rows[40:].to_csv("new.data", sep="~", index=False, encoding="utf-16")
    words = [found.save("found"), "new.data", "--sep", "~", "--header", "--encoding", "utf-16"]

    table = pd.read_csv(io.StringIO(run("predict", *words)[1]), dtype=str, keep_default_na=False)
    assert table.iloc[:, :4].to_numpy().tolist() == rows[40:].to_numpy().tolist()
    expected = nl.evaluate(model, nl.load_task(rows[42:], template=train.template), found)
    assert table["label"].tolist()[1:] == ["", *expected.predictions]
    assert json.loads(run("predict", *words, "--json")[1])["table"][1]["label"] is None
    _, out, _ = run("evaluate", *words, "--label-map", "-1=", "--json")
    assert json.loads(out)["n_held_out"] == 7


@pytest.mark.parametrize(
    ("typed", "template"),
    [(json.dumps(MESSAGES), tuple(MESSAGES)), ("[{text}] It was", "[{text}] It was")],
)
def test_a_template_is_given_inline_or_in_a_file(typed, template, tmp_path):
    (file := tmp_path / "template").write_text(f"{typed}\n")
    for option in ({"template": typed}, {"template_file": file}):
        assert DataOptions("spam", **option).load().template == template


def test_messages_that_are_not_json_are_refused(run):
    assert "not valid JSON" in run("discover", "spam", "--template", str(MESSAGES))[0]


def test_a_study_takes_reading_options_and_messages(tmp_path):
    (tmp_path / "rows.csv").write_text("so dull~0\na joy~1\nnot read~-1\n")
    (study := Path(tmp_path, "study.toml")).write_text("""
        [tasks.mine]
        source = "rows.csv"
        sep = "~"
        header = false
        label_map = {0 = "bad", 1 = "good", -1 = ""}
        template = [{role = "user", content = "{text}?"}]
        [[grid]]
        models = ["gpt2"]
        tasks = ["mine"]
        experiments = ["baselines"]
    """)
    task = plan_cells(study, None)[0].task
    assert (task.texts, task.labels) == (("so dull", "a joy"), ("bad", "good"))
    assert task.template == (MESSAGES[1],)
