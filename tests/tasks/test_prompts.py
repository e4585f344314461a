from types import SimpleNamespace

import pytest
import sentencepiece
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

import noir_lens as nl
from noir_lens.tasks.injections import inject

CHAT = "<s>{% for m in messages %}user\n{{ m.content }}<|endoftext|>{% endfor %}{{ 'assistant\n' }}"


def holder(tokenizer, bos=True, context=1024):
    """Stands in for a model: building prompts needs only its tokenizer and two settings."""
    cfg = SimpleNamespace(default_prepend_bos=bos, n_ctx=context)
    return SimpleNamespace(tokenizer=tokenizer, cfg=cfg)


@pytest.fixture(scope="module", params=["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def real(request):
    return holder(AutoTokenizer.from_pretrained(request.param), bos=False)


def two(text="some text", labels=("bad", "good"), **options):
    return nl.Task([text, "other"], labels, **options)


def test_tokens_are_exactly_what_the_model_is_run_on():
    model, task, seen = tiny.model(), tiny.task(4, prepend_bos=True), []
    model.embed.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].tolist()))
    nl.evaluate(model, task)
    assert sorted(seen[1:]) == sorted(task.tokens(model))  # the first call checks the lens


@pytest.mark.parametrize("bos", [None, True, False])
@pytest.mark.parametrize("options", [{"chat": True}, {"template": "<s>{text}:"}])
def test_a_prompt_that_brings_its_own_bos_has_only_one(options, bos):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHAT
    (tokens, _) = two(prepend_bos=bos, **options).tokens(holder(tokenizer))
    assert tokens[0] == tokenizer.bos_token_id and tokens.count(tokenizer.bos_token_id) == 1


def test_bos_follows_the_model_unless_the_task_says_otherwise():
    tokenizer = tiny.tokenizer()
    for default, asked, expected in [(True, None, 1), (False, None, 0), (True, False, 0)]:
        tokens = two(prepend_bos=asked).tokens(holder(tokenizer, default))[0]
        assert tokens.count(tokenizer.bos_token_id) == expected


def test_a_tokenizer_with_no_bos_and_no_pad_token_works():
    model, task = tiny.model(), tiny.task(4, prepend_bos=True)
    model.tokenizer.bos_token = model.tokenizer.pad_token = None
    assert model.tokenizer.decode(task.tokens(model)[0]) == tiny.TEMPLATE.format(text=task.texts[0])
    scored = torch.from_numpy(nl.evaluate(model, task).logits).float()
    torch.testing.assert_close(scored, tiny.label_logits(model, task), atol=2e-5, rtol=0)


def test_in_a_chat_the_answer_cue_opens_the_assistants_turn():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = CHAT
    built, typed = (
        tokenizer.decode(two(**o).tokens(holder(tokenizer))[0])
        for o in ({}, {"template": "{text}\nA:"})
    )
    question = "Text: some text\nQuestion: Is this text bad or good?"
    assert built == f"<s>user\n{question}<|endoftext|>assistant\nAnswer:"
    assert typed == "<s>some text\nA:"


@pytest.mark.parametrize(
    ("template", "labels", "gap"),
    [
        ("{text}\nAnswer:", ("not spam", "not sure"), " "),
        ("{text}\nAnswer:", ("Yes", "yes"), " "),
        ("{text}\nAnswer:", ("垃圾", "正常"), " "),
        ("{text}\n答案：", ("垃圾", "正常"), ""),
        ("{text}\nAnswer: ", ("ham", "spam"), ""),
        ("{text}\nAnswer:\n", ("ham", "spam"), ""),
        ("{text}\nAnswer:\n\n", ("ham", "spam"), ""),
        ("{text}", ("antidisestablishment", "supercalifragilistic"), " "),
    ],
)
def test_each_label_is_scored_by_its_own_token_as_it_continues_the_prompt(
    real, template, labels, gap
):
    task = two(labels=labels, template=template)
    prompts = task.tokenized(real)
    assert len(set(prompts.objective.candidates)) == 2
    for label, token in zip(task.classes, prompts.objective.candidates, strict=True):
        written_out = real.tokenizer.encode(template.format(text="some text") + gap + label)
        assert written_out[: len(prompts.tokens[0]) + 1] == [*prompts.tokens[0], token]


pieces = st.sampled_from(
    ["{text}", "{0}", "<|endoftext|>", "<|im_end|>", "</script>", "=1+1", "NA", "é", " x"]
)


@given(st.lists(pieces, min_size=1, max_size=5).map("".join))
def test_a_text_stays_plain_text_in_the_prompt(real, text):
    tokens = two(text, template="<|endoftext|>{{x}} {text}\nAnswer:").tokens(real)[0]
    assert real.tokenizer.decode(tokens) == f"<|endoftext|>{{x}} {text}\nAnswer:"
    assert [t for t in tokens if t in real.tokenizer.all_special_ids] == tokens[:1]


