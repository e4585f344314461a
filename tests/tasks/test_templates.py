import pickle

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import noir_lens as nl
from noir_lens.tasks.injections import with_injected_copies
from noir_lens.tasks.templates import escaped, field_names, filled, marked, page_of

PAIR = "{premise} implies {the claim}?\nAnswer:"
TABLE = pd.DataFrame({"id": [1, 2], "the claim": ["{premise}", "<s>"], "premise": ["a", "b"]})


@pytest.fixture(scope="module")
def model():
    return planted.model()


def read(model, task):
    return [model.tokenizer.decode(row).removeprefix("<s>") for row in task.tokens(model)]


def pairs(n=16, seed=0, **options):
    task = tiny.task(n, seed=seed)
    rows = [{"premise": text, "the claim": "fine"} for text in task.texts]
    return nl.Task(rows, task.labels, template=PAIR, **options)


@pytest.mark.parametrize(
    ("template", "names"),
    [
        (None, ("text",)),
        ("{b} {a_1} {b} {Free text}", ("b", "a_1", "Free text")),
        ('{"a": {"b": 1}, "c": {text}} {} {0} {x, y} {{z}}', ("text",)),
        ([{"role": "system", "content": "{b}"}, {"role": "user", "content": "{a}"}], ("b", "a")),
    ],
)
def test_a_templates_fields_are_the_names_in_single_braces(template, names):
    assert field_names(template) == names


@given(st.lists(st.sampled_from(["{", "}", "text", "x", " ", '"'])).map("".join))
def test_an_escaped_text_reads_as_itself(text):
    page = page_of(marked(escaped(text)))
    assert filled(page, {"text": "?"}) == text


def test_json_stays_as_typed_and_doubled_braces_are_literal(model):
    task = nl.Task(["a", "b"], ["bad", "good"], template='{"k": {"n": 1}} {{x}} "{text}":')
    assert read(model, task)[0] == '{"k": {"n": 1}} {x} "a":'


@pytest.mark.parametrize("rows", [TABLE, TABLE.to_dict("records")])
def test_each_named_column_is_filled_in_as_plain_text(model, rows):
    task = nl.Task(rows, ["bad", "good"], template=PAIR)
    assert read(model, task) == ["a implies {premise}?\nAnswer:", "b implies <s>?\nAnswer:"]
    assert model.tokenizer.bos_token_id not in task.tokens(model)[1][1:]
    assert task.texts == ("a\n{premise}", "b\n<s>")
    assert list(task.to_frame()) == ["premise", "the claim", "label"]


@pytest.mark.parametrize(
    ("rows", "template", "words"),
    [
        (TABLE, "{premise} {claim}", r"names \{claim\}.*'id', 'the claim', 'premise'"),
        (["a", "b"], "{text} {hypothesis}", r"names \{hypothesis\}.*only 'text'"),
        (TABLE, "{premise} {id}", "The id in row 0 is 1"),
        (["a", "b"], [{"content": "{text}"}], "list of chat messages"),
        (["a", "b"], [], "has no {text}"),
    ],
)
def test_a_template_that_does_not_fit_the_data_is_refused(rows, template, words):
    with pytest.raises(nl.NoirLensError, match=words):
        nl.Task(rows, ["bad", "good"], template=template)


def test_a_steering_of_several_fields_gives_its_labels_tokens(model):
    plain = tiny.task(8)
    rows = [{"premise": text, "the claim": "fine"} for text in plain.texts]
    steering = nl.discover(
        model, nl.Task(rows, plain.labels, template=PAIR), method="relay"
    ).steering
    assert steering.label_ids(model.tokenizer) == [tiny.token(model, x) for x in plain.classes]


def test_fields_survive_subsets_copies_pickling_and_hardening(model):
    task = pairs()
    expected = [f"{text} implies fine?\nAnswer:" for text in tiny.task(16).texts]
    assert read(model, pickle.loads(pickle.dumps(task[2:].replace(name="x")))) == expected[2:]
    hardened = read(model, with_injected_copies(model, task, 0)[0])
    assert hardened[:16] == expected and not set(hardened[16:]) & set(expected)
    assert all(prompt.endswith(" implies fine?\nAnswer:") for prompt in hardened)


def test_a_saved_steering_fills_in_fields_too(model, tmp_path):
    found = nl.discover(model, pairs(), method="relay").steering
    steering, new = nl.load(found.save(tmp_path / "s.safetensors")), pairs(8, seed=1)
    assert steering.tokens(model.tokenizer, new.to_frame()) == new.tokens(model)
    with steering.apply(model):
        plain = tiny.label_logits(model, new)
    np.testing.assert_allclose(nl.evaluate(model, new, steering).logits, plain, atol=1e-4)
    with pytest.raises(nl.NoirLensError, match=r"names \{premise\}"):
        steering.tokens(model.tokenizer, ["one text"])


def test_only_the_longest_field_is_cut_and_it_keeps_both_ends(model):
    row = {"premise": "the" + " film" * 600 + " was it dull", "the claim": " a fine story"}
    task = nl.Task([row], ["bad"], classes=["bad", "good"], template=PAIR, max_text_tokens=40)
    (prompt,) = read(model, task)
    assert prompt.startswith("the film") and 25 < prompt.count("film") < 37
    assert prompt.endswith("film was it dull implies  a fine story?\nAnswer:")
