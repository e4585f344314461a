"""Prompts that each have their own answer: indirect objects, facts, agreement, A/B questions."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from noir_lens.core.messages import NoirLensError, notify
from noir_lens.tasks import copies
from noir_lens.tasks.continuations import Continued, Words, continued
from noir_lens.tasks.examples import Examples
from noir_lens.tasks.prompts import SLOT, PromptFormat, Prompts, tokenizer_of
from noir_lens.tasks.texts import checked_texts


class Completions(Examples):
    """Prompts that are used as typed, each with the word that should come next.

    The *margin* is the answer's log-probability less the rival's.

    Args:
        prompts: The texts to continue.
        answers: For each prompt, a word, which is scored by its first token, or a list of words
            whose probabilities add.
        rivals: The wrong answers, in the same form. By default, the likeliest token that is no
            answer.
        corrupted: A second prompt for each, of as many tokens, from which patching takes its
            activations.
        prepend_bos: Whether the BOS token comes first. By default, as TransformerLens has it for
            the model.
        name: What results and figures call it.
    """

    def __init__(
        self,
        prompts: Iterable[str],
        answers: Iterable[Any],
        *,
        rivals: Iterable[Any] | None = None,
        corrupted: Iterable[str] | None = None,
        prepend_bos: bool | None = None,
        name: str = "completions",
    ) -> None:
        self.prompts = self.texts = checked_texts(prompts)
        self.answers = _checked_words(answers, "answer")
        self.rivals = None if rivals is None else _checked_words(rivals, "rival")
        self.corrupted = None if corrupted is None else checked_texts(corrupted)
        self.prepend_bos, self.name = prepend_bos, name
        self.format = PromptFormat((), SLOT, False, prepend_bos)
        self.class_shares = np.array([0.0, 1.0])
        for kind, column in self._columns().items():
            if len(column) != len(self.prompts):
                raise NoirLensError(
                    f"There are {len(self.prompts)} prompts and {len(column)} in {kind}; "
                    "give one for each prompt."
                )

    @cached_property
    def labels(self) -> tuple[str, ...]:  # type: ignore[override]
        """Each row's answer and rival in one string. Rows that differ in it are no copies."""
        rivals = self.rivals or [""] * len(self)
        return tuple(map(repr, zip(self.answers, rivals, strict=True)))

    @property
    def classes(self) -> tuple[str, ...]:
        return "rival", "answer"

    @property
    def targets(self) -> Int[np.ndarray, " example"]:
        return np.ones(len(self), np.int64)

    @cached_property
    def cores(self) -> Int[np.ndarray, "example core"]:
        """Prompts are made to differ by one name or word, so only the very same one is a copy."""
        return copies.wholes(self.prompts)

    def __repr__(self) -> str:
        kinds = {"rivals": self.rivals, "corrupted prompts": self.corrupted}
        has = " and ".join(kind for kind, column in kinds.items() if column is not None)
        return f"Completions({self.name!r}: {len(self)} prompts{f', with {has}' if has else ''})"

    def replace(self, **changes: Any) -> "Completions":
        """A copy with some of the constructor's arguments changed."""
        settings: dict[str, Any] = {"prepend_bos": self.prepend_bos, "name": self.name}
        return Completions(**self._columns() | settings | changes)

    def to_frame(self) -> pd.DataFrame:
        """A row per prompt."""
        return pd.DataFrame({kind.removesuffix("s"): x for kind, x in self._columns().items()})

    def tokens(self, model: Any) -> list[list[int]]:
        """One list of token ids per row: exactly the prompt that the model is given."""
        return self.tokenized(model).tokens

    def scored_tokens(self, model: Any) -> pd.DataFrame:
        """A row per prompt: its text as the model is given it, and the tokens that are scored."""
        decode, rows = model.tokenizer.decode, self._continued(model)
        cells = [
            (decode(x.tokens), *([decode([i]) for i in ids] for ids in (x.answer, x.rival)))
            for x in rows
        ]
        return pd.DataFrame(cells, columns=["prompt", "answer", "rival"])

    def tokenized(self, model: Any) -> Prompts:
        from noir_lens.tasks.objectives import AnswerOrRival

        if not len(self):
            raise NoirLensError("There are no prompts; give at least one.")
        rows = self._continued(model)
        if bad := [number for number, row in enumerate(rows) if row.problem]:
            others = f" ({len(bad)} of the {len(rows)} rows cannot be used)" if bad[1:] else ""
            raise NoirLensError(
                f"In row {bad[0]}, {self.prompts[bad[0]]!r:.50}, {rows[bad[0]].problem}{others}; "
                "reword it, or set such rows aside with task.usable(model) or --skip-unusable."
            )
        rivals = None if self.rivals is None else [row.rival for row in rows]
        return Prompts(
            [row.tokens for row in rows],
            AnswerOrRival([row.answer for row in rows], rivals),
            frame=(1, 1),
            format=self.format.changed(prepend_bos=self._starts_with_bos(model)),
            corrupted=None if self.corrupted is None else [row.corrupted for row in rows],
        )

    def usable(self, model: Any) -> "Completions":
        """The rows that this model can be given. Says how many others there are, and why."""
        problems = [row.problem for row in self._continued(model)]
        if bad := [number for number, problem in enumerate(problems) if problem]:
            why = f"in row {bad[0]}, {problems[bad[0]]}"
            if len(bad) == len(self):
                raise NoirLensError(f"No row can be used: {why}; reword the prompts or answers.")
            notify(f"Set aside {len(bad)} of the {len(self)} rows; {why}.")
        return self[[not problem for problem in problems]]

    def _continued(self, model: Any) -> list[Continued]:
        tokenizer, nothing = tokenizer_of(model), [None] * len(self)
        bos = tokenizer.bos_token_id if self._starts_with_bos(model) else None
        rows = zip(
            self.prompts,
            self.answers,
            self.rivals or nothing,
            self.corrupted or nothing,
            strict=True,
        )
        return continued(tokenizer, list(rows), bos, model.cfg.n_ctx)

    def _starts_with_bos(self, model: Any) -> bool:
        return bool(model.cfg.default_prepend_bos if self.prepend_bos is None else self.prepend_bos)

    def _conflicting(self) -> Bool[np.ndarray, " example"]:
        return np.zeros(len(self), bool)  # one prompt may well be asked about several pairs

    def _columns(self) -> dict[str, Any]:
        given = {"prompts": self.prompts, "answers": self.answers}
        given |= {"rivals": self.rivals, "corrupted": self.corrupted}  # type: ignore[dict-item]
        return {kind: column for kind, column in given.items() if column is not None}

    def _take(self, rows: Sequence[int]) -> "Completions":
        return self.replace(**{kind: [x[i] for i in rows] for kind, x in self._columns().items()})


def _checked_words(column: Iterable[Any], kind: str) -> tuple[Words, ...]:
    if isinstance(column, str):
        raise NoirLensError(f"Expected a list of {kind}s, not one string; put it in a list.")
    checked: list[Words] = []
    for row, cell in enumerate(column):
        words = tuple(cell) if isinstance(cell, Iterable) and not isinstance(cell, str) else (cell,)
        if not words or not all(isinstance(word, str) and word for word in words):
            raise NoirLensError(
                f"The {kind} in row {row} is {cell!r:.40}; give a word, or a list of words."
            )
        checked.append(str(cell) if isinstance(cell, str) else tuple(map(str, words)))
    return tuple(checked)
