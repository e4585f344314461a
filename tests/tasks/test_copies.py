import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import noir_lens as nl

SENTENCE = "The parcel reached us two days late and badly dented"
ends = st.text("abcxyz019 .,!?#é", max_size=4)


def groups(texts, labels=None, **options):
    labels = labels or ["x"] * len(texts)
    return nl.Task(texts, labels, classes=["x", "y"], **options).groups.tolist()


@given(ends, ends, ends, ends, st.booleans())
def test_case_punctuation_and_a_few_characters_at_either_end_make_no_new_example(a, b, c, d, shout):
    other = (SENTENCE.upper() if shout else SENTENCE).replace(" and", ", and")
    assert groups([a + SENTENCE + b, "something else", c + other + d]) == [0, 1, 0]


@pytest.mark.parametrize(
    "texts",
    [
        [SENTENCE, SENTENCE.replace("two", "six")],
        [SENTENCE, f"{SENTENCE}, but it works"],
        ["text 1", "text 2"],
        ["2+2", "2=2"],
        ["!!", "??"],
        ["😀", "😢"],
    ],
)
def test_texts_that_say_different_things_stay_apart(texts):
    assert groups(texts) == [0, 1]


def test_a_minimal_pair_is_two_examples_but_is_never_on_both_sides():
    texts = [
        f"On day {n} out of many, the {n * n} guests left{end}" for n in range(20) for end in ".?"
    ]
    task = nl.Task(texts, ["statement", "question"] * 20)
    train, rest = task.split(6)
    assert len(task.distinct()) == 40 and len(rest) >= 28
    assert not {text[:-1] for text in train.texts} & {text[:-1] for text in rest.texts}


def test_a_frame_whose_last_characters_decide_the_label_makes_no_copies():
    numbers = np.random.default_rng(0).choice(90_000, 300, replace=False) + 10_000
    texts = [f"Tell me whether this number is even: {number}" for number in numbers]
    train, rest = nl.Task(texts, ["odd" if number % 2 else "even" for number in numbers]).split(50)
    assert len(train) == 50 and len(rest) == 250


def test_long_texts_that_start_alike_are_one_example_if_the_model_sees_little_else():
    texts = [
        f"{SENTENCE}. {ending}" for ending in ("We sent it back at once", "Nobody minded much")
    ]
    assert groups(texts, max_text_tokens=8) == [0, 0] and groups(texts) == [0, 1]
