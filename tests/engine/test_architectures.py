from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.engine.packed import record_packed
from noir_lens.engine.passes import choose_engine
from noir_lens.model import as_network

SLOW_HYBRIDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen35", "bamba")]


@pytest.mark.parametrize("architecture", ["granite", "lfm2", *SLOW_HYBRIDS])
def test_what_is_found_on_granite_or_a_hybrid_steers_the_hugging_face_model(architecture):
    model, plain = tiny.model(f"bridge-{architecture}"), tiny.huggingface(architecture)
    task = tiny.task(8)
    ids = list(task.tokenized(model).objective.candidates)

    def plain_logits():
        with torch.no_grad():
            rows = [plain(torch.tensor([t], device=plain.device)) for t in task.tokens(model)]
        return torch.stack([row.logits[0, -1, ids] for row in rows]).cpu()

    unsteered = plain_logits()
    np.testing.assert_allclose(nl.evaluate(model, task).logits, unsteered, atol=1e-4)
    assert len(nl.chronometry(model, task).to_frame()) == 3
    found = nl.discover(model, task, top_layers=1, head_counts=(2,), rounds=1)
    assert {d.layer for d in found.directions} == {1} or architecture == "granite"
    relay = replace(nl.discover(model, task, method="relay").steering, strength=2.0)
    for steering in (found.steering, relay):
        with steering.apply(plain):
            steered = plain_logits()
        np.testing.assert_allclose(nl.evaluate(model, task, steering).logits, steered, atol=1e-3)
    assert not torch.allclose(steered, unsteered, atol=1e-2)


def test_granite_stays_on_the_fast_engine():
    net = as_network(model := tiny.model("bridge-granite"))
    with net.evaluating():
        assert choose_engine(net, tiny.task(4).tokenized(model)) is record_packed


@pytest.mark.parametrize(
    ("architecture", "cause"), [("mamba", "no attention heads"), ("gemma4", "heads of size 12")]
)
def test_a_model_without_like_heads_is_refused_in_one_line(architecture, cause):
    model = tiny.model(f"bridge-{architecture}")
    for job in (nl.discover, nl.chronometry, nl.head_scores, nl.evaluate):
        with pytest.raises(nl.NoirLensError, match=cause):
            job(model, tiny.task(8))
