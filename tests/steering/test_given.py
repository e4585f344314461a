import numpy as np
import pytest
import tiny
import torch
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app

TASK = tiny.task(12)
FIRST, SECOND = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.mark.parametrize(("positions", "edited"), [("all", slice(None)), ("answer", -1)])
def test_the_vectors_enter_where_plain_hooks_would_add_them(model, positions, edited):
    def adding(vector):
        def hook(stream, hook):
            stream = stream.clone()
            stream[:, edited] += vector.to(stream)
            return stream

        return hook

    hooks = [
        ("blocks.0.hook_resid_pre", adding(FIRST)),
        ("blocks.2.hook_resid_post", adding(SECOND)),
    ]
    vectors = {np.int64(3): SECOND.double().numpy(), 0: FIRST.tolist()}
    steering = nl.Steering.from_vector(model, vectors, positions=positions)
    expected = tiny.label_logits(model, TASK, fwd_hooks=hooks)
    np.testing.assert_allclose(nl.evaluate(model, TASK, steering).logits, expected, atol=1e-4)


def test_no_score_of_a_given_vector_is_called_held_out(model, tmp_path):
    made = nl.Steering.from_vector(tiny.huggingface(), FIRST[None], layer=1)
    steering = nl.load(made.save(tmp_path / "given.safetensors"))
    assert not steering.origin.knows_train and steering.summary()
    with steering.apply(model):
        scores = [nl.evaluate(model, TASK)]
    tasks = (TASK, tiny.task(9, classes=("bad", "good", "mixed")), tiny.completions())
    scores += [nl.evaluate(model, task, steering) for task in tasks]
    audit = nl.audit(model, TASK, steering, scales=[])
    assert not any(score.held_out for score in (*scores, *audit.evaluations["given"]))
    assert not any("held-out" in result.summary() for result in (*scores, audit))
    assert nl.evaluate(model, TASK).held_out


def test_the_steering_keeps_its_own_copy_of_the_vector(model):
    vector = FIRST.clone().requires_grad_()
    steering = nl.Steering.from_vector(model, vector, layer=1)
    vector.data.zero_()
    assert torch.equal(steering.vector, FIRST) and not steering.vector.requires_grad


def test_what_needs_labels_says_that_there_are_none(model, tmp_path):
    steering = nl.Steering.from_vector(model, FIRST, layer=2)
    for use in (lambda: nl.predict(model, ["a"], steering), lambda: steering.label_ids(model)):
        with pytest.raises(nl.NoirLensError, match="made from a vector has no labels"):
            use()
    file = str(steering.save(tmp_path / "given.safetensors"))
    done = CliRunner().invoke(app, ["export", file, "--gguf", f"{tmp_path}/v.gguf"])
    assert done.exit_code == 0 and "prompt" not in done.stdout
    assert "either --model" in str(CliRunner().invoke(app, ["export", file]).exception)


@pytest.mark.parametrize(
    ("vector", "options", "reason"),
    [
        (FIRST, {}, "its layer="),
        ({1: FIRST}, {"layer": 1}, "no layer="),
        ({}, {}, "from 0 to 3"),
        (FIRST, {"layer": 4}, "from 0 to 3"),
        (FIRST, {"layer": -1}, "from 0 to 3"),
        ({"1": FIRST}, {}, "whole numbers"),
        (FIRST[:5], {"layer": 1}, r"shape \[5\]; give 32"),
        (FIRST / 0, {"layer": 1}, "infinities"),
        ("cheerful", {"layer": 1}, "not a vector"),
        (FIRST, {"layer": 1, "positions": "last"}, "'answer', 'all'"),
    ],
)
def test_a_vector_that_does_not_fit_is_refused(model, vector, options, reason):
    with pytest.raises(nl.NoirLensError, match=reason):
        nl.Steering.from_vector(model, vector, **options)
