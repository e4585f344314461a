import gc
import hashlib
import json
import logging
import os
import random
import re
import socket
import subprocess
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers as hf
from huggingface_hub import errors
from transformer_lens.utilities import devices

import noir_lens as nl
from noir_lens.model import memory

TOKENS = torch.arange(5, 25)[None]
USUAL_CLASS = "HookedTransformer" if tiny.HookedTransformer else "TransformerBridge"


def save(folder, architecture="llama", seed=0, **settings):
    model = tiny.huggingface(architecture, seed, **settings)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def save_other(folder, config_class, **settings):
    """A model of a family that `tiny` need not have."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "vocab_size": len(tiny.tokenizer())}
    config = config_class(**sizes | settings, bos_token_id=1, eos_token_id=0, pad_token_id=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


def add_weights(folder, weights):
    file = folder / "model.safetensors"
    held = {name: weight.clone() for name, weight in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(held | weights, file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def refusal(name, **options):
    with pytest.raises(nl.NoirLensError) as caught:
        nl.load_model(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts tiny models in an empty hub cache, with the hub offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def put(name, architecture, revision="main", seed=0):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(revision.encode()).hexdigest()
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        # HookedTransformer reads n_ctx, which only older configs have.
        return save(repository / "snapshots" / commit, architecture, seed, n_ctx=640)

    return put


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_a_folder_gives_the_logits_of_the_model_that_was_saved(tmp_path, architecture):
    original = save(tmp_path, architecture)
    model = nl.load_model(tmp_path, device="cpu")
    assert not model.training
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("alias", "name", "architecture"),
    [
        ("gpt2", "gpt2", "gpt2"),
        ("GPT2-small", "gpt2", "gpt2"),
        ("pythia-160m", "EleutherAI/pythia-160m", "neox"),
    ],
)
def test_transformer_lens_names_give_its_usual_class(publish, alias, name, architecture):
    original = publish(name, architecture)
    model = nl.load_model(alias, device="cpu")
    assert type(model).__name__ == USUAL_CLASS
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_revision_is_loaded_and_can_be_loaded_again_by_the_name_it_gets(publish):
    publish("EleutherAI/pythia-70m", "neox")
    early = publish("EleutherAI/pythia-70m", "neox", "step1", seed=1)
    model = nl.load_model("EleutherAI/pythia-70m", revision="step1", device="cpu")
    for one in (model, nl.load_model(model.cfg.model_name, device="cpu")):
        torch.testing.assert_close(one(TOKENS), early(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_steering_finds_its_folder_again_from_anywhere(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    model, task = nl.load_model("model"), tiny.task(12)
    steering = nl.discover(model, task, method="relay").steering
    monkeypatch.chdir("/")
    again = nl.evaluate(nl.load_model(steering.origin.model), task, steering)
    np.testing.assert_allclose(again.logits, nl.evaluate(model, task, steering).logits)


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_half_precision_matches_hugging_face_in_that_precision(folder, dtype):
    plain = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager"
    )
    logits = nl.load_model(folder, dtype=dtype, device="cpu")(TOKENS)
    assert logits.dtype == plain.dtype != torch.float32
    torch.testing.assert_close(logits, plain(TOKENS).logits, atol=0.05, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cohere_has_the_checkpoints_logits_or_is_refused(tmp_path, dtype):
    original = save_other(tmp_path, hf.CohereConfig, initializer_range=0.15)
    if tiny.HookedTransformer:  # the bridge of 3.9 rotates the wrong pairs
        assert "logits differ from Hugging Face's" in refusal(tmp_path, dtype=dtype, device="cpu")
    else:
        logits = nl.load_model(tmp_path, dtype=dtype, device="cpu")(TOKENS).float()
        torch.testing.assert_close(logits, original(TOKENS).logits, atol=0.02, rtol=0)


def test_a_bridge_that_changes_the_model_by_a_thousandth_is_refused(folder, monkeypatch):
    boot = tiny.TransformerBridge.boot_transformers

    def careless_boot(name, hf_model, **options):
        hf_model.lm_head.weight.data *= 1.001
        return boot(name, hf_model=hf_model, **options)

    monkeypatch.setattr(tiny.TransformerBridge, "boot_transformers", careless_boot)
    assert "differ from Hugging Face's by 0.1%" in refusal(folder, device="cpu")


@pytest.mark.skipif(not tiny.HookedTransformer, reason="there is only the bridge")
def test_the_bridge_stands_in_for_a_wrong_hooked_transformer(publish, monkeypatch, caplog):
    from transformer_lens import loading_from_pretrained as known

    original, convert = publish("gpt2", "gpt2"), known.convert_gpt2_weights
    lost = {"blocks.1.attn.b_O": torch.zeros(32)}
    monkeypatch.setattr(known, "convert_gpt2_weights", lambda *args: convert(*args) | lost)
    model = nl.load_model("gpt2", device="cpu")
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, atol=1e-4, rtol=0)
    assert "as a TransformerBridge, not a HookedTransformer: its logits differ" in caplog.text


def test_a_model_whose_logits_are_not_numbers_is_refused(folder):
    add_weights(folder, {"model.norm.weight": torch.full((32,), torch.nan)})
    assert "not finite" in refusal(folder)


@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.o_proj.bias", "model.layers.3.mlp.up_proj.weight"]
)
def test_a_weight_that_the_model_would_drop_is_refused_by_name(folder, name):
    add_weights(folder, {name: torch.ones(32)})
    assert name in refusal(folder)


def test_masks_tables_and_heads_for_other_jobs_are_dropped_without_a_word(tmp_path, capfd):
    original = save(tmp_path, num_nextn_predict_layers=1, tie_word_embeddings=True)
    names = ["model.layers.0.attn.bias", "model.layers.0.attention.masked_bias", "mtp.fc.weight"]
    names += ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.3.eh_proj.weight"]
    tied = {"lm_head.weight": original.lm_head.weight.detach().clone()}
    add_weights(tmp_path, {name: torch.ones(4) for name in names} | tied)
    capfd.readouterr()
    model = nl.load_model(tmp_path, device="cpu")
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(model(TOKENS), original(TOKENS).logits, atol=1e-4, rtol=0)


def test_an_unembedding_of_its_own_is_kept_though_the_config_says_tied(tmp_path):
    original = save(tmp_path, tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    logits = nl.load_model(tmp_path, device="cpu")(TOKENS)
    torch.testing.assert_close(logits, original(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("config_class", [hf.GPT2Config, hf.GPTNeoXConfig, hf.Phi3Config])
def test_a_4_bit_model_with_fused_projections_is_steered(tmp_path, config_class):
    save_other(tmp_path, config_class, initializer_range=0.15)
    model, task = nl.load_model(tmp_path, load_in_4bit=True, device="cpu"), tiny.task(12)
    assert any(weight.dtype == torch.uint8 for weight in model.original_model.parameters())
    for method in ("deep-noir", "relay"):
        steering = nl.discover(model, task, method=method).steering
        with steering.apply(model):
            expected = tiny.label_logits(model, task)
        np.testing.assert_allclose(nl.evaluate(model, task, steering).logits, expected, atol=0.1)


def test_a_checkpoint_whose_fused_projections_are_already_packed_is_refused(tmp_path):
    save_other(tmp_path / "whole", hf.GPTNeoXConfig)
    settings = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)}
    packed = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "whole", device_map="cpu", **settings
    )
    packed.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert "use unquantised weights" in refusal(tmp_path, device="cpu")


@pytest.mark.parametrize("method", ["deep-noir", "relay"])
@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
def test_a_4_bit_model_completes_a_method_and_takes_its_steering(tmp_path, method, caplog):
    save(tmp_path, hidden_size=64, intermediate_size=64)
    model = nl.load_model(tmp_path, load_in_4bit=True, device="cpu")
    assert any(weight.dtype == torch.uint8 for weight in model.original_model.parameters())
    train, held_out = tiny.task(40).split(24)
    found = nl.discover(model, train, method=method)
    assert found.helps
    settings = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    plain = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, device_map="cpu"
    )
    with found.steering.apply(plain), torch.no_grad():
        rows = [plain(torch.tensor([tokens])).logits[0, -1] for tokens in held_out.tokens(model)]
    expected = torch.stack(rows)[:, found.steering.label_ids(model.tokenizer)]
    np.testing.assert_allclose(nl.evaluate(model, held_out, found).logits, expected, atol=0.1)
    assert "Using full passes" not in caplog.text


def process_state():
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    logs = logging.root.manager.disable, logging.root.level, list(logging.root.handlers)
    return generators, logs, dict(os.environ), gc.isenabled(), torch.load, sys.stdout


@pytest.mark.parametrize("name", ["gpt2", "someone/gpt2"])
def test_loading_prints_nothing_and_leaves_the_process_alone_throughout(publish, capfd, name):
    publish(name, "gpt2")
    capfd.readouterr()
    before, filters, same = process_state(), list(warnings.filters), []
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: same.append(process_state() == before)
    ):
        nl.load_model(name, device="cpu")
    refusal("missing")
    assert set(same) == {True}
    assert (process_state(), warnings.filters) == (before, filters)
    assert capfd.readouterr() == ("", "")


def test_the_libraries_warnings_reach_the_user(folder, monkeypatch, caplog):
    boot = tiny.TransformerBridge.boot_transformers

    def boot_on_a_mac(*args, **options):
        devices.warn_if_mps("mps")
        logging.getLogger("transformer_lens").warning("Something is amiss.")
        return boot(*args, **options)

    monkeypatch.setattr(devices, "_mps_warned", False)
    monkeypatch.setattr(tiny.TransformerBridge, "boot_transformers", boot_on_a_mac)
    with pytest.warns(UserWarning, match="MPS"):
        nl.load_model(folder)
    assert "Something is amiss." in caplog.text


FIRST_LOAD = """
import csv, gc, importlib, logging, os, pkgutil, sys, warnings
# What these libraries do to the process when anyone imports them is their own affair.
import datasets, pandas, sklearn.linear_model, torch, transformer_lens.model_bridge

