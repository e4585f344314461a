import numpy as np
import pytest
import tiny
import torch
import transformers as hf

import noir_lens as nl
from noir_lens.model import as_steerable
from noir_lens.model.notes import _condensed, notes_on
from noir_lens.model.signature import signature_of
from noir_lens.steering.constant import constant_steering

LABELS = (301, 340)
needs_hooked = pytest.mark.skipif(not tiny.HookedTransformer, reason="gone from TransformerLens 4")


def signature(model):
    return signature_of(as_steerable(model), LABELS)


def accepts(ours, theirs):
    """Whether a constant steering, and whether a relay, may go from one model to the other."""
    a, b = signature(ours), signature(theirs)
    assert a.same_weights(b) == b.same_weights(a)
    return a.same_weights(b), a.same_weights(b) and a.same_heads(b)


def fine_tuned(model, size, parts):
    """With a rank-1 change, of this share of their size, to the weights so named."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(parts):
            left, right = (
                torch.randn(n, generator=generator) for n in (len(weight), weight[0].numel())
            )
            weight.data += size * weight.data.std() * left.outer(right).view_as(weight)
    return model


def hooked_copy(plain, **processing):
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

    model = tiny.model("hooked-gpt2", d_mlp=128)
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    weights = convert_gpt2_weights(plain, model.cfg) | {"unembed.b_U": model.unembed.b_U * 0}
    with torch.no_grad():
        model.load_and_process_state_dict(weights, **dict.fromkeys(steps, False) | processing)
    return model


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_the_same_weights_are_accepted_in_any_precision_and_another_seed_is_not(architecture):
    bridge = tiny.model(f"bridge-{architecture}")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert accepts(bridge, tiny.huggingface(architecture).to(dtype)) == (True, True)
    assert accepts(bridge, tiny.huggingface(architecture, seed=1)) == (False, False)


@needs_hooked
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hooked_transformer_is_taken_for_the_model_it_was_copied_from(dtype):
    assert accepts(hooked_copy(tiny.huggingface()), tiny.huggingface().to(dtype)) == (True, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parts", [("q_proj.weight", "v_proj.weight"), ("2.mlp.up_proj.weight",)])
def test_a_light_fine_tune_is_refused_in_any_precision(parts, dtype):
    tuned = fine_tuned(tiny.huggingface("llama"), 0.002, parts).to(dtype)
    assert accepts(tiny.huggingface("llama"), tuned) == (False, False)


@pytest.mark.parametrize("parts", [("bias",), ("wte.weight",)])
def test_a_fine_tune_that_leaves_the_blocks_matrices_alone_is_refused(parts):
    assert accepts(tiny.huggingface(), fine_tuned(tiny.huggingface(), 0.2, parts)) == (False, False)


def test_another_shape_is_refused():
    assert not signature(tiny.huggingface()).same_weights(signature(tiny.huggingface(n_layer=2)))


@needs_hooked
def test_processed_weights_keep_a_vectors_answers_and_refuse_a_relay():
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    processed = hooked_copy(tiny.huggingface(), **dict.fromkeys(steps, True))
    unprocessed, (train, held_out) = hooked_copy(tiny.huggingface()), tiny.task(30).split(20)
    vector = constant_steering(nl.record(processed, train), {1: torch.linspace(-1, 2, 32)})
    margins = [np.diff(nl.evaluate(m, held_out, vector).logits) for m in (processed, unprocessed)]
    np.testing.assert_allclose(*margins, atol=1e-4)
    with pytest.raises(nl.NoirLensError, match="processed"):
        nl.evaluate(unprocessed, held_out, nl.discover(processed, train, method="relay"))


def test_the_users_hooks_dropout_and_autocast_do_not_show_in_a_signature():
    model = tiny.huggingface().train()
    model.transformer.h[0].mlp.register_forward_hook(lambda _module, _args, output: output * 0)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(signature(model).logits, signature(tiny.huggingface()).logits)


CHANGES = {
    "in place": lambda model: model.blocks[1].attn.W_O.detach()[1, 2, 3].add_(1),
    "through .data": lambda model: model.blocks[1].mlp.W_out.data.mul_(1.01),
    "one head": lambda model: model.blocks[1].attn.W_O.data[1].zero_(),
    "one label": lambda model: model.W_U.data[:, LABELS[0]].mul_(1.1),
    "one embedding": lambda model: model.W_E.data[17].neg_(),
    "one value": lambda model: min(model.parameters(), key=torch.numel).data.view(-1)[5].add_(1e-6),
    "two rows swapped": lambda model: model.W_E.data[5:7].copy_(model.W_E.data[5:7].flip(0)),
    "to another dtype": lambda model: model.to(torch.float64),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_notes_last_until_the_weights_change(name, change):
    model = tiny.model(name)
    notes_on(as_steerable(model))["fact"] = 1
    model(torch.arange(5)[None])
    assert notes_on(as_steerable(model)) == {"fact": 1}
    CHANGES[change](model)
    assert notes_on(as_steerable(model)) == {}


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_a_recording_and_a_steering_are_refused_once_a_head_is_zeroed_through_data(name):
    model, task = tiny.model(name), tiny.task(8)
    recording = nl.record(model, task)
    steering = constant_steering(recording, {1: torch.ones(32)})
    nl.evaluate(model, task, steering)
    CHANGES["one head"](model)
    with pytest.raises(nl.NoirLensError, match="record again"):
        nl.chronometry(model, task, recording=recording)
    with pytest.raises(nl.NoirLensError, match="other weights"):
        nl.evaluate(model, task, steering)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_steering_refuses_another_unembedding_of_a_label(dtype, tmp_path):
    untied, task = {"tie_word_embeddings": False}, tiny.task(8)
    model, plain = tiny.model(**untied), tiny.huggingface(**untied).to(dtype)
    constant_steering(nl.record(model, task), {1: torch.ones(32)}).save(tmp_path / "s.safetensors")
    steering = nl.load(tmp_path / "s.safetensors")
    for label in task.tokenized(model).objective.candidates:
        steering.check_fits(as_steerable(plain))
        before = (row := plain.lm_head.weight.data[label]).clone()
        row *= 1.01
        with pytest.raises(nl.NoirLensError, match="other weights"), steering.apply(plain):
            pass
        row.copy_(before)


def test_the_sums_taken_on_an_accelerator_change_when_values_change_or_move():
    values = torch.randn(5 * 2042 + 3, generator=torch.Generator().manual_seed(0))
    rows_swapped = torch.cat([values[2042:4084], values[:2042], values[4084:]])
    last_changed = torch.cat([values[:-1], values[:1]])
    versions = [values, -values, values.roll(2), rows_swapped, last_changed, values[1:], values[:3]]
    sums = {tuple(_condensed(x.view(torch.uint8)).tolist()) for x in versions}
    assert len(sums) == len(versions)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_models_are_told_from_their_fine_tunes(name):
    model, load = nl.load_model(name, device="cpu"), hf.AutoModelForCausalLM.from_pretrained
    assert accepts(model, plain := load(name, dtype=torch.float32)) == (True, True)
    assert accepts(model, load(name, dtype=torch.bfloat16))[0]
    parts = ("c_attn.weight", "query_key_value.weight", "q_proj.weight", "v_proj.weight")
    assert accepts(model, fine_tuned(plain, 0.002, parts)) == (False, False)
