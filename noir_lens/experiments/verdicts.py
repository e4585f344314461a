"""The table of a comparison, and what it shows in plain words, but no more than it shows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from noir_lens import plots
from noir_lens.core import stats
from noir_lens.core.messages import check_choice, sentence
from noir_lens.core.result import Result
from noir_lens.experiments.protocol import Scores
from noir_lens.methods import Discovery
from noir_lens.methods.interface import looks, title_of
from noir_lens.steering.evaluation import Evaluation, label_caveat

_LEVEL = 0.01
_FEW = 50  # below this many balanced examples, even a large effect may not show


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Comparison(Result, tag="comparison"):
    """Held-out scores of some methods and of the controls. Each has a row."""

    evaluations: Scores
    """By row, one for each train set, or for each random direction. All are of the same texts."""
    discoveries: dict[str, tuple[Discovery, ...]]
    """By method, one for each train set. After `cross_validate`, the one fitted on all examples."""
    recommended: str
    """The best method by cross-validation on the first train set, or "unsteered" if none is
    clearly above chance there. Held-out examples have no say in it; see `recommendation`."""
    cross_validated: bool = False
    brought: dict[str, float] = field(default_factory=dict)
    """By row, the relative norm of each steering that was given, and not fitted here."""

    @property
    def targets(self) -> np.ndarray:
        """The labels of the examples that count, which are one of each text and its copies."""
        unsteered = self.evaluations["unsteered"][0]
        return unsteered.targets[unsteered.counted]

    @property
    def scope(self) -> str:
        """What the scores are of, in a sentence or two."""
        scored = "cross-validated" if self.cross_validated else "held-out"
        said = f"Scores are balanced accuracy on {len(self.targets)} {scored} examples."
        if (count := len(self.evaluations["unsteered"])) > 1:
            said += f" They are means over {count} train sets; the steerings shown are the first's."
        return said

    def accuracy(self, row: str) -> float:
        """A row's balanced accuracy, averaged over the train sets."""
        return float(np.mean([one.balanced_accuracy for one in self._row(row)]))

    def p_value(self, row: str, against: str = "bias") -> float:
        """McNemar's two-sided test of two rows."""
        return stats.mcnemar(self._correct(row), self._correct(against), self.targets)

    @property
    def verdict(self) -> str:
        """What the table shows, in plain words. Differences count at p < 0.01."""
        methods = [*self.discoveries, *self.brought]
        said = [f"Unsteered, the model scores {self.accuracy('unsteered'):.1%}."]
        said += map(self._judged, methods)
        if not any(map(self._above_chance, methods)):
            scores = " and ".join(f"{title_of(row)} ({self.accuracy(row):.1%})" for row in methods)
            start = (
                "Nothing was found" if self.recommended == "unsteered" else "No gain is confirmed"
            )
            said = [
                f"{start}: {scores} {'are' if methods[1:] else 'is'} not above chance "
                f"({stats.chance(self.targets):.1%}) at p < {_LEVEL}."
            ]
        elif all(self._lead(method, "tf-idf") < 1 for method in methods):
            said.append(
                f"No method clearly beats TF-IDF ({self.accuracy('tf-idf'):.1%}), which needs "
                "no model."
            )
        said += [
            f"The train texts of {row} are not known, so its score may not be held-out."
            for row in self.brought
            if not self.evaluations[row][0].knows_train
        ]
        if stats.effective_size(self.targets) < _FEW:
            said.append(
                "There are too few held-out examples to tell much; cross-validate or add more."
            )
        return " ".join(said) + caveat_on(self.evaluations, ["unsteered", *methods])

    @property
    def recommendation(self) -> str:
        """`recommended` as a sentence, which withholds it unless the verdict agrees."""
        name, title = self.recommended, title_of(self.recommended)
        if name == "unsteered":
            if good := [title_of(row) for row in self.discoveries if self._is_a_gain(row)]:
                return (
                    "The train examples alone are too few to recommend a method, though the scores "
                    f"favour {' and '.join(good)}."
                )
            return "No steering is recommended."
        if self._above_chance(name) and self.accuracy(name) >= self.accuracy("unsteered"):
            return f"Recommended, from the train examples alone: {title}."
        return (
            f"No steering is recommended: the train examples pointed to {title}, and the held-out "
            "examples do not bear that out."
        )

    def summary(self) -> str:
        return self.verdict

    def to_frame(self) -> pd.DataFrame:
        """A row per method and control, averaged over the train sets.

        `low` and `high` are the 95% interval over held-out examples; `fold_sd` is the spread that
        the choice of train examples causes. For the random directions, both take in the draws.
        """
        rows = []
        for row, evaluations in self.evaluations.items():
            measures = pd.DataFrame([one.measures() for one in evaluations])
            accuracies = measures["balanced_accuracy"]
            low, high = stats.accuracy_interval(self._correct(row), self.targets)
            if row == "random":
                low, high = min(low, accuracies.min()), max(high, accuracies.max())
            norms = [found.steering.relative_norm for found in self.discoveries.get(row, ())]
            extra = {
                "low": low,
                "high": high,
                "fold_sd": accuracies.std(),
                "p_vs_unsteered": np.nan if row == "unsteered" else self.p_value(row, "unsteered"),
                "p_vs_bias": np.nan if row == "bias" else self.p_value(row),
                "relative_norm": np.mean(norms) if norms else self.brought.get(row, np.nan),
            }
            rows.append({"method": row, **measures.mean().to_dict(), **extra})
        return pd.DataFrame(rows)

    def overview(self) -> pd.DataFrame:
        columns = ["method", "balanced_accuracy", "low", "high", "auroc", "p_vs_bias", "kl"]
        return self.to_frame()[[*columns, "relative_norm", "top_is_label"]]

    @plots.sized
    def plot(self) -> Any:
        return plots.comparison(self.to_frame(), stats.chance(self.targets), looks())

    def _row(self, row: str) -> tuple[Evaluation, ...]:
        check_choice("row", row, self.evaluations)
        return self.evaluations[row]

    def _correct(self, row: str) -> stats.Correct:
        return np.stack([one.correct[one.counted] for one in self._row(row)])

    def _above_chance(self, row: str) -> bool:
        return stats.above_chance(self._correct(row), self.targets, 1 - _LEVEL)

    def _is_a_gain(self, row: str) -> bool:
        return self._above_chance(row) and self._lead(row, "unsteered") > 0

    def _lead(self, row: str, other: str) -> int:
        """1 if clearly ahead, -1 if clearly behind, and 0 if that cannot be told."""
        clear = self.p_value(row, other) < _LEVEL
        return int(np.sign(self.accuracy(row) - self.accuracy(other))) if clear else 0

    def _judged(self, method: str) -> str:
        start = sentence(f"{title_of(method)} scores {self.accuracy(method):.1%}")
        bias = f"the bias control ({self.accuracy('bias'):.1%}, p = {self.p_value(method):.2g})"
        if self._lead(method, "unsteered") < 0:
            return f"{start}, which is worse than no steering."
        if not self._above_chance(method):
            return f"{start}, which is not above chance at p < {_LEVEL}."
        if not self._lead(method, "unsteered"):
            return f"{start}, which is no clear gain over no steering."
        return {
            1: f"{start} and beats {bias}.",
            0: f"{start} and does not beat {bias}: a shift of the label logits may do as well.",
            -1: f"{start} and does not beat {bias}: a shift of the label logits does better.",
        }[self._lead(method, "bias")]


def caveat_on(scores: Scores, rows: list[str]) -> str:
    """`label_caveat` for some rows of a table."""
    shares = {row: pd.Series([one.top_is_label for one in scores[row]]).mean() for row in rows}
    return label_caveat({title_of(row): share for row, share in shares.items()})
