"""Both methods on multiple-choice questions, where the label is no property of the text."""

import re
from typing import Any

from noir_lens.core.messages import NoirLensError, listing, notify
from noir_lens.experiments.comparison import compare
from noir_lens.experiments.verdicts import Comparison
from noir_lens.tasks.task import Task, check_task

TEMPLATE = "Question: {text}\nAnswer:"


def compare_on_questions(
    model: Any,
    task: Task,
    *,
    train_size: int = 50,
    folds: int = 1,
    max_held_out: int = 200,
    seed: int = 0,
) -> Comparison:
    """`compare`, on texts that list their options ("A. iron") and labels that name one ("A").

    A question that would lose an option to `max_text_tokens` is set aside.

    Args:
        model: A TransformerLens model.
        task: Labelled texts.
        train_size: How many class-balanced examples each train set has.
        folds: How many disjoint train sets to fit on.
        max_held_out: The most other examples to score.
        seed: Decides every random draw.
    """
    check_task(task)
    task = task.replace(template=task.template or TEMPLATE)
    options = [re.compile(rf"(?<!\w){re.escape(label)}[.):]") for label in task.classes]
    shown = task.format.for_model(model).cut(model.tokenizer, task.texts)
    whole = [
        text == full and all(option.search(text) for option in options)
        for text, full in zip(shown, task.texts, strict=True)
    ]
    if not any(whole):
        raise NoirLensError(
            f"No text lists the options {listing(task.classes)} within max_text_tokens; write "
            f"each question with a line such as '{task.classes[0]}. iron' for every option."
        )
    if not all(whole):
        notify(f"Set aside {whole.count(False)} question(s) that are too long or lack an option.")
    return compare(
        model, task[whole], train_size=train_size, folds=folds, max_held_out=max_held_out, seed=seed
    )
