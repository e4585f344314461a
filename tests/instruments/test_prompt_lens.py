import functools

import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl

PROMPT = "Review: the film was quite great\nAnswer:"
LABELS = ["bad", "good"]
shared_model = functools.cache(tiny.model)


def as_task(text="the film was quite great"):
    return nl.Task([text], ["good"], classes=LABELS, template=tiny.TEMPLATE)


@pytest.fixture
def model():
    return shared_model(tiny.SOME_MODELS[-1])


@pytest.mark.parametrize("name", tiny.SOME_MODELS)
def test_the_last_layer_is_the_models_own_output_at_every_position(name):
    model, task = shared_model(name), as_task()
    lens = nl.chronometry(model, PROMPT, labels=LABELS)
    with torch.no_grad():
        expected = model(torch.tensor(task.tokens(model)))[0].softmax(-1)
    label_ids = list(task.tokenized(model).objective.candidates)
    assert lens.top_ids[-1].tolist() == expected.argmax(-1).tolist()
    np.testing.assert_allclose(lens.top_probabilities[-1], expected.max(-1).values, rtol=1e-3)
    np.testing.assert_allclose(lens.answer_mass[0, -1], expected[-1, label_ids].sum(), rtol=1e-3)
    assert lens.top_tokens.iloc[-1, -1] == model.tokenizer.decode([expected[-1].argmax()])


def test_every_layer_agrees_with_the_chronometry_of_the_same_prompt(model):
    lens, curve = nl.chronometry(model, PROMPT, labels=LABELS), nl.chronometry(model, as_task())
    np.testing.assert_allclose(lens.logits, curve.logits, atol=1e-4)
    np.testing.assert_allclose(lens.answer_mass, curve.answer_mass, rtol=1e-3)
    assert lens.crystallization_layer == curve.crystallization_layer


def test_the_users_hook_takes_part_and_stays(model):
    def silence(z, hook):
        z = z.clone()
        z[:, 7] = 0
        return z

    hooks = [("blocks.0.attn.hook_z", silence)]
    expected = tiny.label_logits(model, as_task(), fwd_hooks=hooks)
    assert not torch.allclose(expected, tiny.label_logits(model, as_task()), atol=1e-3)
    with model.hooks(fwd_hooks=hooks):
        for _ in range(2):
            lens = nl.chronometry(model, PROMPT, labels=LABELS)
            np.testing.assert_allclose(lens.logits[:, -1], expected, atol=1e-4)


@pytest.mark.parametrize("method", ["deep-noir", "relay"])
def test_a_steering_is_applied_and_brings_its_own_labels(model, method):
    found = nl.discover(model, tiny.task(), method=method)
    assert found.helps
    expected = nl.evaluate(model, as_task(), found).logits
    np.testing.assert_allclose(
        nl.chronometry(model, PROMPT, found).logits[:, -1], expected, atol=1e-3
    )


@pytest.mark.parametrize("prompt", ["a {text} b {0} {text}", "{text}: </script> $x$", "a\n"])
def test_the_prompt_is_used_as_typed(model, prompt):
    tokens = nl.chronometry(model, prompt, labels=LABELS).tokens
    assert "".join(tokens).removeprefix("<s>") == prompt


def test_a_prompt_lens_survives_saving(model, tmp_path):
    lens = nl.chronometry(model, PROMPT, labels=LABELS)
    loaded = nl.load(lens.save(tmp_path / "lens.safetensors"))
    assert loaded.plot().to_json() == lens.plot().to_json()
    assert loaded.to_frame().equals(lens.to_frame())


def test_the_figure_shows_the_positions_asked_for(model):
    lens = nl.chronometry(model, PROMPT, labels=LABELS)
    np.testing.assert_array_equal(lens.plot(slice(2, 5)).data[-1].z, lens.top_probabilities[:, 2:5])
    with pytest.raises(nl.NoirLensError, match="positions"):
        lens.plot(slice(900, 910))
    with pytest.raises(nl.NoirLensError, match="cannot share a figure"):
        lens.plot(lens)
    assert np.shape(lens.plot(-1).data[-1].z) == (3, 1)


@pytest.mark.parametrize(
    ("prompt", "labels", "complaint"),
    [
        (PROMPT, "good", "two or more words"),
        (PROMPT, ["good", "good"], "repeated"),
        (" ", LABELS, "empty"),
        ("film " * 700, LABELS, "shorten it"),
        (as_task(), LABELS, "either a task"),
    ],
    ids=range(5),
)
def test_bad_input_is_refused(model, prompt, labels, complaint):
    with pytest.raises(nl.NoirLensError, match=complaint):
        nl.chronometry(model, prompt, labels=labels)
