import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.steering.constant import constant_steering

TRAIN, HELD_OUT = tiny.task(30).split(24)


@functools.cache
def fitted(architecture):
    """A bridge, and a steering of each kind for it."""
    model = tiny.model(f"bridge-{architecture}")
    recording = nl.record(model, TRAIN)
    first, second = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    return model, {
        "relay": nl.discover(model, TRAIN, method="relay", recording=recording).steering,
        "answer": constant_steering(recording, {1: first, 3: second}),
        "all": constant_steering(recording, {2: first}, "all"),
    }


def padded(prompts, side):
    return tiny.tokenizer().pad({"input_ids": prompts}, padding_side=side, return_tensors="pt")


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_padded_batches_get_the_logits_that_transformer_lens_gives(architecture):
    model, steerings = fitted(architecture)
    plain, tokenizer = tiny.huggingface(architecture), tiny.tokenizer()
    plain.set_attn_implementation("sdpa" if architecture != "gemma2" else "eager")
    unsteered = nl.evaluate(model, HELD_OUT).logits
    for steering in steerings.values():
        expected = nl.evaluate(model, HELD_OUT, steering).logits
        assert np.abs(expected - unsteered).max() > 0.02
        for side in ("left", "right"):
            batch = padded(steering.tokens(tokenizer, HELD_OUT.texts), side)
            positions = (batch.attention_mask.cumsum(-1) - 1).clamp(min=0)
            with steering.apply(plain), torch.no_grad():
                logits = plain(**batch, position_ids=positions).logits
            last = (batch.attention_mask * torch.arange(logits.shape[1])).argmax(-1)
            answers = logits[range(len(last)), last][:, steering.label_ids(tokenizer)]
            np.testing.assert_allclose(answers, expected, atol=1e-3)


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_generate_edits_what_a_single_call_does_with_or_without_the_cache(architecture):
    model, steerings = fitted(architecture)
    plain, prompts = tiny.huggingface(architecture), HELD_OUT[:2].tokens(model)
    assert len(prompts[0]) != len(prompts[1])
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    for steering in steerings.values():
        with steering.apply(plain):
            batch = padded(prompts, "left")
            runs = [plain.generate(**batch, use_cache=on, **options) for on in (True, False)]
        for row, prompt in enumerate(prompts):
            whole = torch.tensor([prompt + runs[0].sequences[row, -3:-1].tolist()])
            with steering.apply(model, answer_positions=len(prompt) - 1), torch.no_grad():
                expected = model(whole)[0, -3:]
            for run in runs:
                logits = torch.stack(run.logits)[:, row]
                torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_the_model_is_as_it_was_after_an_error():
    plain, tokens = tiny.huggingface("gpt2"), torch.arange(5, 15)[None]
    before, attributes = plain(tokens).logits, set(vars(plain))
    with pytest.raises(KeyboardInterrupt), fitted("gpt2")[1]["relay"].apply(plain):
        assert not torch.allclose(plain(tokens).logits, before)
        raise KeyboardInterrupt
    assert torch.equal(plain(tokens).logits, before)
    assert set(vars(plain)) == attributes
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in plain.modules())


def test_a_block_that_is_given_its_stream_by_keyword_is_steered_too():
    plain, tokens = tiny.huggingface("llama"), torch.arange(5, 15)[None]
    steering = fitted("llama")[1]["all"]
    with steering.apply(plain):
        expected = plain(tokens).logits
    plain.model.layers[2].register_forward_pre_hook(
        lambda _, args, kwargs: ((), kwargs | {"hidden_states": args[0]}), with_kwargs=True
    )
    with steering.apply(plain):
        assert torch.equal(plain(tokens).logits, expected)


def test_a_mask_that_hides_the_padding_is_refused():
    plain = tiny.huggingface("llama")
    with fitted("llama")[1]["answer"].apply(plain), pytest.raises(nl.NoirLensError, match="mask"):
        plain(torch.arange(4)[None], attention_mask=torch.zeros(1, 1, 4, 4))


DEPLOYED = """
import json, sys, torch, transformers as hf, noir_lens as nl
name, texts, *files = sys.argv[1:]
model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer, answers = hf.AutoTokenizer.from_pretrained(name), []
for steering in (nl.load(file).steering for file in files):
    with steering.apply(model), torch.no_grad():
        prompts = steering.tokens(tokenizer, json.loads(texts))
        rows = [model(torch.tensor([p]), logits_to_keep=1).logits[0, -1] for p in prompts]
    answers.append(torch.stack(rows)[:, steering.label_ids(tokenizer)].tolist())
assert "transformer_lens" not in sys.modules
print(json.dumps(answers))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_saved_steerings_answer_the_same_in_a_process_without_transformer_lens(name, tmp_path):
    model = nl.load_model(name, device="cpu")
    train, rest = nl.load_task("sentiment").split(50)
    held_out, recording = rest.balanced(20), nl.record(model, train)
    found = [
        nl.discover(model, train, method=m, recording=recording) for m in ("deep-noir", "relay")
    ]
    files = [one.save(tmp_path / f"{one.method}.safetensors") for one in found]
    command = [sys.executable, "-c", DEPLOYED, name, json.dumps(held_out.texts), *files]
    answers = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for one, logits in zip(found, np.array(answers), strict=True):
        expected = nl.evaluate(model, held_out, one)
        assert one.helps
        np.testing.assert_allclose(logits, expected.logits, atol=2e-3)
        assert [train.classes[i] for i in logits.argmax(-1)] == expected.predictions
