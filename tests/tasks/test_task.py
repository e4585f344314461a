import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import noir_lens as nl
from noir_lens.tasks.task import check_task

rows = st.lists(
    st.tuples(st.integers(0, 60), st.sampled_from(["{}", " {} ", "{}"]), st.booleans()), min_size=30
)


def numbered(counts):
    labels = [label for label, count in counts.items() for _ in range(count)]
    return nl.Task([f"text {i}" for i in range(len(labels))], labels)


@given(rows, st.integers(0, 9))
def test_no_text_is_on_both_sides_of_a_split_and_every_class_is(drawn, seed):
    texts = [form.format(f"Text {n}" if upper else f"text {n}") for n, form, upper in drawn]
    labels = ["abc"[n % 3] for n, *_ in drawn]
    assume(all(len({n for n, *_ in drawn if n % 3 == k}) > 2 for k in range(3)))
    train, held_out = nl.Task(texts, labels).split(6, seed)
    seen, unseen = ([text.strip().lower() for text in side.texts] for side in (train, held_out))
    assert sorted(seen + unseen) == sorted({f"text {n}" for n, *_ in drawn})
    assert sorted(train.labels) == list("aabbcc") and set(held_out.labels) == set("abc")


def test_repeats_and_conflicts_are_counted_aloud(caplog):
    task = nl.Task(["a", "A ", "b", "b", "c", "d"], ["x", "x", "x", "y", "y", "x"])
    assert task.distinct().texts == ("a", "c", "d")
    assert "1 repeated" in caplog.text and "2 repeats of texts with conflicting" in caplog.text


def test_a_split_depends_on_its_seed_alone():
    task = numbered({"x": 40, "y": 40})
    assert task.split(10, 1)[0].texts == task.split(10, 1)[0].texts != task.split(10, 2)[0].texts


def test_folds_are_disjoint_and_balanced_and_keep_the_files_class_shares():
    trains, rest = numbered({"x": 90, "y": 30}).folds(10, 5)
    assert len({text for part in (*trains, rest) for text in part.texts}) == 120
    assert all(train.labels.count("y") == 5 for train in trains)
    sample = rest.balanced(500)
    assert (sample.labels.count("x"), sample.labels.count("y")) == (5, 5)
    assert sample.class_shares.tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("picked", "numbers"),
    [(2, [2]), (slice(1, 3), [1, 2]), ([3, 0], [3, 0]), ([True, False] * 2, [0, 2]), ([], [])],
)
def test_a_subset_keeps_the_classes_and_the_template(picked, numbers):
    subset = numbered({"x": 2, "y": 2}).replace(template="{text}:")[picked]
    assert list(subset.texts) == [f"text {n}" for n in numbers]
    assert (subset.classes, subset.template) == (("x", "y"), "{text}:")


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: nl.Task(["a", "b"], ["x", "x"]), "only one class, 'x'"),
        (lambda: nl.Task([], []), "no examples"),
        (lambda: nl.Task(["a"], ["x", "y"]), "one label per text"),
        (lambda: nl.Task(["a", None], ["x", "y"]), "text in row 1"),
        (lambda: nl.Task(["a", "b"], [0, 1]), "word to answer"),
        (lambda: nl.Task("ab", ["x", "y"]), "not one string"),
        (lambda: nl.Task(["a", "b"], ["x", "y"], template="Text: {}"), "has no {text}"),
        (lambda: numbered(dict.fromkeys(map(str, range(101)), 1)), "limit of 100"),
        (lambda: numbered({"x": 90, "y": 20}).split(50), "'y' has 20.*train on at most 38"),
        (lambda: numbered({"x": 9, "y": 9}).split(4, seed=-1), "seed"),
        (lambda: numbered({"x": 9, "y": 9}).split(1), "whole number from 2"),
        (lambda: numbered({"x": 9, "y": 9, "z": 1})[:18].split(6), "no examples of 'z'"),
        (lambda: nl.Task(numbered({"x": 1, "y": 1}).to_frame(), ["x", "y"]), "one column"),
        (lambda: check_task(numbered({"x": 9, "y": 9}).split(4)), "unpack it"),
    ],
)
def test_bad_input_is_refused_in_one_line(attempt, words):
    with pytest.raises(nl.NoirLensError, match=words) as refusal:
        attempt()
    assert "\n" not in str(refusal.value)


def test_a_sample_keeps_its_class_shares_when_a_class_is_added():
    sample = nl.Task(list("abcd"), ["no", "no", "no", "yes"]).balanced(2)
    assert sample.replace(classes=("yes", "maybe", "no")).class_shares.tolist() == [0.25, 0, 0.75]
