import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import noir_lens as nl
from noir_lens.tasks import copies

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
        ["message 1", "message 10"],
        ["plain text 1", "plain text 2"],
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


def test_boilerplate_whose_last_characters_decide_the_label_makes_no_copies():
    numbers = np.random.default_rng(0).choice(90_000, 300, replace=False) + 10_000
    texts = [f"Tell me whether this number is even: {number}" for number in numbers]
    train, rest = nl.Task(texts, ["odd" if number % 2 else "even" for number in numbers]).split(50)
    assert len(train) == 50 and len(rest) == 250


def test_long_texts_that_start_alike_are_one_example_if_the_model_sees_little_else():
    texts = [
        f"{SENTENCE}. {ending}" for ending in ("We sent it back at once", "Nobody minded much")
    ]
    assert groups(texts, max_text_tokens=8) == [0, 0] and groups(texts) == [0, 1]


def test_a_short_text_with_a_word_at_either_end_is_a_copy_of_it():
    variants = ["RT Loved it.", "loved it", "Loved it lol", "1. Loved it :D"]
    assert groups([*variants, "Hated it."]) == [0, 0, 0, 0, 1]
    for train in variants[:2]:
        known = nl.Task([train], ["x"], classes=["x", "y"]).telltale
        others = copies.cores([*variants[:2], "Hated it."], 512)
        assert copies.among(others, known).tolist() == [True, True, False]


def test_one_mislabelled_copy_does_not_free_the_others():
    texts = [f"{SENTENCE} {number}" for number in range(12)]
    assert groups(texts, ["x"] * 11 + ["y"]) == [0] * 11 + [1]


def test_questions_on_one_passage_are_examples_of_their_own():
    texts = [
        f"{SENTENCE * 5}. Was it {word}, do you think?" for word in ("late", "red", "wet", "big")
    ]
    assert groups(texts, max_text_tokens=96) == [0, 1, 2, 3]
    assert groups(texts, ["x", "y"] * 2, max_text_tokens=16) == [0, 1, 2, 3]


def test_completions_that_differ_by_a_name_or_a_rival_are_no_copies():
    prompts = [f"{name} went to the big shop and then" for name in ("Kim", "Pat", "Jo", "Sam")]
    task = nl.Completions(prompts * 3, ["she"] * 12, rivals=["he"] * 8 + ["it"] * 4)
    assert task.groups.tolist() == [0, 1, 2, 3] * 2 + [4, 5, 6, 7]
    train, rest = task.split(2)
    assert len(rest) >= 4 and not set(train.prompts) & set(rest.prompts)


def test_a_class_whose_texts_all_have_other_labels_too_is_named():
    with pytest.raises(nl.NoirLensError, match="no examples of 'y'"):
        nl.Task(["a", "a", "b", "c"], ["x", "y", "x", "x"]).split(2)
