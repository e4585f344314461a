import numpy as np
import planted
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.engine import passes


@pytest.fixture(scope="module")
def curve():
    return nl.chronometry(planted.model(), tiny.task(40))


@pytest.mark.parametrize("name", tiny.EVERY_MODEL)
def test_each_layer_reads_as_the_model_would_if_it_ended_there(name):
    model, task = tiny.model(name), tiny.task(4)
    result, ids = nl.chronometry(model, task), list(task.tokenized(model).objective.candidates)
    np.testing.assert_allclose(result.logits[:, -1], tiny.label_logits(model, task), atol=2e-5)
    for row, tokens in enumerate(task.tokens(model)):
        _, cache = model.run_with_cache(torch.tensor([tokens]))
        for layer in range(2):
            stream = cache[f"blocks.{layer}.hook_resid_post"]
            shortcut = ("blocks.2.hook_resid_post", lambda _, hook, stream=stream: stream)
            logits = model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=[shortcut])[
                0, -1
            ].detach()
            np.testing.assert_allclose(result.logits[row, layer], logits[ids], atol=2e-5)
            mass = logits.softmax(-1)[ids].sum().item()
            assert result.answer_mass[row, layer] == pytest.approx(mass, rel=1e-3)


def test_the_decision_crystallizes_at_the_planted_layer_though_the_answer_is_always_good(curve):
    assert (curve.logits[:, -1].argmax(-1) == 1).all()
    assert curve.crystallization_layer == planted.LAYER
    assert curve.crystallization_interval[1] == planted.LAYER
    assert curve.to_frame()["centred_accuracy"][planted.LAYER] == pytest.approx(1)


def test_the_probe_finds_the_labels_and_not_shuffled_ones(curve):
    task = tiny.task(200)
    shuffled = task.replace(labels=np.random.default_rng(0).permutation(task.labels))
    assert curve.probe_auroc[planted.LAYER] > 0.95
    assert nl.chronometry(planted.model(), shuffled).probe_auroc.max() < 0.62


@pytest.mark.parametrize("method", ["deep-noir", "relay"])
def test_a_steered_curve_is_the_curve_under_apply(method):
    model, task = planted.model(), tiny.task(12)
    found = nl.discover(model, task, method=method)
    with found.steering.apply(model):
        expected = nl.chronometry(model, task)
    assert found.helps
    np.testing.assert_allclose(
        nl.chronometry(model, task, found).logits, expected.logits, atol=1e-3
    )


@pytest.mark.parametrize("method", ["deep-noir", "relay"])
def test_a_steered_curve_reads_each_prompt_once(method, monkeypatch):
    model, task = planted.model(), tiny.task(12)
    found, read, record = nl.discover(model, task, method=method), [], passes.record_packed

    def counting(net, prompts, *rest):
        read.extend(prompts.tokens)
        return record(net, prompts, *rest)

    monkeypatch.setattr(passes, "record_packed", counting)
    nl.chronometry(model, task, found)
    assert sorted(read) == sorted(task.tokens(model))


def test_inference_mode_changes_nothing(curve):
    model = planted.model()
    with torch.inference_mode():
        inside = nl.chronometry(model, tiny.task(40))
    np.testing.assert_array_equal(inside.logits, curve.logits)


def test_too_few_distinct_examples_give_no_narrow_interval():
    model, task = planted.model(), tiny.task(4)
    for few in (task[:1], task, task[np.tile(np.arange(4), 10)]):
        curve = nl.chronometry(model, few)
        assert curve.crystallization_interval == (0, planted.N_LAYERS - 1)
        assert curve.curves()["low"].isna().all() and curve.plot().data
