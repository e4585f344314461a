import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy import stats as reference
from sklearn import linear_model, metrics

from noir_lens import stats
from noir_lens.ridge import fit_ridge


@st.composite
def answers(draw, most_labels=4):
    """Logits with ties in them, and unbalanced targets with at least three of each class."""
    rng, k = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(2, most_labels))
    targets = np.concatenate([np.arange(3 * k) % k, rng.integers(0, 2, draw(st.integers(0, 30)))])
    return rng.integers(0, 5, (len(targets), k)).astype(float), targets


@given(answers())
def test_balanced_accuracy_and_log_loss_agree_with_scikit_learn(case):
    logits, targets = case
    accuracy = metrics.balanced_accuracy_score(targets, logits.argmax(1))
    weights = 1 / np.bincount(targets)[targets]
    loss = metrics.log_loss(targets, special.softmax(logits, 1), sample_weight=weights)
    assert stats.balanced_accuracy(logits, targets) == pytest.approx(accuracy)
    assert stats.log_loss(logits, targets) == pytest.approx(loss)


@given(answers(most_labels=2))
def test_auroc_agrees_with_scikit_learn(case):
    logits, targets = case
    expected = metrics.roc_auc_score(targets, logits[:, 1] - logits[:, 0])
    assert stats.auroc(logits, targets) == pytest.approx(expected)


@given(st.integers(1, 400), st.floats(0, 1))
def test_the_interval_is_wilsons(n, share):
    right = round(share * n)
    expected = reference.binomtest(right, n).proportion_ci(method="wilson")
    assert stats.wilson(right / n, n) == pytest.approx(tuple(expected), abs=1e-6)


def test_mcnemar_is_the_exact_test_on_the_examples_where_two_methods_differ():
    first = np.array([True] * 9 + [False] * 1 + [True] * 10)
    second = np.array([False] * 9 + [True] * 1 + [True] * 10)
    assert stats.mcnemar(first, second, np.arange(20) % 2) == pytest.approx(2 * 11 / 1024)
    assert stats.mcnemar(first, first, np.arange(20) % 2) == 1


def test_favouring_the_majority_class_is_no_significant_gain():
    targets = np.array([0] * 900 + [1] * 100)
    assert stats.mcnemar(targets == 0, targets == 1, targets) > 0.9


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(size=(4000, 3))
    targets = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    assert stats.fit_temperature(5 * true_logits, targets) == pytest.approx(5, rel=0.1)


@given(answers())
def test_folds_are_stratified_and_keep_a_group_together(case):
    _, targets = case
    groups = np.tile(np.arange(len(targets)), 2)
    folds = stats.fold_numbers(np.tile(targets, 2), 3, np.random.default_rng(0), groups)
    first, second = folds.reshape(2, -1)
    assert (first == second).all()
    assert all(np.ptp(np.bincount(first[targets == k], minlength=3)) <= 1 for k in set(targets))


@given(answers(), st.sampled_from([3, 60]))
def test_ridge_and_its_left_out_scores_agree_with_refitting(case, width):
    logits, targets = case
    k, n = logits.shape[1], len(targets)
    features = np.random.default_rng(n).normal(size=(n, width))
    codes, weights = np.eye(k)[targets] - 1 / k, n / k / np.bincount(targets)[targets]

    def refit(rows):
        return linear_model.Ridge(alpha=2).fit(features[rows], codes[rows], weights[rows])

    ridge = fit_ridge(torch.from_numpy(features), targets, k, strength=2.0)
    everything = refit(np.arange(n)).predict(features)
    np.testing.assert_allclose(ridge.scores(torch.from_numpy(features)), everything, atol=1e-6)
    np.testing.assert_allclose(
        ridge.left_out[0], refit(np.arange(1, n)).predict(features)[0], atol=1e-6
    )
