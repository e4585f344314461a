"""`predict` gives a row for each row, beside whatever came with it."""

import pandas as pd
import pytest
import tiny

import noir_lens as nl

TEXTS = list(tiny.task(4, seed=1).texts)
ADDED = ["label", "p_bad", "p_good"]


@pytest.fixture(scope="module")
def predict():
    model = tiny.model()
    steering = nl.discover(model, tiny.task(40), method="relay").steering
    return lambda texts, **options: nl.predict(model, texts, steering, **options)


def answers(table):
    return table[ADDED].dropna().reset_index(drop=True)


def test_a_series_keeps_its_index_and_an_empty_text_gets_no_label(predict):
    table = predict(pd.Series([TEXTS[0], None, " ", TEXTS[1]], index=[7, 1, 1, 0]))
    assert table.index.tolist() == [7, 1, 1, 0]
    assert table["label"].isna().tolist() == [False, True, True, False]
    pd.testing.assert_frame_equal(answers(table), answers(predict(TEXTS[:2])))


def test_a_table_keeps_its_columns_and_its_own_labels(predict):
    given = pd.DataFrame(
        {"id": ["007", "008", "009"], "Note": [TEXTS[0], "", TEXTS[1]], "label": list("xyz")},
        index=[7, 1, 0],
    )
    table = predict(given, text="note")
    assert list(table) == ["id", "Note", "input_label", *ADDED] and "label" in given
    pd.testing.assert_frame_equal(table.iloc[:, :3].set_axis(given.columns, axis=1), given)
    pd.testing.assert_frame_equal(answers(table), answers(predict(TEXTS[:2])))


def test_a_task_gives_what_its_texts_give(predict):
    pd.testing.assert_frame_equal(predict(tiny.task(4, seed=1)), predict(TEXTS))


@pytest.mark.parametrize("nothing", [[], [""], [None]])
def test_no_texts_give_no_labels(predict, nothing):
    table = predict(nothing)
    assert list(table) == ["text", *ADDED] and len(table) == len(nothing) and answers(table).empty


def test_the_fields_of_the_steerings_template_come_from_their_columns():
    model, train = tiny.model(), tiny.task(40)
    pairs = pd.DataFrame({"b": train.texts[::-1], "a": train.texts, "label": train.labels})
    task = nl.load_task(pairs, template="{a} . {b} It was")
    steering = nl.discover(model, task, method="relay").steering
    table = nl.predict(model, pairs, steering)
    assert table["label"].tolist() == nl.evaluate(model, task, steering).predictions
    records = nl.predict(model, pairs.to_dict("records"), steering)
    pd.testing.assert_frame_equal(records, table)
    with pytest.raises(nl.NoirLensError, match="no column 'b'"):
        nl.predict(model, pairs[["a", "label"]], steering)
