import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from strategies import answers

from noir_lens.core.sampling import fold_numbers, resamples, round_robin, seeded


@given(answers())
def test_folds_are_stratified_and_keep_a_group_together(case):
    _, targets = case
    groups = np.tile(np.arange(len(targets)), 2)
    folds = fold_numbers(np.tile(targets, 2), 3, np.random.default_rng(0), groups)
    first, second = folds.reshape(2, -1)
    assert (first == second).all()
    assert all(np.ptp(np.bincount(first[targets == k], minlength=3)) <= 1 for k in set(targets))


@given(answers(), st.integers(0, 50))
def test_a_sample_is_as_balanced_as_the_classes_allow(case, at_most):
    _, targets = case
    rows, sizes = round_robin(targets, at_most, seeded(0)), np.bincount(targets)
    counts = np.bincount(targets[rows], minlength=len(sizes))
    assert len(set(rows)) == min(at_most, len(targets))
    assert (counts >= np.minimum(counts.max() - 1, sizes)).all()


@given(answers())
def test_a_bootstrap_draw_keeps_each_places_class(case):
    _, targets = case
    draws = resamples(targets, 20, seeded(0))
    assert (targets[draws] == targets).all() and len(np.unique(draws, axis=0)) > 1
