"""Saying in plain words what a comparison shows, and no more than it shows."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from noir_lens.core import stats
from noir_lens.core.messages import sentence

NAMES = {"deep-noir": "Deep Noir", "relay": "the relay"}
_LEVEL, _Z = 0.01, 2.576
_FEW = 50  # below this many balanced examples, even a large effect may not show


def verdict(
    accuracy: Callable[[str], float],
    p_value: Callable[[str, str], float],
    targets: Int[np.ndarray, " example"],
) -> str:
    """The verdict, given each row's balanced accuracy and the p-value between two rows."""
    size, chance = stats.effective_size(targets), stats.chance(targets)

    def above_chance(row: str) -> bool:
        return stats.wilson(accuracy(row), size, _Z)[0] > chance

    def lead(row: str, other: str) -> int:
        """1 if clearly ahead, -1 if clearly behind, and 0 if that cannot be told."""
        return int(np.sign(accuracy(row) - accuracy(other))) if p_value(row, other) < _LEVEL else 0

    def judge(method: str) -> str:
        start = sentence(f"{NAMES[method]} scores {accuracy(method):.1%}")
        bias = f"the bias control ({accuracy('bias'):.1%}, p = {p_value(method, 'bias'):.2g})"
        if lead(method, "unsteered") < 0:
            return f"{start}, which is worse than no steering."
        if not above_chance(method):
            return f"{start}, which is not above chance at p < {_LEVEL}."
        if not lead(method, "unsteered"):
            start += ", which is no clear gain over no steering,"
        return {
            1: f"{start} and beats {bias}.",
            0: f"{start} and does not beat {bias}: a shift of the label logits may do as well.",
            -1: f"{start} and does not beat {bias}: a shift of the label logits does better.",
        }[lead(method, "bias")]

    sentences = [f"Unsteered, the model scores {accuracy('unsteered'):.1%}.", *map(judge, NAMES)]
    if not any(map(above_chance, NAMES)):
        scores = " and ".join(f"{name} ({accuracy(row):.1%})" for row, name in NAMES.items())
        sentences = [
            f"Nothing was found: {scores} are not above chance ({chance:.1%}) at p < {_LEVEL}."
        ]
    elif all(lead(method, "tf-idf") < 1 for method in NAMES):
        sentences.append(
            f"Neither clearly beats TF-IDF ({accuracy('tf-idf'):.1%}), which needs no model."
        )
    if size < _FEW:
        sentences.append(
            "There are too few held-out examples to tell much; cross-validate or add more."
        )
    return " ".join(sentences)
