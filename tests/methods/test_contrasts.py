import copy
import random
from dataclasses import replace
from html import escape
from itertools import pairwise

import gguf
import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.engine import decoding
from noir_lens.steering.writing import generate
from noir_lens.tasks.passages import as_chats, passage_of, writing_format

CHAT = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
CHAT += "{% if add_generation_prompt %}<s>assistant:{% endif %}"
TABLE = tiny.task(40).to_frame()
GOOD, BAD = (TABLE.text[TABLE.label == label].tolist() for label in ("good", "bad"))
PROMPTS = ["the film was", "a plot with the cast and", "very"]


@pytest.fixture(scope="module")
def plain():
    """Its blocks are faint and its embeddings tied, so it favours words like those it reads."""
    model = tiny.huggingface(n_layer=4)
    sides = [[tiny.tokenizer().encode(f" {x}")[0] for x in tiny.WORDS[y]] for y in ("good", "bad")]
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_proj.weight *= 0.1
            block.mlp.c_proj.weight *= 0.1
        model.transformer.wte.weight[sides[0], 0] = 0.6
        model.transformer.wte.weight[sides[1], 0] = -0.6
    return model


@pytest.fixture(scope="module")
def model(plain):
    return tiny.bridge_of(copy.deepcopy(plain), "echo")


@pytest.fixture(scope="module")
def found(model):
    return nl.contrast(model, GOOD, BAD)


@pytest.fixture(scope="module")
def chat_model():
    model = tiny.model("bridge-llama")
    model.tokenizer.chat_template = CHAT
    return model


def with_bos(text):
    return [1, *tiny.tokenizer().encode(text)]


@torch.no_grad()
def log_chances(plain, tokens):
    return plain(torch.tensor([tokens], device=plain.device)).logits[0].log_softmax(-1).cpu()


def planted_words(texts):
    counts = [[sum(map(x.count, tiny.WORDS[side])) for x in texts] for side in ("good", "bad")]
    return np.subtract(*counts)


def test_the_steering_finds_the_planted_coordinate_on_every_seed(model, found):
    for one in (found, nl.contrast(model, GOOD[:12], BAD, seed=1)):
        vector = one.steering.vectors[one.layers[0]]
        assert vector.argmax() == 0 and vector[0] > 0.6 * vector.norm()
        assert "chance" not in one.summary()


def test_shuffled_sides_are_said_to_differ_by_chance(model):
    texts = random.Random(0).sample(GOOD + BAD, 40)
    assert "could be chance" in nl.contrast(model, texts[:20], texts[20:]).summary()


def test_on_plain_hugging_face_new_samples_cost_the_budget_and_keep_their_entropy(plain, model):
    budget = 1.5
    steering = nl.contrast(model, GOOD, BAD, prompts=PROMPTS, max_perplexity=budget).steering
    torch.manual_seed(0)
    start = torch.tensor([with_bos("the film")] * 24, device=plain.device)
    tokens = plain.generate(start, do_sample=True, min_new_tokens=20, max_new_tokens=20)
    before = plain(tokens).logits[:, -20:].log_softmax(-1).detach()
    with steering.apply(plain):
        after = plain(tokens).logits[:, -20:].log_softmax(-1).detach()
    entropy, cross, own = (
        -float((p.exp() * q).sum(-1).mean())
        for p, q in ((before, before), (after, before), (after, after))
    )
    assert cross - entropy == pytest.approx(np.log(budget), rel=0.25)
    assert abs(own - entropy) < 0.3 * np.log(budget)


def test_it_saves_exports_and_knows_its_train_texts(model, found, tmp_path):
    again = nl.load(found.save(tmp_path / "found.safetensors"))
    assert (
        found.held_out and not again.held_out and repr(again) == repr(found) and again.plot().data
    )
    assert again.generate(model, PROMPTS) == found.generate(model, PROMPTS)
    tensors = gguf.GGUFReader(nl.export_gguf(again, tmp_path / "vector.gguf")).tensors
    assert [x.name for x in tensors] == [f"direction.{n - 1}" for n in (*found.layers, 4)]
    unseen = TABLE.text[~again.steering.origin.seen(tiny.task(40))]
    held_out = [model.tokenizer.decode(x.written) for pair in found.held_out for x in pair]
    assert sorted(unseen) == sorted(held_out) and len(held_out) == 8


def test_greedy_writing_is_that_of_hugging_face_under_apply(plain, model, found):
    ours = found.generate(model, PROMPTS, scale=2, max_new_tokens=6, top_k=1)
    for prompt, text in zip(PROMPTS, ours, strict=True):
        tokens = torch.tensor([with_bos(prompt)], device=plain.device)
        with found.steering.scaled(2).apply(plain):
            written = plain.generate(tokens, max_new_tokens=6)[0, tokens.shape[1] :]
        assert text == model.tokenizer.decode(written, skip_special_tokens=True)


def test_samples_follow_the_models_probabilities_whatever_the_batches(
    plain, model, found, monkeypatch
):
    top = log_chances(plain, with_bos("very"))[-1].topk(2)
    texts = found.generate(model, ["very"] * 300, scale=0, max_new_tokens=1, top_k=2)
    share = texts.count(model.tokenizer.decode(top.indices[:1])) / 300
    assert share == pytest.approx(float(top.values.softmax(0)[0]), abs=0.08)
    together = found.generate(model, PROMPTS, max_new_tokens=5)
    monkeypatch.setattr(decoding, "_CACHED_TOKENS", 1)
    monkeypatch.setattr(decoding, "token_budget", lambda _: 1)
    assert found.generate(model, PROMPTS, max_new_tokens=5) == together
    assert found.generate(model, PROMPTS, max_new_tokens=5, seed=1) != together


