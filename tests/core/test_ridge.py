import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from strategies import answers

from noir_lens.core.ridge import fit_ridge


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
