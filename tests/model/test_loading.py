import gc
import hashlib
import json
import logging
import random
import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers as hf
from huggingface_hub import errors

import noir_lens as nl
from noir_lens.model import memory

TOKENS = torch.arange(5, 25)[None]
USUAL_CLASS = "HookedTransformer" if tiny.HookedTransformer else "TransformerBridge"


def save(folder, architecture="llama", seed=0, **settings):
    model = tiny.huggingface(architecture, seed, **settings)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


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


def test_loading_prints_nothing_and_leaves_global_state_alone(publish, capfd):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        logs = logging.root.manager.disable, logging.root.level, list(logging.root.handlers)
        return *generators[:2], generators[2].tolist(), logs, gc.isenabled(), torch.load

    publish("gpt2", "gpt2")
    capfd.readouterr()
    before = state()
    nl.load_model("gpt2")
    refusal("missing")
    assert state() == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_the_first_load_of_a_process_is_as_quiet(folder):
    script = (
        "import logging, sys, noir_lens as nl; nl.load_model(sys.argv[1]);"
        "assert not logging.root.handlers"
    )
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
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


def test_a_model_that_fits_only_once_is_not_copied(publish, monkeypatch):
    size = 4 * publish("gpt2", "gpt2").num_parameters()
    monkeypatch.setattr(memory, "_free_in_container", lambda: 1.5 * size)
    assert type(nl.load_model("gpt2", device="cpu")).__name__ == "TransformerBridge"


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
