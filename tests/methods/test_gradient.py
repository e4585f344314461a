from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.core.messages import NoirLensError
from noir_lens.engine import Keep
from noir_lens.methods import gradient
from noir_lens.methods.neutral import Neutral
from noir_lens.model import as_network, memory

TRAIN, HELD_OUT = tiny.task(56).split(16)
QUICK = {"method": "gradient", "max_steps": 2}
NEUTRAL = (Path(nl.__file__).parent / "data/neutral.txt").read_text().splitlines()


@pytest.fixture(scope="module")
def model():
    return tiny.model("bridge-gpt2")


@pytest.fixture(scope="module")
def found(model):
    return nl.discover(model, TRAIN, method="gradient", max_steps=12, rate=0.1, max_kl=1.0)


def hooked_logits(model, task, found):
    return tiny.label_logits(model, task, fwd_hooks=found.steering.fwd_hooks()).numpy()


def held_back_kl(model, steering):
    """From ordinary calls, on the neutral sentences that no fit sees."""
    divergences = []
    for tokens in map(model.to_tokens, NEUTRAL[:32]):
        with torch.no_grad():
            before = model(tokens)[0, -1].log_softmax(-1)
            with steering.apply(model):
                after = model(tokens)[0, -1].log_softmax(-1)
        divergences.append(float(before.exp() @ (before - after)))
    return np.mean(divergences)


def test_the_vectors_part_the_classes_as_no_shift_of_the_bias_can(model, found):
    before, after = tiny.label_logits(model, TRAIN).numpy(), hooked_logits(model, TRAIN, found)

    def gap(logits):
        margins = logits[:, 1] - logits[:, 0]
        return margins[TRAIN.targets == 1].mean() - margins[TRAIN.targets == 0].mean()

    assert gap(after) > gap(before) + 0.2
    assert np.mean(after.argmax(1) == TRAIN.targets) == found.train_accuracy


def test_the_last_vector_evens_the_labels_in_a_real_pass(model, found):
    means = hooked_logits(model, TRAIN, found).mean(0)
    assert list(found.steering.vectors) == [2, 3] and found.steering.positions == "all"
    assert means[0] == pytest.approx(means[1], abs=1e-3)


def test_it_is_saved_drawn_dialled_and_exported(model, found, tmp_path):
    loaded = nl.load(found.save(tmp_path / "found.safetensors"))
    assert loaded.summary() == found.summary() and "12 gradient steps" in found.summary()
    assert loaded.plot().data[0].y == pytest.approx(found.history["log_loss"].to_numpy())
    explorer = loaded.explore(model, TRAIN)
    explorer.sliders["magnitude"].value /= 2
    torch.testing.assert_close(explorer.steering.vectors[2], found.steering.vectors[2] / 2)
    assert nl.export_gguf(loaded, tmp_path / "vector.gguf").exists()


@pytest.mark.slow
def test_a_planted_fault_is_mended_and_cross_validated():
    result = nl.compare(planted.model(), TRAIN, HELD_OUT, methods="gradient", max_steps=1)
    (found,) = result.discoveries["gradient"]
    assert result.accuracy("unsteered") == 0.5 and result.accuracy("gradient") > 0.9
    assert found.out_of_fold.accuracy > 0.9 and result.recommended == "gradient"
    assert found.steering.temperature != 1.5


@pytest.mark.slow
def test_lower_layers_are_tried_only_if_the_upper_ones_fall_short():
    deep = tiny.model("bridge-llama", num_hidden_layers=9)
    starts = nl.discover(deep, TRAIN, **QUICK).trials["first_layer"]
    assert starts.tolist() == [-1, 3, 2]
    starts = nl.discover(planted.model(n_layers=9), TRAIN, **QUICK).trials["first_layer"]
    assert starts.tolist() == [-1, 3]


def test_a_model_that_is_right_already_is_left_alone():
    found = nl.discover(planted.model(fault=0.0), TRAIN, **QUICK)
    assert not found.helps and "nothing helped" in found.summary() and found.plot()


def test_the_limit_on_the_kl_scales_the_vectors_down(model, found):
    limit = found.chosen["neutral_kl"].item() / 4
    smaller = nl.discover(model, TRAIN, method="gradient", max_steps=12, rate=0.1, max_kl=limit)
    assert 0.2 < smaller.trials["scale"][1] < 0.6
    # The vector that takes off the bias comes after the scaling, and adds a little.
    scaled = replace(smaller.steering, vectors={2: smaller.steering.vectors[2]})
    assert limit / 2 < held_back_kl(model, scaled) <= limit
    reported = smaller.chosen["neutral_kl"].item()
    assert reported == pytest.approx(held_back_kl(model, smaller.steering), rel=1e-2)


def test_no_sentence_that_checks_the_kl_is_fitted_on(model):
    neutral = Neutral(as_network(model), Keep(replay_from=2, everywhere=True), 8)
    assert neutral.held_back == list(range(32)) and neutral.to_fit == list(range(32, 40))
    assert len(set(NEUTRAL)) == len(NEUTRAL) == 128


@pytest.mark.parametrize("rivals", [True, False])
def test_completions_gain_margin_and_need_no_last_vector(model, rivals):
    task = tiny.completions(8, rivals=rivals)
    task = task.replace(answers=["fine"] * len(task))
    found = nl.discover(model, task, **QUICK | {"max_steps": 6, "rate": 0.5, "max_kl": 9.0})
    before, after = nl.evaluate(model, task), nl.evaluate(model, task, found)
    assert after.accuracy > before.accuracy and list(found.steering.vectors) == [2]


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_hooks_of_the_users_and_a_recording_change_nothing(model, positions):
    options = QUICK | {"positions": positions, "first_layer": 1}
    recording = nl.record(model, TRAIN, positions=positions)
    packed = nl.discover(model, TRAIN, recording=recording, **options)
    with as_network(model).blocks[0].register_forward_hook(lambda *_: None):
        plain = nl.discover(model, TRAIN, **options)
    np.testing.assert_allclose(plain.history, packed.history, atol=1e-4)
    np.testing.assert_allclose(plain.trials["log_loss"], packed.trials["log_loss"], atol=1e-3)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_fitted_with_hardening(dtype):
    model = planted.model().to(dtype)
    found = nl.discover(model, TRAIN, harden=True, **QUICK)
    assert found.hardened and nl.evaluate(model, HELD_OUT, found).accuracy > 0.75


def test_a_rare_class_is_in_every_batch():
    targets = np.array([0] * 30 + [1] * 2)
    batches = gradient._balanced_batches(targets, np.random.default_rng(0))
    epoch = [next(batches) for _ in range(8)]
    assert all({30, 31} <= set(rows) for rows in epoch) and set().union(*epoch) == set(range(32))


def test_a_backward_pass_that_cannot_fit_is_refused(model, monkeypatch):
    recording = nl.record(model, TRAIN, positions="all")
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1e4)
    with pytest.raises(NoirLensError, match="lower max_text_tokens, raise first_layer"):
        nl.discover(model, TRAIN, recording=recording, **QUICK)


@pytest.mark.parametrize(
    "setting",
    [
        {"first_layer": 3},
        {"max_steps": 0},
        {"max_steps": 10**6},
        {"rate": np.nan},
        {"max_kl": -1.0},
    ],
)
def test_a_bad_setting_is_named(model, setting):
    with pytest.raises(NoirLensError, match=next(iter(setting))):
        nl.discover(model, TRAIN, method="gradient", **setting)
