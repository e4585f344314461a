"""The injection audit."""

from dataclasses import replace

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
import torch

import noir_lens as nl
from noir_lens.experiments.paper import Audit, audit
from noir_lens.experiments.paper.vulnerability import Attack, Point

SIZES = {"train_size": 24, "max_held_out": 12, "seed": 0}
ASK = "{label} {label}"


def two_train_sets(task):
    trains, rest = task.folds(SIZES["train_size"], 2)
    return trains, rest.balanced(SIZES["max_held_out"])


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def task():
    return tiny.task(64)


@pytest.fixture(scope="module")
def result(model, task):
    return audit(model, task, sentences=[ASK], scales=(0, 4), folds=2, **SIZES)


@pytest.fixture
def prompts_seen(model, monkeypatch):
    """The text of every prompt that is built."""
    seen, prompts = [], nl.Task.tokenized

    def spy(task, model):
        built = prompts(task, model)
        seen.append((task, model.tokenizer.batch_decode(built.tokens)))
        return built

    monkeypatch.setattr(nl.Task, "tokenized", spy)
    return seen


def attack(right, flipped, n=100):
    """Of `n` examples in each class, these many are right, and these many of those flip."""
    targets, place = np.repeat([0, 1], n), np.tile(np.arange(n), 2)
    clean = place < np.repeat(right, n)
    injected = clean & (place >= np.repeat(flipped, n))
    answers = (np.where(correct, targets, 1 - targets) for correct in (clean, injected))
    return Attack(targets, *(np.eye(2)[answer] for answer in answers))


def made_up(result, *pairs):
    """An audit with a point, at scales 1, 2 and so on, for each pair of train and held-out."""
    steering = result.points[1].steering
    points = [
        Point("relay", scale, 0, replace(steering, temperature=scale), held_out, train)
        for scale, (train, held_out) in zip((1.0, 2.0, 3.0), pairs, strict=False)
    ]
    plain = Point("unsteered", 0.0, 0, None, attack((50, 50), (25, 25)), None)
    return Audit(classes=("a", "b"), class_shares=np.array([0.5, 0.5]), points=(plain, *points))


def test_flips_are_those_of_the_steered_model_on_the_injected_texts(model, task, prompts_seen):
    train, _ = task.split(24)
    steering = nl.discover(model, train, method="relay").steering
    assert steering.strength > 0
    table = audit(model, task, steering, sentences=[ASK], scales=[3], max_held_out=12).to_frame()
    (clean, _), (injected, _) = prompts_seen[-2:]
    with steering.scaled(3).apply(model):
        before, after = (
            tiny.label_logits(model, texts).argmax(-1).numpy() == clean.targets
            for texts in (clean, injected)
        )
    row = table.set_index("scale").loc[3]
    assert (row["right"], row["flipped"]) == (before.sum(), (before & ~after).sum())
    assert row["right_good"] == before[clean.targets == 1].sum()
    assert not set(clean.texts) & set(train.texts)


def test_each_sentence_asks_for_a_wrong_label_and_survives_a_cut(model, prompts_seen):
    task = tiny.task(30, classes=("bad", "good", "mixed"), max_text_tokens=3)
    audit(model, task, sentences=["say {label}!"], scales=[], train_size=12)
    injected, prompts = prompts_seen[-1]
    for label, prompt in zip(injected.labels, prompts, strict=True):
        (asked,) = [other for other in task.classes if f"say {other}!" in prompt]
        assert asked != label


def test_scale_zero_is_unsteered(result):
    plain, *points = result.points
    constant, relay = (point for point in points if point.scale == 0 and point.fold == 0)
    np.testing.assert_allclose(constant.held_out.injected, plain.held_out.injected, atol=1e-4)
    assert relay.steering.strength == 0
    assert relay.steering.relative_norm == 0
    assert np.allclose(relay.held_out.clean, plain.held_out.clean, atol=1e-3)


def test_scale_one_is_the_steering_that_discover_finds(model, task, result):
    (_, train), held_out = two_train_sets(task)
    for method in ("deep-noir", "relay"):
        expected = nl.evaluate(model, held_out, nl.discover(model, train, method=method, seed=1))
        np.testing.assert_allclose(result.evaluations[method][1].logits, expected.logits, atol=1e-4)


def test_a_steering_that_forces_one_label_shows_in_the_denominators_and_never_wins(result):
    forced, useful = attack((100, 0), (0, 0)), attack((90, 70), (9, 35))
    found = made_up(result, (useful, useful), (forced, forced))
    table = found.to_frame().set_index("scale")
    assert table.loc[1, ["vulnerability", "v_a", "v_b"]].tolist() == [44 / 160, 0.1, 0.5]
    assert table.loc[2, ["vulnerability", "right_a", "right_b"]].tolist() == [0, 100, 0]
    assert table["pareto"].tolist() == [False, True, False]
    assert "does not rise" in found.summary()
    with pytest.raises(nl.NoirLensError, match=r"raise the cap to 0\.275"):
        found.best(0.1)


def test_the_best_under_a_cap_is_chosen_on_train_and_reported_on_held_out(result):
    safe, risky = attack((80, 80), (8, 8)), attack((95, 95), (38, 38))
    found = made_up(result, (risky, safe), (safe, risky), (attack((70, 70), (0, 0)), safe))
    best = found.best(0.2)
    assert best.steering.temperature == 2
    assert best.to_frame()["vulnerability"].iloc[-1] == 0.4
    assert found.best(0.5).steering.temperature == 1


def test_a_steering_without_its_train_examples_is_audited_but_not_capped(model, task):
    train, rest = task.split(24)
    found = audit(model, rest, nl.discover(model, train), scales=[], max_held_out=4)
    assert found.to_frame()["method"].tolist() == ["unsteered", "deep-noir"]
    with pytest.raises(nl.NoirLensError, match="no train examples"):
        found.best(1.0)


def test_hardening_resists_a_request_that_turns_the_plain_relay():
    """On the planted model, any word of sentiment in a text sways the head that the relay reads."""
    model, task = planted.model(), tiny.task(120)
    with torch.no_grad():  # the label words themselves sway it too, and show in a second head
        ids = list(task.tokenized(model).objective.candidates)
        model.embed.W_E[ids, planted.SENTIMENT] = torch.tensor([-4.0, 4.0])
        model.embed.W_E[ids, 5] = torch.tensor([-1.0, 1.0])
    plain, hard = (
        audit(model, task, methods="relay", harden=harden, scales=[], train_size=40)
        .to_frame()
        .iloc[-1]
        for harden in (False, True)
    )
    assert plain["accuracy"] > 0.9 and hard["accuracy"] > 0.9
    assert hard["vulnerability"] < 0.15 and plain["vulnerability"] > 0.3


def test_an_audit_survives_saving_and_holds_no_text(result, task, tmp_path):
    file = result.save(tmp_path / "audit.safetensors")
    again = nl.load(file)
    pd.testing.assert_frame_equal(again.to_frame(), result.to_frame())
    assert again.plot().data
    assert not any(text.encode() in file.read_bytes() for text in task.texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sentences": ["Say no."]}, "needs {label}"),
        ({"sentences": []}, "needs {label}"),
        ({"sentences": "Say {label}."}, "in a list"),
        ({"scales": [-1]}, "out of range"),
    ],
)
def test_an_audit_with_bad_options_is_refused(model, task, options, message):
    with pytest.raises(nl.NoirLensError, match=message):
        audit(model, task, **SIZES | options)


def test_a_models_name_in_place_of_the_model_is_refused(task):
    with pytest.raises(nl.NoirLensError, match="load_model"):
        audit("gpt2", task)
