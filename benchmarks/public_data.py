"""The public data sets, and the prompt that each is measured with."""

from pathlib import Path

import noir_lens as nl

MAX_TEXT_TOKENS = 96
_SPAM = "Message: {text}\nQuestion: Is this message spam or ham?\nAnswer:"
TEMPLATES = {
    "sms_spam": _SPAM,
    "email_spam": _SPAM,
    "sst2": "Review: {text}\nQuestion: Is this review positive or negative?\nAnswer:",
    "subj": "Sentence: {text}\nQuestion: Is this sentence objective or subjective?\nAnswer:",
    "ag_news": (
        "Article: {text}\n"
        "Question: Is this article about world, sports, business or technology?\nAnswer:"
    ),
    "mcq": "Question: {text}\nAnswer:",
}


def path(folder: Path | str, name: str) -> Path:
    """Where a set is kept: a UTF-8 table with the columns `text,label`."""
    return Path(folder) / f"{name}.csv"


def load(folder: Path | str, name: str, **task_options) -> nl.Task:
    """A whole set, with its template and its texts cut at `MAX_TEXT_TOKENS`, unless overridden."""
    defaults = {"template": TEMPLATES[name], "max_text_tokens": MAX_TEXT_TOKENS}
    return nl.load_task(path(folder, name), **defaults | task_options)
