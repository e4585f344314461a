import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import gguf
import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.steering.constant import constant_steering
from noir_lens.steering.evaluation import evaluate_each
from noir_lens.steering.export import export_gguf

TRAIN, HELD_OUT = tiny.task(30).split(24)
FIRST, SECOND = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    return tiny.model("bridge-llama")


@pytest.fixture(scope="module")
def recording(model):
    return nl.record(model, TRAIN, positions="all")


@pytest.mark.parametrize("vectors", [{2: FIRST}, {3: FIRST}, {3: FIRST, 2: SECOND}])
def test_the_file_read_by_llama_cpps_rule_steers_as_we_do(model, recording, tmp_path, vectors):
    steering, plain = constant_steering(recording, vectors, "all"), tiny.huggingface("llama")
    for tensor in gguf.GGUFReader(export_gguf(steering, tmp_path / "vector.gguf")).tensors:
        kind, block = tensor.name.split(".")
        assert (kind, tensor.tensor_type.name, list(tensor.shape)) == ("direction", "F32", [32])
        assert int(block) in (1, 2)
        plain.model.layers[int(block)].register_forward_hook(
            lambda _module, _args, output, x=tensor.data: output + torch.tensor(x)
        )
    labels = steering.label_ids(model.tokenizer)
    with torch.no_grad():
        rows = [plain(torch.tensor([t])).logits[0, -1, labels] for t in HELD_OUT.tokens(model)]
    expected = nl.evaluate(model, HELD_OUT, steering).logits
    np.testing.assert_allclose(torch.stack(rows), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda r: nl.discover(r.net.model, TRAIN, method="relay"), "depends on the input"),
        (lambda r: constant_steering(r, {2: FIRST}), "answer position"),
        (lambda r: constant_steering(r, {2: FIRST, 1: SECOND}, "all"), "enters layer 1"),
        (lambda r: constant_steering(r, {}, "all"), "changes nothing"),
    ],
)
def test_what_llama_cpp_cannot_express_is_refused_with_the_reason(
    recording, tmp_path, make, reason
):
    with pytest.raises(nl.NoirLensError, match=reason):
        export_gguf(make(recording), tmp_path / "vector.gguf")
    assert not list(tmp_path.iterdir())


def test_a_missing_gguf_package_names_the_extra(recording, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(nl.NoirLensError, match=r"\[gguf\]"):
        export_gguf(constant_steering(recording, {2: FIRST}, "all"), tmp_path / "vector.gguf")


def test_the_command_writes_the_vector_and_never_over_the_steering(recording, tmp_path):
    saved = str(constant_steering(recording, {3: FIRST}, "all").save(tmp_path / "s.safetensors"))
    refused = CliRunner().invoke(app, ["export", saved, "--gguf", saved])
    assert "would replace" in str(refused.exception)
    done = CliRunner().invoke(app, ["export", saved, "--gguf", f"{tmp_path}/v.gguf", "--json"])
    printed = json.loads(done.stdout)
    (tensor,) = gguf.GGUFReader(printed["files"]["gguf"]).tensors
    assert tensor.name == printed["table"][0]["tensor"] == "direction.2"
    np.testing.assert_array_equal(tensor.data, FIRST)
    assert printed["prompt_format"]["template"] == tiny.TEMPLATE


@contextmanager
def llama_server(*options):
    """Yields a function from a prompt's tokens to the next token's log probabilities."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    exact = ["-t", "1", "-c", "512", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), *exact, *options]

    def ask(tokens):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            body = {"prompt": tokens, "n_predict": 1, "n_probs": 2000, "temperature": 0}
            connection.request("POST", "/completion", json.dumps(body))
            (step,) = json.load(connection.getresponse())["completion_probabilities"]
        return {token["id"]: token["logprob"] for token in step["top_logprobs"]}

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(120):  # until it has loaded the model
                with suppress(ConnectionError, KeyError):
                    ask([1])
                    break
                time.sleep(0.5)
            yield ask
        finally:
            server.terminate()


def write_llama_gguf(name, tokenizer, path):
    """A Llama checkpoint in float32. conda-forge's llama.cpp comes without the converter."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    bpe = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        values = weight.detach()
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, and not halves
            values = (
                values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(key, (".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("llama-server"),
    reason="llama-server is not on the PATH: micromamba install -c conda-forge llama.cpp",
)
def test_llama_cpp_moves_the_margins_as_we_do(tmp_path):
    name, noise = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.Generator().manual_seed(0)
    model, task = nl.load_model(name, device="cpu"), nl.load_task("sentiment").balanced(10)
    vectors = {
        n: size * torch.randn(576, generator=noise) for n, size in {2: 0.2, 17: 1, 30: 6}.items()
    }
    steering = nl.Steering.from_vector(model, vectors)
    without_last = nl.Steering.from_vector(model, {n: vectors[n] for n in (2, 17)})
    scores = evaluate_each(model, task, [steering, without_last, None], in_full=0)
    ours, *others = (np.diff(score.logits)[:, 0] for score in scores)
    first, second = task.tokenized(model).objective.candidates
    weights = write_llama_gguf(name, model.tokenizer, tmp_path / "model.gguf")
    vector = export_gguf(steering, tmp_path / "vector.gguf")
    with llama_server("-m", weights, "--control-vector", vector) as ask:
        theirs = np.array([x[second] - x[first] for x in map(ask, task.tokens(model))])
    shifts = [np.abs(ours - other).mean() for other in others]
    print("shifts", *shifts, "gap", np.abs(ours - theirs).max())
    assert min(shifts) > 0.05
    np.testing.assert_allclose(theirs, ours, atol=1e-3)