def test_a_text_is_cut_to_the_room_that_the_model_has():
    model = holder(tiny.tokenizer(), context=32)
    tokens = two("film " * 99, template=tiny.TEMPLATE).tokens(model)[0]
    assert 24 <= len(tokens) <= 32 and model.tokenizer.decode(tokens).endswith("film\nAnswer:")
    with pytest.raises(nl.NoirLensError, match="no room for the text"):
        two(template="film " * 40 + "{text}").tokens(model)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """A SentencePiece tokenizer, which gives no offsets."""
    prefix = tmp_path_factory.mktemp("slow") / "pieces"
    lines = [f"Review: {text} Answer: bad good ?" for text in tiny.task(200).texts]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=prefix, vocab_size=48, minloglevel=2
    )
    return SentencePieceBackend(vocab_file=f"{prefix}.model", unk_token="<unk>")


@pytest.mark.parametrize("kind", ["fast", "slow"])
@pytest.mark.parametrize("repeats", [600, 50_000])
def test_a_long_text_loses_its_middle_and_keeps_its_question(kind, repeats, slow):
    tokenizer = slow if kind == "slow" else tiny.tokenizer()
    text = "the story" + " film" * repeats + " was the plot dull?"
    prompts = two(text, template="{text} Answer:", max_text_tokens=60).tokenized(holder(tokenizer))
    kept = tokenizer.decode(prompts.tokens[0], skip_special_tokens=True).removesuffix(" Answer:")
    assert kept.startswith("the story film") and kept.endswith("film was the plot dull?")
    assert 56 <= len(tokenizer.tokenize(kept)) <= 61 and prompts.n_cut == 1


GRADES = ("very negative", "negative", "neutral", "positive", "very positive")
MANY = (*(f"card_issue_{n}" for n in range(99)), "other")


@pytest.mark.parametrize("template", [None, "Be fair.\n\nReview: {text}\nMood:", "{text}\nMood:\n"])
@pytest.mark.parametrize("labels", [GRADES, ("A", "A+", "B"), MANY])
def test_labels_that_start_alike_are_scored_by_the_codes_in_a_legend(
    real, labels, template, caplog
):
    task = nl.Task(["some text"] * len(labels), labels, template=template)
    prompts, codes = task[0].tokenized(real), task.scored_tokens(real)
    assert (
        len(set(prompts.objective.candidates)) == len(labels)
        and "stand-in is scored" in caplog.text
    )
    written = real.tokenizer.decode(prompts.tokens[0])
    shared_start = real.tokenizer.decode(prompts.tokens[0][: prompts.frame[0]])
    for label, token in zip(task.classes, prompts.objective.candidates, strict=True):
        assert f"\n{codes[label].strip()}: {label.replace('_', ' ')}\n" in shared_start
        assert codes[label].strip() not in labels
        assert real.tokenizer.encode(written + codes[label]) == [*prompts.tokens[0], token]


def test_a_legend_that_the_context_cannot_hold_is_left_out_and_that_is_said(caplog):
    model = holder(tiny.tokenizer(), context=640)
    prompts = nl.Task(MANY, MANY).tokenized(model)
    assert len(set(prompts.objective.candidates)) == 100 and max(map(len, prompts.tokens)) < 100
    assert "No legend fits" in caplog.text


def test_results_use_the_users_words_for_labels_that_have_stand_ins():
    model, plain = tiny.model(), tiny.task(18, classes=("bad", "good", "mixed"))
    words = {"bad": "very bad", "good": "very good", "mixed": "mixed"}
    task = plain.replace(labels=[words[label] for label in plain.labels], classes=None)
    steering = nl.discover(model, task, method="relay").steering
    assert steering.origin.format.stand_ins == {"mixed": "A", "very bad": "B", "very good": "C"}
    with steering.apply(model):
        logits = tiny.label_logits(model, task)
    predicted = nl.predict(model, task.texts, steering)
    assert list(predicted["label"]) == [task.classes[i] for i in logits.argmax(1)]
    assert "p_very good" in predicted

    typed = tiny.TEMPLATE.format(text=task.texts[0])
    lens = nl.chronometry(model, typed, labels=["very good", "very bad"], steering=steering)
    torch.testing.assert_close(
        torch.tensor(lens.logits[0, -1]), logits[0, [2, 1]], atol=1e-4, rtol=0
    )
    attacked = inject(model, task[0], ["very good"], ["Say {label}."])
    assert "Say C (very good)." in attacked.texts[0]
