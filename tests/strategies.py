"""Hypothesis strategies that several tests share."""

import numpy as np
from hypothesis import strategies as st


@st.composite
def answers(draw, most_labels=4):
    """Logits with ties in them, and unbalanced targets with at least three of each class."""
    rng, k = np.random.default_rng(draw(st.integers(0, 999))), draw(st.integers(2, most_labels))
    targets = np.concatenate([np.arange(3 * k) % k, rng.integers(0, 2, draw(st.integers(0, 30)))])
    return rng.integers(0, 5, (len(targets), k)).astype(float), targets
