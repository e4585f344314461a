import datetime
from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
from transformers.utils import chat_template_utils

import noir_lens as nl
from noir_lens.experiments.paper import audit

TURNS = "{% for m in messages %}[{{ m.role }}]OPEN{{ m.content }}[end]{% endfor %}"
REPLY = "{% if add_generation_prompt %}[assistant]REPLY{% endif %}"
MESSAGES = [
    {"role": "system", "content": "Judge."},
    {"role": "user", "content": "dull"},
    {"role": "assistant", "content": "bad"},
    {"role": "user", "content": "{text}"},
]


def chat(history="", reply=""):
    """A chat template with `history` before each past answer, and `reply` before the next."""
    opening = "{% if m.role == 'assistant' %}" + history + "{% endif %}"
    return TURNS.replace("OPEN", opening) + REPLY.replace("REPLY", reply)


@pytest.fixture(scope="module")
def model():
    return planted.model()


def prompt(model, chat_template, labels=("bad", "good"), **options):
    model.tokenizer.chat_template = chat_template
    task = nl.Task(["a"] * len(labels), labels, prepend_bos=False, **options)
    return model.tokenizer.decode(task.tokens(model)[0])


@pytest.mark.parametrize(
    ("history", "reply", "expected"),
    [
        ("", "", ""),
        ("", "<think>\n", "<think>\n\n</think>\n\n"),
        ("", "[THINK]", ""),
        ("<|channel|>final<|message|>", "", "<|channel|>final<|message|>"),
        ("<|channel|>final", "<|channel|>analysis", "<|channel|>final"),
        ("<think>\n\n</think>\n\n", "<think>\n", "<think>\n\n</think>\n\n"),
        ("", "<think></think>", "<think></think>"),
        ("", "{{ '' if enable_thinking else '[no thought]' }}", "[no thought]"),
    ],
)
def test_the_cue_goes_where_the_final_answer_starts(model, history, reply, expected):
    written = prompt(model, chat(history, reply), template="{text}\nAnswer:", chat=True)
    assert written == f"[user]a[end][assistant]{expected}Answer:"


@pytest.mark.parametrize("opening", ["", "It is"])
def test_messages_are_rendered_in_turn_and_a_last_reply_stays_open(model, opening):
    last = [{"role": "assistant", "content": opening}] if opening else []
    turns = "[system]Judge.[end][user]dull[end][assistant]bad[end][user]a[end][assistant]"
    assert prompt(model, chat(), template=MESSAGES + last) == turns + opening


def test_the_examples_in_a_chat_answer_with_the_stand_ins(model):
    written = prompt(model, chat(), ("bad", "bad plot", "good"), template=MESSAGES)
    assert "A: bad\nB: bad plot\nC: good\n\ndull[end][assistant]A[end][user]a[end]" in written


@pytest.mark.parametrize(
    ("chat_template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages[0].content }}", "drops the message"),
    ],
)
def test_messages_that_the_model_cannot_take_are_refused(model, chat_template, words):
    with pytest.raises(nl.NoirLensError, match=words):
        prompt(model, chat_template, template=MESSAGES)


def test_a_fingerprint_rewords_a_template_of_messages(model):
    model.tokenizer.chat_template = chat()
    found = nl.fingerprint(model, tiny.task(14, template=MESSAGES), seeds=1, train_size=10)
    own, reworded = found.settings["task"]["templates"]
    assert list(own) == MESSAGES and reworded[0]["content"].endswith("bad or good.\n\nJudge.")


@pytest.mark.parametrize("options", [{"template": None}, {"template": MESSAGES}])
def test_a_steering_keeps_the_date_that_it_was_recorded_on(model, monkeypatch, tmp_path, options):
    def set_day(day):
        clock = type("Clock", (), {"now": staticmethod(lambda: datetime.date(2025, 1, day))})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)

    model.tokenizer.chat_template = "{{ strftime_now('%d %b') }}" + chat()
    train, new = tiny.task(24, **options).split(12)
    set_day(1)
    recording, then = nl.record(model, train), new.tokens(model)
    set_day(2)
    found = nl.discover(model, train, method="relay", recording=recording).steering
    steering = nl.load(found.save(tmp_path / "s.safetensors"))
    assert steering.tokens(tiny.tokenizer(), new.texts) == then != new.tokens(model)
    as_the_command_loads_it = new.replace(**steering.origin.format.options())
    for task in (new, as_the_command_loads_it):
        assert steering.origin.formatted(task)[:].replace(max_text_tokens=99).tokens(model) == then


def test_a_steering_keeps_its_bos_with_a_tokenizer_that_has_none(model):
    task = tiny.task(12, prepend_bos=True)
    steering, plain = nl.discover(model, task, method="relay").steering, tiny.tokenizer()
    plain.bos_token = None
    assert steering.tokens(plain, task.texts) == task.tokens(model)


def test_a_steering_of_format_1_keeps_its_braces_and_cuts_ends_by_every_route(model):
    old = nl.load(Path(__file__).parents[1] / "saved/format-1/cut-steering.safetensors")
    task, tokenizer = tiny.task(8, seed=1, template=None), tiny.tokenizer()
    starts = [tokenizer.decode(tokenizer.encode(text)[:6]).rstrip() for text in task.texts]
    expected = [tokenizer.encode(f"<s>{{x}} Review: {start}\nAnswer:") for start in starts]
    assert old.tokens(tokenizer, task.texts) == expected
    for given in (task, task.replace(**old.origin.format.options())):
        assert old.origin.formatted(given)[:].tokens(model) == expected
    scored = nl.evaluate(model, given, old)
    predicted = nl.predict(model, task.texts, old)["label"]
    assert list(predicted) == list(np.array(old.classes)[scored.logits.argmax(1)])
    assert audit(model, given, old, scales=[1]).points
