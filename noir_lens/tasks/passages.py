"""Texts and chats as tokens, divided into what a model is given and what it writes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError
from noir_lens.core.storage import Saved
from noir_lens.tasks import chats
from noir_lens.tasks.prompts import SLOT, PromptFormat, tokenizer_of
from noir_lens.tasks.templates import Messages, marked, page_of
from noir_lens.tasks.texts import checked_texts
from noir_lens.tasks.tokenizing import fill, tokenize

Texts = Iterable[Any]
"""Each is a string, or a list of chat messages."""

_REQUEST = "Write a few sentences."


@dataclass(frozen=True)
class Passage(Saved, tag="passage"):
    given: list[int]
    """A chat up to its last reply, or what a plain text starts with. Never empty."""
    written: list[int]


def writing_format(model: Any, chat: bool | None) -> PromptFormat:
    """By default, a model that has a chat template writes in it."""
    has_chat = bool(getattr(tokenizer_of(model), "chat_template", None))
    if chat and not has_chat:
        raise NoirLensError("This model has no chat template; give strings, and no chat option.")
    return PromptFormat((), SLOT, has_chat if chat is None else chat).for_model(model)


def as_chats(texts: Texts, chat: bool, role: str) -> list[Messages]:
    """Each text as messages. In a `chat` a string has the `role`, and otherwise it is a reply."""
    items = [texts] if isinstance(texts, str) else list(texts)
    if isinstance(texts, str | pd.DataFrame) or any(isinstance(x, Mapping) for x in items):
        raise NoirLensError(
            "Expected a list of texts; give a list or a column of strings, or a list in which each "
            "chat is a list of messages."
        )
    asked = [{"role": "user", "content": _REQUEST}] if chat and role == "assistant" else []
    strings = checked_texts("" if isinstance(x, list | tuple) else x for x in items)
    return [
        [{**turn, "content": checked_texts([turn["content"]])[0]} for turn in _checked(item)]
        if isinstance(item, list | tuple) and item
        else [*asked, {"role": role if chat else "assistant", "content": string}]
        for item, string in zip(items, strings, strict=True)
    ]


def _checked(chat: Sequence[Any]) -> Messages:
    if not all(isinstance(x, Mapping) and {"role", "content"} <= x.keys() for x in chat):
        raise NoirLensError(
            'A chat is a list of messages; write each as {"role": "user", "content": "Hello"}.'
        )
    return chat


def passage_of(model: Any, form: PromptFormat, messages: Messages) -> Passage:
    """A last message of the assistant's is what is written. With no other, it is plain text."""
    tokenizer, turns = model.tokenizer, list(messages)
    reply = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
    given: list[int] = []
    if turns:
        writing_format(model, chat=True)
        # As fields, so that a special token's name in a message stays text.
        slots = [{**turn, "content": marked(f"{{m{n}}}")} for n, turn in enumerate(turns)]
        page = page_of(chats.rendered(tokenizer, slots, find_answer=True))
        (given,) = fill(tokenizer, page, [{f"m{n}": t["content"] for n, t in enumerate(turns)}])
    elif form.prepend_bos and form.bos:
        given = [tokenizer.convert_tokens_to_ids(form.bos)]
    written = tokenize(tokenizer, reply, plain=True)["input_ids"]
    return Passage(given, written) if given else Passage(written[:1], written[1:])


def check_length(form: PromptFormat, given: list[int], more: int) -> None:
    if not given:
        raise NoirLensError("A prompt is empty, and this model has no start token; give it a word.")
    if form.context and len(given) + more > form.context:
        raise NoirLensError(
            f"A prompt of {len(given):,} tokens and {more:,} more after it do not fit the model's "
            f"{form.context:,}; shorten it, or ask for fewer tokens."
        )