def state():
    logs = logging.root.manager.disable, logging.root.level, list(logging.root.handlers)
    blanket = [f for f in warnings.filters if not (f[1] or f[3]) and f[2].__module__ == "builtins"]
    threads = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()
    return dict(os.environ), logs, blanket, threads, csv.field_size_limit(), gc.get_threshold()

before = state()
import noir_lens as nl
for module in pkgutil.walk_packages(nl.__path__, "noir_lens."):
    importlib.import_module(module.name)
for name in sys.argv[1:]:
    nl.load_model(name)
assert state() == before
"""


@pytest.mark.slow
def test_importing_every_module_and_a_first_load_leave_the_process_as_it_was(publish, folder):
    publish("gpt2", "gpt2")
    publish("EleutherAI/pythia-70m", "neox")
    hub = {"HF_HUB_CACHE": str(folder.parent), "HF_HUB_OFFLINE": "1"}
    inherited = {name: value for name, value in os.environ.items() if "CACHE_CAP" not in name}
    command = [sys.executable, "-c", FIRST_LOAD, folder, "gpt2", "pythia-70m"]
    done = subprocess.run(command, env=inherited | hub, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError, "accept its terms"),
        (errors.RepositoryNotFoundError, "no folder or public model"),
        (errors.RevisionNotFoundError, "no such revision"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(publish, monkeypatch, error, advice):
    download = Mock(side_effect=error("refused", response=Mock(headers={})))
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)
    assert advice in refusal("someone/gated-model")


def test_an_unreachable_hub_is_named_as_the_cause(publish):
    assert "cannot be reached" in refusal("someone/model")


@pytest.mark.parametrize(
    "config", [hf.BertConfig(architectures=["BertForMaskedLM"]), hf.BertConfig(), hf.T5Config()]
)
def test_encoders_are_refused(tmp_path, config):
    config.save_pretrained(tmp_path)
    assert "not a decoder-only" in refusal(tmp_path)


@pytest.mark.parametrize("route", ["alone", "named in the index", "named in the config"])
def test_pickled_weights_are_never_opened(folder, monkeypatch, route):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    name = "pytorch_model.bin" if route == "alone" else "adapter_model.bin"
    torch.save(weights, folder / name)
    (folder / "model.safetensors").unlink()
    if route == "named in the index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if route == "named in the config":
        edit_json(folder / "config.json", transformers_weights=name)
    monkeypatch.setattr(torch, "load", unpickle := Mock(return_value=weights))
    assert "safetensors" in refusal(folder)
    unpickle.assert_not_called()


def test_a_pickled_hub_model_is_refused_with_no_request_to_convert_it(folder, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            file = folder / self.path.rpartition("/")[2]
            body = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "" if body else "EntryNotFound")
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    def resolve(host, *args, lookup=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return lookup(host, *args, **options)

    convert = Mock(return_value=(None, "main", False))
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", convert)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(folder / "c")}
        settings["HF_HUB_ETAG_TIMEOUT"] = 1_500_000_000  # as behind some proxies
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HUGGINGFACE_CO_URL_TEMPLATE": files}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for client in (huggingface_hub.hf_api.api, hf.utils.hub.hf_api()):
            monkeypatch.setattr(client, "endpoint", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            assert "pickled ones are never opened" in refusal("someone/pickled")
        finally:
            server.shutdown()
    assert any(path.endswith("/model.safetensors") for path in requests)
    assert not [path for path in requests if re.search(r"discussions|refs.*pr|\.bin", path)]
    convert.assert_not_called()


def test_a_models_own_code_runs_only_when_asked(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig): pass\n"
    )
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    nl.load_model(folder)  # the library's own Llama will do
    edit_json(folder / "config.json", model_type="own")
    assert "trust_remote_code" in refusal(folder)
    assert not ran.exists()

    (folder / "model.py").write_text(
        "from transformers import LlamaForCausalLM as Base\nfrom .own import Config\n"
        "class LlamaForCausalLM(Base): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "model.LlamaForCausalLM"}
    edit_json(folder / "config.json", auto_map=classes)
    nl.load_model(folder, trust_remote_code=True)
    assert ran.exists()


def _cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


DAMAGE = {
    "no config": (lambda f: (f / "config.json").unlink(), "config.json"),
    "half a config": (lambda f: _cut(f / "config.json"), "save the model there again"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "safetensors"),
    "half the weights": (lambda f: _cut(f / "model.safetensors"), "safetensors"),
    "a layer short": (lambda f: edit_json(f / "config.json", num_hidden_layers=4), "layers.3"),
    "other sizes": (lambda f: edit_json(f / "config.json", intermediate_size=8), "mlp"),
    "an adapter": (lambda f: (f / "adapter_config.json").write_text("{}"), "merge the adapter"),
    "no tokenizer": (lambda f: [t.unlink() for t in f.glob("tokenizer*")], "the tokenizer"),
    "half a tokenizer": (lambda f: _cut(f / "tokenizer.json"), "the tokenizer"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("architecture", ["llama", "neox"])
def test_a_damaged_folder_is_refused_with_the_damage_named(tmp_path, architecture, kind):
    damage, named = DAMAGE[kind]
    save(tmp_path, architecture)
    damage(tmp_path)
    assert named in refusal(tmp_path).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "gpu"}, "'gpu'"),
        ({"dtype": torch.int8}, "bfloat16"),
        ({"revision": "a"}, "no r"),
    ],
)
def test_a_wrong_option_is_refused(folder, options, named):
    assert named in refusal(folder, **options)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(folder, monkeypatch):
    size = 4 * tiny.huggingface("llama").num_parameters()
    monkeypatch.setattr(memory, "_free_in_container", lambda: 0.9 * size)
    nl.load_model(folder, dtype="bfloat16", device="cpu")
    (folder / "model.safetensors").unlink()
    assert "use dtype bfloat16 or 4-bit" in refusal(folder, device="cpu")


def test_4_bit_weights_are_not_recommended_where_they_would_not_fit(folder, monkeypatch):
    monkeypatch.setattr(memory, "_free_in_container", lambda: 1000)
    assert refusal(folder, device="cpu").endswith("; use a smaller model.")


def test_a_model_that_fits_only_twice_is_not_copied(publish, monkeypatch):
    size = 4 * publish("gpt2", "gpt2").num_parameters()
    monkeypatch.setattr(memory, "_free_in_container", lambda: 2.2 * size)
    assert type(nl.load_model("gpt2", device="cpu")).__name__ == "TransformerBridge"


PEAK = r"""
import pathlib, re, sys, torch, transformer_lens.model_bridge, noir_lens.model.loading as loading

def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\s+(\d+)", status)[1])

checkpoint = loading.Checkpoint.find("gpt2", revision=None, trust_remote_code=False)
budget, before = checkpoint.hooked_bytes(getattr(torch, sys.argv[1])), resident("VmRSS")
model = loading.load_model("gpt2", device="cpu", dtype=sys.argv[1])
assert type(model).__name__ == "HookedTransformer"
assert 0.6 * budget < resident("VmHWM") - before < budget
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not tiny.HookedTransformer, reason="needs both")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loading_a_hooked_transformer_peaks_within_its_budget(dtype):
    subprocess.run([sys.executable, "-c", PEAK, dtype], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_models_give_hugging_faces_logits(name):
    plain = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = hf.AutoTokenizer.from_pretrained(name)("The plot was dull, but", return_tensors="pt")
    with torch.no_grad():
        ours, theirs = nl.load_model(name, device="cpu")(tokens.input_ids), plain(**tokens).logits
    assert (ours - theirs).abs().max() < 3e-5 * theirs.abs().max()
