import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy import stats as reference
from sklearn import metrics
from strategies import answers

from noir_lens.core import stats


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


@given(answers().filter(lambda case: case[0].shape[1] > 2))
def test_auroc_with_more_classes_is_each_class_against_the_rest_once_the_bias_is_off(case):
    logits, targets = case
    logits = logits + np.random.default_rng(0).normal(size=logits.shape)
    bias = np.mean([logits[targets == label].mean(0) for label in np.unique(targets)], 0)
    expected = metrics.roc_auc_score(targets, special.softmax(logits - bias, 1), multi_class="ovr")
    shifted = logits + 7 * np.arange(logits.shape[1])
    assert stats.auroc(np.stack([logits, shifted]), targets) == pytest.approx([expected] * 2)


@given(st.integers(1, 400), st.floats(0, 1))
def test_the_interval_of_one_class_is_scipys_exact_one(n, share):
    right = round(share * n)
    interval = stats.accuracy_interval(np.arange(n) < right, np.zeros(n, int))
    assert interval == pytest.approx(tuple(reference.binomtest(right, n).proportion_ci()), abs=1e-6)


@pytest.mark.parametrize("sizes", [(25, 25), (250, 250), (870, 130), (490, 10), (60, 30, 8)])
@pytest.mark.parametrize("rare_recall", [0.5, 0.85, 0.95])
def test_the_interval_covers_the_truth_however_unequal_the_classes(sizes, rare_recall):
    rng, targets = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    recalls = np.array([0.99] * (len(sizes) - 1) + [rare_recall])
    draws = rng.random((1000, len(targets))) < recalls[targets]
    low, high = np.transpose([stats.accuracy_interval(correct, targets) for correct in draws])
    assert ((low <= recalls.mean()) & (recalls.mean() <= high)).mean() >= 0.94
    spread = np.sqrt((recalls * (1 - recalls) / sizes).sum()) / len(sizes)
    assert np.mean(high - low) < 2 * 3.92 * spread  # and it does not get there by being vague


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
