import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPConnection

import gguf
import numpy as np
import pytest
import tiny
import torch
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.steering.constant import constant_steering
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


@pytest.mark.slow
@pytest.mark.skipif("SMOLLM2_GGUF" not in os.environ, reason="see docs/deployment.md")
def test_llama_cpp_moves_the_margins_as_we_do(tmp_path):
    model = nl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    train, rest = nl.load_task("sentiment").split(20)
    held_out = rest.balanced(20)
    found = nl.discover(model, train, positions="all", top_layers=2, head_counts=(2,)).steering
    at_both_ends = replace(found, vectors={2: found.vector / 20, 30: found.vector * 2})
    first, second = found.label_ids(model.tokenizer)
    unsteered = np.diff(nl.evaluate(model, held_out).logits)[:, 0]
    for steering in (found, at_both_ends):
        ours = np.diff(nl.evaluate(model, held_out, steering).logits)[:, 0]
        vector = export_gguf(steering, tmp_path / "vector.gguf")
        with llama_server("-m", os.environ["SMOLLM2_GGUF"], "--control-vector", vector) as ask:
            theirs = np.array([x[second] - x[first] for x in map(ask, held_out.tokens(model))])
        shifts = [(margins - unsteered).mean() for margins in (ours, theirs)]
        print(list(steering.vectors), "shifts", *shifts, "gap", np.abs(ours - theirs).max())
        assert abs(shifts[0]) > 0.1
        np.testing.assert_allclose(theirs, ours, atol=1e-3)
