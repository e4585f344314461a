"""Columns, labels and built-in tasks: what `load_task` makes of a table, whatever its source."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from noir_lens.core.messages import NoirLensError
from noir_lens.readers import load_task, load_texts

TEXTS = ("win a prize now", "see you at noon", "cheap pills here", "lunch is ready")
LABELS = ("spam", "ham", "spam", "ham")
WORDS = {0: "negative", 1: "positive"}


def labelled(labels, **options):
    texts = [f"text number {i}" for i in range(len(labels))]
    return load_task(pd.DataFrame({"text": texts, "label": labels}), **options)


@pytest.mark.parametrize(
    ("name", "classes"), [("spam", ("ham", "spam")), ("sentiment", ("negative", "positive"))]
)
def test_a_built_in_task_comes_with_a_template_that_names_its_labels(name, classes, caplog):
    task = load_task(name, template=None, chat=None)
    assert (task.name, task.classes) == (name, classes)
    assert len(task) >= 250
    assert all(label in task.template for label in classes)
    assert not caplog.text


def test_options_reach_the_task():
    task = load_task("spam", template="{text}?", prepend_bos=False, name="mine")
    assert (task.template, task.format.prepend_bos, task.name) == ("{text}?", False, "mine")


def test_renaming_a_built_in_tasks_labels_drops_the_template_that_names_them():
    task = load_task("spam", label_map={"spam": "junk", "ham": "fine"})
    assert (task.classes, task.template) == (("fine", "junk"), None)


def test_columns_are_inferred_from_their_content_and_the_choice_is_said(caplog):
    frame = pd.DataFrame(
        {
            "id": range(4),
            "user": ["ann", "bob", "cy", "dee"],
            "day": [f"January {day}, 2024" for day in range(1, 5)],
            "verdict": LABELS,
            "note": TEXTS,
        }
    )
    task = load_task(frame)
    assert (task.texts, task.labels) == (TEXTS, LABELS)
    assert "texts from column 'note' and labels from 'verdict'" in caplog.text


@pytest.mark.parametrize(
    ("columns", "option"),
    [
        ({"a": TEXTS, "b": TEXTS[::-1], "c": LABELS}, "--text"),
        ({"a": TEXTS, "b": LABELS, "c": ["x", "x", "y", "y"]}, "--label"),
        (
            {"a": TEXTS, "email": ["a@b.org", "c@d.org", "e@f.org", "g@h.org"], "c": LABELS},
            "--text",
        ),
    ],
)
def test_two_readings_are_refused_with_a_list_of_the_columns(columns, option):
    with pytest.raises(NoirLensError, match=f"{option} among 'a' .*'c'"):
        load_task(pd.DataFrame(columns))


@pytest.mark.parametrize(("text", "label"), [("second", " KIND"), (1, 2), ("1", "2")])
def test_columns_are_named_in_any_case_or_by_number(text, label):
    frame = pd.DataFrame({"First": TEXTS[::-1], "Second": TEXTS, "Kind": LABELS})
    task = load_task(frame, text=text, label=label)
    assert (task.texts, task.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "body"}, "no column 'body'.*'text'.*'label'"),
        ({"label": 2}, "no column 2"),
        ({"text": "text", "label": 0}, "both column"),
        ({"label_map": {"spam": 1}}, "give a word"),
        ({"label_map": {"spam": "a", "SPAM": "b"}}, "two words"),
        ({"classes": ("good", "bad")}, "not among"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cause(options, message):
    with pytest.raises(NoirLensError, match=message):
        labelled(LABELS, **options)


def test_two_columns_of_one_name_are_not_guessed_between():
    frame = pd.DataFrame(zip(TEXTS, TEXTS, LABELS, strict=True), columns=["text", "text", "label"])
    with pytest.raises(NoirLensError, match="Several columns"):
        load_task(frame, text="text")


def test_a_column_of_lists_is_refused():
    with pytest.raises(NoirLensError, match="lists"):
        labelled([["a"], ["b"]])


@pytest.mark.parametrize("order", [1, -1])
def test_spellings_of_a_label_are_one_label_whatever_the_order(order):
    labels = ["Spam", "spam ", "SPAM", "spam.", "HAM", "Not  Sure"][::order]
    assert labelled(labels).labels[::order] == ("spam",) * 4 + ("ham", "not sure")


def test_an_accent_is_the_same_in_one_character_or_two():
    assert labelled(["ne\u0301gatif", "n\u00e9gatif", "bon"]).classes == ("bon", "n\u00e9gatif")


def test_lone_letters_keep_their_case():
    assert labelled(["a", "A", "B", "C"]).labels == ("A", "A", "B", "C")
    assert labelled(["a", "b"]).labels == ("a", "b")


@pytest.mark.parametrize("labels", [[0, 1], [0.0, 1.0], ["0", "1"], ["0.0", " 1,0"]])
@pytest.mark.parametrize("keys", [(0, 1), ("0", "1"), ("0.0", np.float32(1))])
def test_a_number_matches_the_label_map_however_it_is_written(labels, keys):
    label_map = dict(zip(keys, ["No", "Yes"], strict=True))
    assert labelled(labels, label_map=label_map).labels == ("No", "Yes")


@pytest.mark.parametrize(("labels", "label_map"), [([0, 1], None), ([0, 1, 2], WORDS)])
def test_bare_numbers_get_a_message_that_asks_for_words(labels, label_map):
    with pytest.raises(NoirLensError, match=r"label_map=.*--label-map 0=negative,1=positive"):
        labelled(labels, label_map=label_map)


def test_a_label_map_can_merge_labels_and_its_unused_keys_are_pointed_out(caplog):
    task = labelled(["junk", "spam", "ham"], label_map={"junk": "Spam", "hamm": "fine"})
    assert task.labels == ("Spam", "Spam", "ham")
    assert "'hamm'" in caplog.text


def test_labels_take_the_spelling_and_order_of_given_classes():
    task = labelled(["yes", "YES"], classes=("Yes", "No"))
    assert (task.labels, task.classes) == (("Yes", "Yes"), ("Yes", "No"))
    assert labelled([0, 1], label_map=WORDS, classes=("Positive", "Negative")).targets[0] == 1


def test_rows_without_a_text_or_a_label_are_skipped_and_counted(caplog):
    frame = pd.DataFrame({"text": ["a b", None, "c d", " ", "e f"], "label": [0, 7, 1, 1, np.nan]})
    assert load_task(frame, label_map=WORDS).texts == ("a b", "c d")
    assert "Skipped 3 row(s)" in caplog.text


def test_a_rare_placeholder_is_no_label_but_a_frequent_one_is_a_class(caplog):
    assert labelled(["yes", "no"] * 10 + ["#N/A"]).classes == ("no", "yes")
    assert "'#N/A' as no label" in caplog.text
    assert labelled(["NA", "EU"] * 10).classes == ("eu", "na")


def test_a_dataframe_is_left_as_it_was():
    frame = pd.DataFrame({0: TEXTS, 1: [" Spam", "ham"] * 2}, index=[7, 7, 3, 1])
    before = frame.copy()
    assert load_task(frame).labels == LABELS
    pd.testing.assert_frame_equal(frame, before)


def test_reading_a_task_imports_no_heavy_library():
    code = "import sys, noir_lens; noir_lens.load_task('spam'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "datasets", "transformers"} & set(modules)


def test_a_label_is_spelled_as_the_template_asks_for_it():
    table = pd.DataFrame({"text": ["one", "two", "three"], "label": ["YES", "no", "yes"]})
    assert load_task(table, template="{text} Answer Yes or No:").labels == ("Yes", "No", "Yes")
    assert load_task(table, template="No preamble. {text} Answer:").labels == ("yes", "no", "yes")


@pytest.mark.parametrize("odd", ["It cost 1,000 dollars", "Bad; avoid"])
@pytest.mark.parametrize("usual", ["Film {} was slow, but fine", "Film {} was slow"])
def test_one_line_with_a_separator_in_it_does_not_make_a_table_of_texts(tmp_path, usual, odd):
    texts = [usual.format(number) for number in range(30)]
    texts[20] = odd
    (path := tmp_path / "texts.csv").write_text("\n".join(texts))
    assert load_texts(path) == texts


def test_a_numbered_first_row_is_no_header(tmp_path):
    texts = [f"the film number {number} was fine" for number in range(30)]
    (path := tmp_path / "texts.tsv").write_text("".join(map("{}\t{}\n".format, range(30), texts)))
    assert load_texts(path, text=1) == texts


PAIRS = pd.DataFrame({"Premise": TEXTS, "hypothesis": TEXTS[::-1], "label": LABELS})


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{premise} implies {hypothesis}?", {}),
        ("{text} implies {hypothesis}?", {}),
        ("{text} implies {hypothesis}?", {"text": 0}),
        ([{"role": "user", "content": "{premise} implies {hypothesis}?"}], {}),
    ],
)
def test_each_field_of_a_template_is_filled_from_its_column(template, options):
    task = load_task(PAIRS, template=template, **options)
    assert task.to_frame().to_numpy().tolist() == PAIRS.to_numpy().tolist()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text} {claim}", "no column 'claim'.*'Premise'.*'hypothesis'"),
        ("{text} {label}", "answer"),
    ],
)
def test_a_field_that_no_column_may_fill_is_refused(template, message):
    with pytest.raises(NoirLensError, match=message):
        load_task(PAIRS, template=template)
