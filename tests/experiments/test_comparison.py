from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny

import noir_lens as nl
from noir_lens.engine import passes
from noir_lens.experiments.comparison import ROWS
from noir_lens.experiments.verdicts import verdict


def test_where_a_bias_is_all_that_is_wrong_the_verdict_says_so():
    result = nl.compare(planted.model(), tiny.task(130), train_size=30)
    assert result.accuracy("unsteered") == 0.5 and result.accuracy("deep-noir") > 0.95
    assert result.verdict.count("does not beat the bias control") == 2


def test_where_only_the_heads_know_the_relay_beats_the_controls_and_is_recommended():
    result = nl.compare(tiny.model(), tiny.task(300), train_size=60, folds=2)
    table = result.to_frame().set_index("method")
    assert tuple(table.index) == ROWS and result.recommended == "relay"
    assert (
        table.loc["relay", "p_vs_bias"] < 0.01
        and table.loc["relay", "low"] > table.loc["bias", "high"]
    )
    first, second = (
        set(found.steering.origin.train_digests) for found in result.discoveries["relay"]
    )
    assert not first & second and len(result.targets) == 180


@pytest.mark.parametrize("seed", range(3))
def test_with_shuffled_labels_every_row_is_at_chance_and_nothing_is_found(seed):
    task = tiny.task(450)
    shuffled = task.replace(labels=np.random.default_rng(seed).permutation(task.labels))
    result = nl.compare(tiny.model(), shuffled, seed=seed)
    assert result.verdict.startswith("Nothing was found")
    assert all(result.accuracy(row) == pytest.approx(0.5, abs=0.08) for row in ROWS)


def test_every_row_matches_its_own_plain_passes_and_the_data_is_read_once(monkeypatch):
    model, (train, held_out) = tiny.model(), tiny.task(50).split(30)
    nl.evaluate(model, tiny.task(50))  # the once-per-model check is out of the way
    read, record = [], passes.record_packed
    monkeypatch.setattr(passes, "record_packed", lambda *a: read.extend(a[1].tokens) or record(*a))
    result = nl.compare(model, train, held_out)
    assert all(read.count(tokens) == 1 for tokens in tiny.task(50).tokens(model))
    for method, (found,) in result.discoveries.items():
        with found.steering.apply(model):
            expected = tiny.label_logits(model, held_out)
        np.testing.assert_allclose(result.evaluations[method][0].logits, expected, atol=1e-4)
    debiased = tiny.label_logits(model, held_out) - tiny.label_logits(model, train).mean(0)
    np.testing.assert_allclose(
        np.diff(result.evaluations["bias"][0].logits), np.diff(debiased), atol=1e-4
    )


def test_held_out_labels_choose_nothing():
    model, (train, held_out) = tiny.model(), tiny.task(60).split(30)
    flipped = held_out.replace(labels=[held_out.classes[1 - k] for k in held_out.targets])
    right, wrong = nl.compare(model, train, held_out), nl.compare(model, train, flipped)
    assert right.recommended == wrong.recommended
    assert all(right.accuracy(row) == pytest.approx(1 - wrong.accuracy(row)) for row in ROWS)


def test_train_texts_are_taken_out_of_the_held_out_data():
    model, task = tiny.model(), tiny.task(30)
    assert len(nl.compare(model, task[:20], task).targets) == 10
    with pytest.raises(nl.NoirLensError, match="not train texts"):
        nl.compare(model, task, task)


def test_cross_validation_scores_every_row_unseen_and_then_fits_on_all():
    model, task = tiny.model(), tiny.task(90)
    result = nl.cross_validate(model, task, folds=3)
    assert (result.targets == task.targets).all() and result.accuracy("relay") > 0.75
    assert result.evaluations["relay"][0].held_out
    assert result.evaluations["unsteered"][0].predictions == nl.evaluate(model, task).predictions
    assert len(result.discoveries["relay"][0].steering.origin.train_digests) == 90


def test_a_rare_class_does_not_throw_the_other_held_out_examples_away():
    task = tiny.task(200)
    result = nl.compare(
        tiny.model(), task[(task.targets == 0) | (np.arange(200) < 26)], train_size=20
    )
    assert np.bincount(result.targets).tolist() == [90, 3] and "too few held-out" in result.verdict


@pytest.mark.parametrize(
    ("scores", "p", "words"),
    [
        ({"unsteered": 0.92}, 1e-9, "Deep Noir scores 70.0%, which is worse than no steering"),
        ({"bias": 0.85}, 1e-9, "a shift of the label logits does better"),
        ({"bias": 0.65}, 0.02, "no clear gain over no steering, and does not beat"),
        ({}, 1e-9, "The relay scores 70.0% and beats the bias control"),
    ],
)
def test_the_verdict_tells_better_from_worse_from_unclear(scores, p, words):
    scores = dict.fromkeys(ROWS, 0.5) | {"deep-noir": 0.7, "relay": 0.7} | scores
    assert words in verdict(scores.__getitem__, lambda *_: p, np.arange(400) % 2)


def test_a_mistyped_row_is_refused_with_the_real_ones():
    result = nl.compare(tiny.model(), tiny.task(30), train_size=10)
    with pytest.raises(nl.NoirLensError, match="'deep-noir'"):
        result.p_value("deep_noir")


@pytest.mark.parametrize(
    ("relay", "deep_noir", "expected"),
    [(0.7, 0.95, "relay"), (0.6, 0.7, "deep-noir"), (0.6, 0.6, "unsteered")],
)
def test_deep_noir_is_recommended_only_where_the_relay_is_no_gain(relay, deep_noir, expected):
    result = nl.compare(planted.model(), tiny.task(30), train_size=20)
    accuracy = {"relay": relay, "deep-noir": deep_noir}
    discoveries = {
        method: (replace(found, train_accuracy=accuracy[method], unsteered_train_accuracy=0.6),)
        for method, (found,) in result.discoveries.items()
    }
    assert replace(result, discoveries=discoveries).recommended == expected