def test_a_sweep_shows_a_response_that_random_vectors_of_the_same_kl_lack(model, found, tmp_path):
    options = {"scales": [-1, 1], "judge": planted_words, "max_new_tokens": 12}
    swept = nl.sweep(model, found, ["<b>$5$"] + PROMPTS * 16, **options)
    swept = nl.load(swept.save(tmp_path / "sweep.safetensors"))
    table = swept.table.pivot(index="scale", columns="vectors")
    steered, control = (table["effect"][x].dropna() for x in ("steering", "random"))
    assert steered[1] - steered[-1] > 3 * abs(control[1] - control[-1])
    assert steered[-1] < table["effect"]["none"][0] < steered[1]
    np.testing.assert_allclose(table["kl"]["random"], table["kl"]["steering"], rtol=0.07)
    assert "judge's mean score" in swept.summary() and "<b>" not in swept.plot().to_json()


def test_without_a_judge_the_measures_are_those_of_plain_passes(plain, model, found):
    def likelihood(given, written):
        return log_chances(plain, given + written)[len(given) - 1 : -1][
            range(len(written)), written
        ]

    def gap():
        means = [[likelihood(x.given, x.written).mean() for x in pair] for pair in found.held_out]
        return -np.diff(means).mean()

    swept = nl.sweep(model, found, PROMPTS[:1], scales=3, max_new_tokens=8, top_k=1)
    row = swept.table.set_index("vectors").loc["steering"]
    given = with_bos(PROMPTS[0])
    with found.steering.scaled(3).apply(plain):
        steered, start = gap(), torch.tensor([given], device=plain.device)
        written = plain.generate(start, max_new_tokens=8)[0, len(given) :].tolist()
    assert row.effect == pytest.approx(steered - gap(), abs=1e-4) and row.effect > 0
    assert row.perplexity == pytest.approx(float((-likelihood(given, written).mean()).exp()), 1e-3)
    assert row.repetition == pytest.approx(1 - len(set(pairwise(written))) / 7) and row.repetition
    assert "held-out likelihood gap" in swept.summary()
    assert "±" in swept.summary()
    bare = nl.sweep(model, found.steering, PROMPTS[:1], scales=1, max_new_tokens=1)
    assert "give a judge" in bare.summary() and len(bare.plot().data) == 5


def test_the_slider_rewrites_the_texts_at_its_scale(model, found):
    slider, shown = found.explore(model, PROMPTS[:1], max_new_tokens=6).children
    before, slider.value = shown.value, -2
    (text,) = found.generate(model, PROMPTS[:1], scale=-2, max_new_tokens=6)
    assert shown.value != before and escape(text) in shown.value


def test_of_a_chat_only_the_reply_counts_and_special_tokens_in_it_stay_text(chat_model):
    tokenizer, form = chat_model.tokenizer, writing_format(chat_model, None)
    turns = [
        {"role": "user", "content": "a {film} <s>"},
        {"role": "assistant", "content": "fine<s>"},
    ]
    passage = passage_of(chat_model, form, turns)
    expected = tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(passage.given) == expected and passage.given.count(1) == 2
    assert tokenizer.decode(passage.written) == "fine<s>" and 1 not in passage.written
    (asked,) = as_chats(["a {film} <s>"], True, "user")
    assert passage_of(chat_model, form, asked).given == passage.given


def test_chats_may_differ_in_the_request_alone(chat_model):
    toward, away = (
        [[{"role": "user", "content": x}, {"role": "assistant", "content": "the"}] for x in side]
        for side in (GOOD[:3], BAD[:3])
    )
    found = nl.contrast(chat_model, toward, away)
    assert found.steering.origin.format.chat and 1.15 < np.exp(found.kl) <= 1.25


@pytest.mark.parametrize(
    ("toward", "options", "message"),
    [
        ("one text", {}, "list of texts"),
        ([{"role": "user", "content": "a"}], {}, "each chat is a list"),
        ([["a", "b"]], {}, "list of messages"),
        (["same", "same"], {}, "1 distinct"),
        (["fine", ""], {}, "Row 1 of toward"),
        (["fine", None], {}, "row 1"),
        (["a"] * 5001, {}, "over the limit"),
        (BAD, {}, "alike"),
        (GOOD, {"max_perplexity": 1}, "out of range"),
        (GOOD, {"chat": True}, "no chat template"),
        (GOOD, {"prompts": []}, "no prompts"),
        (GOOD, {"prompts": [" the" * 630]}, "do not fit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, toward, options, message):
    with pytest.raises(nl.NoirLensError, match=message):
        nl.contrast(model, toward, BAD, **options)


def test_a_sweep_refuses_what_it_cannot_measure(model, found):
    for steering, options, message in (
        (found, {"scales": [0]}, "no scale"),
        (found, {"scales": [np.nan]}, "finite"),
        (found, {"judge": lambda texts: [1]}, "one finite number"),
        (replace(found.steering, positions="answer"), {}, "no generated token"),
    ):
        with pytest.raises(nl.NoirLensError, match=message):
            nl.sweep(model, steering, PROMPTS, max_new_tokens=2, **options)
    with pytest.raises(nl.NoirLensError, match="another shape"):
        generate(tiny.model(), found, PROMPTS)
