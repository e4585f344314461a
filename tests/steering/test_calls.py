"""However a model is called inside `apply`, each prompt gets what it would get alone."""

import asyncio
import copy
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import tiny
import torch
import transformers as hf

import noir_lens as nl
from noir_lens.steering.constant import constant_steering

KINDS = [*tiny.KINDS, "plain"]
TRAIN = tiny.task(24)
TEXTS = ["the dull film", "a great plot and a very fine cast", "quite a weak story"]
PROMPTS = [tiny.TEMPLATE.format(text=text) for text in TEXTS]
EOS = 0
GREEDY = {"max_new_tokens": 3, "do_sample": False}
WITH_LOGITS = GREEDY | {"min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@functools.cache
def fitted(kind):
    """A model, which the tests share, and two steerings. As on gpt2, pad, BOS and EOS are one."""
    if kind == "plain":
        return tiny.huggingface(bos_token_id=EOS, pad_token_id=None), fitted("bridge")[1]
    model = tiny.model(f"{kind}-gpt2")
    model.tokenizer.bos_token = model.tokenizer.eos_token
    model.cfg.tokenizer_prepends_bos, model.cfg.default_prepend_bos = False, True
    model.tokenizer.backend_tokenizer.post_processor = None
    recording = nl.record(model, TRAIN)
    relay = nl.discover(model, TRAIN, method="relay", recording=recording).steering
    assert relay.strength
    return model, [constant_steering(recording, {1: torch.linspace(-2, 2, 32)}), relay]


def rows_of(prompts=PROMPTS, start=(EOS,), end=()):
    return [[*start, *row, *end] for row in tiny.tokenizer()(prompts)["input_ids"]]


def padded(rows, side):
    batch = tiny.tokenizer().pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
    return batch.input_ids, batch.attention_mask


def logits_of(output):
    output = output[0] if isinstance(output, tuple) else output
    return getattr(output, "logits", output)


def at_answers(output, mask):
    return logits_of(output)[range(len(mask)), (mask * torch.arange(mask.shape[1])).amax(1)]


def alone(model, steering, row, answer=None):
    """The logits of one prompt from its answer position on, which is stated and not found."""
    tokens, answer = torch.tensor([row]), len(row) - 1 if answer is None else answer
    with steering.apply(model, answer_positions=answer) if steering else nullcontext():
        return logits_of(model(tokens, attention_mask=torch.ones_like(tokens)))[0, answer:]


def each_alone(model, steering, rows):
    return torch.cat([alone(model, steering, row) for row in rows])


def assert_generated_as_alone(model, steering, rows, output):
    for row, new, logits in zip(rows, output.sequences, torch.stack(output.logits, 1), strict=True):
        close(logits, alone(model, steering, row + new[-3:-1].tolist(), len(row) - 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("start", "end"), [([EOS], []), ([], []), ([EOS], [EOS]), ([EOS], [EOS, 9])]
)
def test_padded_tokens_need_no_mask(kind, side, start, end):
    model, steerings = fitted(kind)
    rows = rows_of(start=start, end=end)
    tokens, mask = padded(rows, side)
    for steering in steerings:
        expected = each_alone(model, steering, rows)
        with steering.apply(model):
            close(at_answers(model(tokens), mask), expected)
            close(logits_of(model(torch.tensor(rows[:1])))[:, -1], expected[:1])
            if kind == "plain":
                output = model.generate(tokens, **WITH_LOGITS)
            else:
                output = model.generate(
                    tokens, stop_at_eos=False, verbose=False, output_logits=True, **GREEDY
                )
        assert_generated_as_alone(model, steering, rows, output)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_what_to_tokens_returns_is_steered_at_each_prompts_end(kind, side, monkeypatch):
    model, steerings = fitted(kind)
    monkeypatch.setattr(model.tokenizer, "padding_side", side)
    rows = [model.to_tokens(prompt)[0].tolist() for prompt in PROMPTS]
    tokens, mask = model.to_tokens(PROMPTS), padded(rows, side)[1]
    assert rows[0][0] == model.tokenizer.pad_token_id
    for steering in steerings:
        expected = each_alone(model, steering, rows)
        with steering.apply(model):
            for call in (model, model.run_with_cache, model.run_with_hooks):
                close(at_answers(call(tokens), mask), expected)
    hooks, expected = steerings[0].fwd_hooks(), each_alone(model, steerings[0], rows)
    for given in (PROMPTS, tokens) if side == "right" else (PROMPTS,):
        close(at_answers(model.run_with_hooks(given, fwd_hooks=hooks), mask), expected)
    close(
        at_answers(model.run_with_hooks(tokens, fwd_hooks=hooks, attention_mask=mask), mask),
        expected,
    )


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_stream_of_tokens_is_steered_and_leaves_other_calls_alone(kind):
    model, (_, relay) = fitted(kind)
    rows, options = rows_of(), GREEDY | {"stop_at_eos": False, "verbose": False}
    other, tokens = alone(model, relay, rows[0]), padded(rows, "right")[0]
    takes_mask = "attention_mask" in inspect.signature(model.generate_stream).parameters
    with relay.apply(model):
        if kind == "bridge" and not takes_mask:
            with pytest.raises(nl.NoirLensError, match="cannot mask"):
                model.generate_stream(tokens)
            rows, tokens = rows[1:2], tokens[1:2]
        expected = torch.cat([model.generate(torch.tensor([r]), **options)[:, -3:] for r in rows])
        parts = []
        for part in model.generate_stream(tokens, max_tokens_per_yield=1, **options):
            parts.append(part)
            close(model(torch.tensor(rows_of()[:1]))[:, -1], other)
    assert torch.equal(torch.cat(parts, 1)[:, -3:], expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_token_that_only_pads_is_padding_even_in_the_longest_row(side):
    (model, (_, relay)), (row, *_), pad = fitted("plain"), rows_of(), [1, 1, 1]
    tokens = torch.tensor([pad + row if side == "left" else row + pad])
    with relay.apply(model):
        output = model.generate(tokens, pad_token_id=1, **WITH_LOGITS)
    assert_generated_as_alone(model, relay, [row], output)


def test_calls_whose_answer_position_cannot_be_told_are_refused():
    model, (steering, _) = fitted("plain")
    (row,) = rows_of(PROMPTS[:1])
    tokens, cache = torch.tensor([row]), model(torch.tensor([row[:-1]])).past_key_values
    calls = {
        "filled outside": lambda: model(tokens[:, -1:], past_key_values=cache),
        "may not be padding": lambda: model(torch.tensor([[*row, EOS, EOS]])),
        "several prompts": lambda: model(tokens, position_ids=torch.arange(len(row))[None] % 4),
        "Guidance": lambda: model.generate(tokens, guidance_scale=2.0, **GREEDY),
    }
    for message, call in calls.items():
        with steering.apply(model), pytest.raises(nl.NoirLensError, match=message):
            call()


@pytest.mark.parametrize("how", ["wrapper", "inside the wrapper", "in place", "forward"])
def test_a_model_that_was_compiled_and_called_before_is_steered(how):
    model, tokens = tiny.huggingface(), torch.tensor(rows_of()[:1])
    called = torch.compile(model, backend="eager") if "wrapper" in how else model
    if how == "in place":
        model.compile(backend="eager")
    if how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    before = called(tokens, use_cache=False).logits
    for steering in fitted("plain")[1]:
        expected = alone(fitted("plain")[0], steering, tokens[0].tolist())
        with steering.apply(called if how == "wrapper" else model):
            close(called(tokens, use_cache=False).logits[:, -1], expected)
    close(called(tokens, use_cache=False).logits, before)
    assert torch.compile(torch.compiler.is_compiling, backend="eager")()


@pytest.mark.parametrize(
    "option", ["prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_model", "static"]
)
def test_generate_is_steered_however_it_feeds_the_prompt(option):
    model, steerings = fitted("plain")
    rows = rows_of(["the film was the film was the film was the film"])
    options = {option: 5}
    if option == "assistant_model":
        options = {option: tiny.huggingface(seed=1)}
    elif option != "prompt_lookup_num_tokens":
        rows, options = (
            rows_of(),
            {"cache_implementation": option} if option == "static" else options,
        )
    tokens, mask = padded(rows, "left")
    for steering in steerings:
        with steering.apply(model):
            output = model.generate(tokens, attention_mask=mask, **options, **WITH_LOGITS)
        assert_generated_as_alone(model, steering, rows, output)


@pytest.mark.parametrize("side", ["left", "right"])
def test_beams_and_several_sequences_share_their_prompts_answer_position(side):
    model, steerings = fitted("plain")
    rows, backs = rows_of()[:2], [2, 3]
    tokens, mask = padded(rows, side)
    ends = [len(row) if side == "right" else tokens.shape[1] for row in rows]
    options = WITH_LOGITS | {"num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    for steering in steerings:
        with steering.apply(model, answer_positions=np.subtract(ends, backs).tolist()):
            together = model.generate(tokens, attention_mask=mask, **options)
        for i, row in enumerate(rows):
            with steering.apply(model, answer_positions=-backs[i]):
                one = model.generate(torch.tensor([row]), **options)
            close(together.sequences_scores[2 * i : 2 * i + 2], one.sequences_scores)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("each_applies", [False, True])
def test_threads_get_the_answers_that_they_would_get_alone(kind, each_applies):
    model, (constant, relay) = fitted(kind)
    rows, steerings = rows_of(), [relay, constant, relay, relay] if each_applies else [relay] * 4
    expected = [each_alone(model, steering, rows) for steering in steerings]
    meeting = threading.Barrier(4, timeout=60)

    def work(i):
        tokens, mask = padded(rows[i % 2 :], ["left", "right"][i // 2])
        with steerings[i].apply(model) if each_applies else nullcontext():
            meeting.wait()
            outputs = [at_answers(model(tokens), mask) for _ in range(4)]
        for output in outputs:
            close(output, expected[i][i % 2 :])

    with nullcontext() if each_applies else relay.apply(model), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert "generate" not in vars(model)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_threads_predict_side_by_side_and_beside_other_calls(kind):
    model, (constant, relay) = fitted(kind)
    row = rows_of()[0]
    jobs = [
        lambda: nl.predict(model, TEXTS, relay)["p_good"],
        lambda: nl.predict(model, TEXTS[:2], constant)["p_good"],
        lambda: nl.evaluate(model, TRAIN[:4]).logits,
        lambda: alone(model, relay, row).detach(),
    ]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(job) for job in jobs * 3]
        plain = [alone(model, None, row) for _ in range(10)]
    for ours, theirs in zip(running, expected * 3, strict=True):
        np.testing.assert_allclose(ours.result(), theirs, atol=1e-4)
    close(torch.cat(plain), alone(model, None, row).expand(10, -1))


def test_a_thread_that_a_steering_thread_starts_is_steered_unless_that_is_ambiguous():
    model, (constant, relay) = fitted("plain")
    row = rows_of()[0]

    def in_a_thread(steerings):
        def work():
            if not steerings:
                return alone(model, None, row)
            with steerings[0].apply(model):
                return in_a_thread(steerings[1:])

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    close(in_a_thread([relay]), alone(model, relay, row))
    with pytest.raises(nl.NoirLensError, match="Several other threads"):
        in_a_thread([relay, constant])


def test_asyncio_tasks_each_have_their_own_steering():
    (model, steerings), row = fitted("plain"), rows_of()[0]

    async def work(steering):
        with steering.apply(model):
            await asyncio.sleep(0)
            return alone(model, None, row)

    async def both():
        return await asyncio.gather(*map(work, steerings))

    close(asyncio.run(both()), [alone(model, steering, row) for steering in steerings])


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_made_inside_apply_is_an_unsteered_model_of_its_own(kind):
    (model, steerings), row = fitted(kind), rows_of()[0]
    plain = alone(model, None, row)
    with steerings[0].apply(model), steerings[1].apply(model):
        twin = copy.deepcopy(model)
        close(alone(twin, None, row), plain)
    close(alone(twin, None, row), plain)
    close(alone(twin, steerings[1], row), alone(model, steerings[1], row))
    for weight in twin.parameters():
        weight.mul_(2)
    assert not torch.allclose(alone(twin, None, row), plain, atol=0.01)


def test_a_reloaded_steering_is_the_same_steering_on_a_bridge_and_inside_it(tmp_path):
    model, steerings = fitted("bridge")
    for steering in steerings:
        again = nl.load(steering.save(tmp_path / "steering.safetensors"))
        with steering.apply(model):
            for target in (model, model.original_model):
                with pytest.raises(nl.NoirLensError, match="count twice"), again.apply(target):
                    pass
            with pytest.raises(nl.NoirLensError, match="count twice"):
                nl.predict(model, TEXTS, again)
            undone = alone(model, again.scaled(-1), rows_of()[0])
        close(undone, alone(model, None, rows_of()[0]))


def multimodal_gemma():
    text = tiny.huggingface("gemma3")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision = sizes | {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = hf.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    config.architectures = ["Gemma3ForConditionalGeneration"]
    model = hf.Gemma3ForConditionalGeneration(config).eval()
    model.get_decoder().load_state_dict(text.model.state_dict())
    return model


@pytest.mark.parametrize("kind", ["plain", "bridge"])
def test_a_multimodal_model_is_steered_as_its_text_model_is(kind, monkeypatch):
    # Where it finds no processor, TransformerLens runs `pip install torchvision`.
    monkeypatch.setattr(hf.AutoProcessor, "from_pretrained", lambda *_, **__: None)
    text, model, rows = tiny.model("bridge-gemma3"), multimodal_gemma(), rows_of(start=[1])
    model = tiny.bridge_of(model, "multimodal") if kind == "bridge" else model
    steering = nl.discover(model if kind == "bridge" else text, TRAIN, method="relay").steering
    expected = each_alone(text, steering, rows)
    assert not torch.allclose(expected, each_alone(text, None, rows), atol=0.01)
    tokens, mask = padded(rows, "left")
    with steering.apply(model):
        close(at_answers(model(tokens, attention_mask=mask), mask), expected)
        close(at_answers(model(padded(rows, "right")[0]), mask.flip(-1)), expected)
        generate = getattr(model, "original_model", model).generate
        output = generate(tokens, attention_mask=mask, **WITH_LOGITS)
    assert_generated_as_alone(text, steering, rows, output)
