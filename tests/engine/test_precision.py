import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.engine.packed import record_packed
from noir_lens.engine.passes import choose_engine
from noir_lens.engine.plain import record_plain
from noir_lens.model import as_network

SLOW = pytest.mark.slow
YARN = {"use_yarn_rope": True, "yarn_factor": 4.0, "yarn_attention_factor": 1.05}
UNKNOWN_RULES = {"bridge-bloom": {}}
if tiny.HookedTransformer:
    UNKNOWN_RULES["hooked-gpt2"] = {"positional_embedding_type": "alibi"}
    UNKNOWN_RULES["hooked-llama"] = YARN | {"yarn_original_max_position_embeddings": 160}


def engine_of(model):
    net = as_network(model)
    with net.evaluating():
        return choose_engine(net, tiny.task(4).tokenized(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=SLOW)])
@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_a_model_in_16_bits_stays_on_the_fast_engine_and_is_left_as_it_was(name, dtype):
    model = tiny.model(name, dtype=dtype)
    before = [weight.clone() for weight in model.parameters()]
    assert engine_of(model) is record_packed
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", UNKNOWN_RULES)
def test_an_attention_rule_that_replay_lacks_is_noticed_in_any_precision(name, dtype):
    assert engine_of(tiny.model(name, dtype=dtype, **UNKNOWN_RULES[name])) is record_plain


@pytest.mark.parametrize("wrong", [{"window": tiny.WINDOW + 1}, {"scale": 1.05 * 12**-0.5}])
def test_a_slightly_wrong_window_or_scale_is_noticed_in_bfloat16(wrong, monkeypatch):
    model = tiny.model("bridge-mistral", dtype=torch.bfloat16)
    rule = (net := as_network(model)).attention_rule(0)
    monkeypatch.setattr(type(net), "attention_rule", lambda *_: type(rule)(**vars(rule) | wrong))
    assert engine_of(model) is record_plain


def test_rounded_matrix_products_are_not_taken_for_a_wrong_rule_nor_hide_one():
    with torch.autocast(torch.device(tiny.DEVICE).type, torch.float16):
        assert engine_of(tiny.model("bridge-llama")) is record_packed
        assert engine_of(tiny.model("bridge-bloom")) is record_plain


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("architecture", ["neox", "gemma2"])
def test_the_lens_of_a_bfloat16_model_rounds_nothing(kind, architecture):
    name = f"{kind}-{architecture}"
    narrow, wide = tiny.model(name, dtype=torch.bfloat16), tiny.model(name)
    for ours, theirs in zip(wide.parameters(), narrow.parameters(), strict=True):
        ours.data.copy_(theirs)
    tokens = torch.arange(5, 15, device=tiny.DEVICE)[None]
    expected, cache = wide.run_with_cache(tokens)
    stream, net = cache["blocks.2.hook_resid_post"], as_network(narrow)
    torch.testing.assert_close(net.logits(stream, [7, 300]), expected[..., [7, 300]])
    torch.testing.assert_close(net.logits(stream), expected)


@pytest.mark.slow
def test_pythias_margins_in_bfloat16_are_nearer_to_float32_than_its_own_are():
    task = nl.load_task("sentiment").balanced(40)
    wide, narrow = (nl.load_model("pythia-70m", dtype=kind) for kind in ("float32", "bfloat16"))
    expected = np.diff(tiny.label_logits(wide, task))
    ours = np.abs(np.diff(nl.evaluate(narrow, task).logits) - expected).mean()
    assert ours < np.abs(np.diff(tiny.label_logits(narrow, task)) - expected).mean() * 0.8
