import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.steering import baking
from noir_lens.steering.constant import constant_steering

TASK = tiny.task(8)
VECTORS = dict(enumerate(torch.randn(3, 32, generator=torch.Generator().manual_seed(0)), 1))
TOKENS = torch.tensor([[1, 40, 270, 9, 280, 33]])


def saved(folder, architecture="gpt2", seed=0):
    tiny.huggingface(architecture, seed).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def steering_on(source, vectors=VECTORS, **options):
    return nl.Steering.from_vector(AutoModelForCausalLM.from_pretrained(source, **options), vectors)


def hooked_by_hand(model):
    blocks = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    for layer, vector in VECTORS.items():

        def add(_module, _args, out, v=vector):
            return out + v.to(out) if torch.is_tensor(out) else (out[0] + v, *out[1:])

        blocks[layer - 1].register_forward_hook(add)
    return model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("architecture", ["gpt2", "neox", "llama", "granite", "bloom"])
def test_the_folder_computes_what_hooks_do_and_the_source_stays(architecture, tmp_path):
    source = saved(tmp_path / "source", architecture)
    before = contents(source)
    folder = nl.export_model(steering_on(source), tmp_path / "new/steered")
    ours, plain = (AutoModelForCausalLM.from_pretrained(x) for x in (folder, source))
    assert (ours(TOKENS).logits - plain(TOKENS).logits).abs().max() > 0.1
    torch.testing.assert_close(
        ours(TOKENS).logits, hooked_by_hand(plain)(TOKENS).logits, atol=1e-4, rtol=0
    )
    assert contents(source) == before and list(folder.parent.iterdir()) == [folder]
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    card = (folder / "README.md").read_text()
    assert card.count(".bias` has a vector") == 3 and str(tmp_path) not in card
    assert ("`mlp_bias` is now true" in card) == (architecture in ("llama", "granite"))


def test_the_card_and_the_folder_alone_give_the_evaluated_answers(source, tmp_path):
    model = nl.load_model(source, device="cpu")
    steering = constant_steering(nl.record(model, TASK, positions="all"), VECTORS, "all")
    file, folder = steering.save(tmp_path / "s.safetensors"), tmp_path / "steered"
    done = CliRunner().invoke(app, ["export", str(file), "--model", str(folder), "--json"])
    assert json.loads(done.stdout)["files"] == {"model": str(folder)}
    card = (folder / "README.md").read_text()
    facts, _ = json.JSONDecoder().raw_decode(card[card.index("{") :])
    plain, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))
    prompts = [facts["first_token"] + facts["prompt"].format(text=text) for text in TASK.texts]
    tokens = [tokenizer.encode(x, add_special_tokens=False, return_tensors="pt") for x in prompts]
    logits = [plain(x).logits[0, -1, list(facts["label_ids"].values())].detach() for x in tokens]
    np.testing.assert_allclose(logits, nl.evaluate(model, TASK, steering).logits, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_folder_has_the_dtype_that_was_evaluated(source, tmp_path, dtype):
    folder = nl.export_model(steering_on(source, dtype=dtype), tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(folder)
    assert {weight.dtype for weight in ours.parameters()} == {dtype}
    expected = hooked_by_hand(AutoModelForCausalLM.from_pretrained(source))(TOKENS).logits
    torch.testing.assert_close(ours(TOKENS).logits.float(), expected, atol=0.05, rtol=0)


@pytest.mark.skipif(not tiny.HookedTransformer, reason="TransformerLens 4 has no such class")
def test_a_steering_found_on_processed_weights_is_written_into_the_plain_ones(source, tmp_path):
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

    model = tiny.model("hooked-gpt2", d_mlp=128).cpu()
    weights = convert_gpt2_weights(AutoModelForCausalLM.from_pretrained(source), model.cfg)
    model.load_and_process_state_dict(weights | {"unembed.b_U": torch.zeros(model.cfg.d_vocab)})
    assert model.W_out.mean(-1).abs().max() < 1e-6  # the stream is centred, and the vectors not
    steering = nl.Steering.from_vector(model, VECTORS)
    ours = AutoModelForCausalLM.from_pretrained(nl.export_model(steering, tmp_path, source=source))
    with steering.apply(model):
        expected = model(TOKENS).log_softmax(-1)
    torch.testing.assert_close(ours(TOKENS).logits.log_softmax(-1), expected, atol=1e-4, rtol=0)


def test_a_norm_between_the_bias_and_the_stream_is_refused(tmp_path):
    config = {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = AutoConfig.for_model("opt", **config, vocab_size=400, do_layer_norm_before=False)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    with pytest.raises(nl.NoirLensError, match=r"no exact place.*a norm"):
        nl.export_model(steering_on(tmp_path / "source"), tmp_path / "steered")


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_a_model_without_such_biases_is_refused(architecture, tmp_path):
    source = saved(tmp_path / "source", architecture)
    with pytest.raises(nl.NoirLensError, match=r"no exact place.*down_proj has no bias"):
        nl.export_model(steering_on(source), tmp_path / "steered")
    assert list(tmp_path.iterdir()) == [source]


def test_what_would_be_wrong_or_destroy_files_is_refused(source, tmp_path):
    steering, other = steering_on(source), saved(tmp_path / "other", seed=1)
    before, new = (contents(source), contents(other)), tmp_path / "new"
    for reason, given, folder, options in [
        ("other weights", steering, new, {"source": other}),
        ("not a folder with a config", steering, new, {"source": tmp_path / "gone"}),
        ("in the source", steering, source, {}),
        ("in the source", steering, source / "inside", {}),
        ("not empty", steering, other, {}),
        ("Cannot write", steering, other / "config.json", {}),
        ("answer position", replace(steering, positions="answer"), new, {}),
        ("enters layer 0", steering_on(source, {0: VECTORS[1]}), new, {}),
    ]:
        with pytest.raises(nl.NoirLensError, match=reason):
            nl.export_model(given, folder, **options)
    assert (contents(source), contents(other)) == before and list(tmp_path.iterdir()) == [other]


def test_a_folder_that_does_not_match_the_hooked_model_never_appears(source, tmp_path, monkeypatch):
    monkeypatch.setattr(baking, "_gain", lambda *_: 1.05)
    with pytest.raises(nl.NoirLensError, match="does not match the hooked model"):
        nl.export_model(steering_on(source), tmp_path / "steered")
    assert not list(tmp_path.iterdir())


ELSEWHERE = """
import json, sys, torch
sys.modules["noir_lens"] = sys.modules["transformer_lens"] = None
from transformers import AutoModelForCausalLM
model, (prompts, labels) = AutoModelForCausalLM.from_pretrained(sys.argv[1]), json.load(sys.stdin)
print(json.dumps([model(torch.tensor([x])).logits[0, -1, labels].tolist() for x in prompts]))
"""


@pytest.mark.slow
@pytest.mark.vital
def test_exported_gpt2_gives_the_evaluated_answers_without_noir_lens(gpt2, tmp_path):
    task, noise = nl.load_task("sentiment").balanced(4), torch.Generator().manual_seed(0)
    steering = nl.Steering.from_vector(
        gpt2, {layer: torch.randn(768, generator=noise) for layer in (1, 7, 12)}
    )
    command = [sys.executable, "-c", ELSEWHERE, nl.export_model(steering, tmp_path)]
    question = json.dumps([task.tokens(gpt2), task.tokenized(gpt2).objective.candidates])
    logits = json.loads(subprocess.check_output(command, input=question, text=True))
    np.testing.assert_allclose(logits, nl.evaluate(gpt2, task, steering).logits, atol=2e-3)
