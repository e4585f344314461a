"""Putting a template into a model's chat format, up to where its final answer starts."""

import re
from typing import Any

from jinja2 import TemplateError

from noir_lens.core.messages import NoirLensError, first_line
from noir_lens.tasks.templates import Messages, page_of

_ANSWER = "\U000f0001"  # private use, so no template holds it
_OPEN_TAG = re.compile(r"<([\w:]+)>\s*$")


def as_messages(request: str) -> Messages:
    """A marked template as a user's turn. A closing cue, such as "Answer:", opens the reply."""
    before, _, cue = request.rpartition("\n")
    if len(page_of(cue)) > 1 or not cue.rstrip().endswith((":", "\N{FULLWIDTH COLON}")):
        return [{"role": "user", "content": request}]
    return [{"role": "user", "content": before}, {"role": "assistant", "content": cue}]


def rendered(tokenizer: Any, messages: Messages, find_answer: bool) -> str:
    """The chat as the model reads it. A last message of the assistant's is left open."""
    turns, opening = list(messages), ""
    if turns[-1]["role"] == "assistant":
        opening = turns.pop()["content"]
    try:
        chat = _apply(tokenizer, turns)
    except (TemplateError, ValueError, IndexError) as error:
        raise NoirLensError(
            f"This model's chat template refuses these messages ({first_line(error)}); "
            "change their roles or their order."
        ) from error
    if find_answer:
        ending = page_of(chat)[-1]
        chat = chat.removesuffix(ending) + _up_to_answer(tokenizer, turns, ending)
    return chat + opening


def _up_to_answer(tokenizer: Any, turns: Messages, ending: str) -> str:
    """What follows the last field up to the final answer, given the generation prompt's `ending`.

    That may stop short of the answer's channel, or inside a block for thinking. How the chat
    template writes a finished answer shows which.
    """
    try:
        finished = _apply(tokenizer, [*turns, {"role": "assistant", "content": _ANSWER}], False)
        thinking = page_of(_apply(tokenizer, turns, think=True))[-1]
        asked = page_of(_apply(tokenizer, turns, reply=False))[-1]
    except TemplateError:
        return ending
    answered, found, _ = page_of(finished)[-1].partition(_ANSWER)
    shared = next(n for n in range(len(ending), -1, -1) if answered.startswith(ending[:n]))
    extra = ending[shared:]
    if not found or (extra and shared <= len(asked)):  # its history is no guide to its replies
        return ending
    if tag := _OPEN_TAG.search(extra):
        return f"{ending}\n</{tag[1]}>\n\n"
    # A template that can turn thinking off may do so with an empty block that history lacks.
    skips_thinking = extra and (thinking != ending or "</" in extra)
    return ending if skips_thinking else answered


def _apply(tokenizer: Any, turns: Messages, reply: bool = True, think: bool = False) -> str:
    options = {"add_generation_prompt": reply, "enable_thinking": think}
    return str(tokenizer.apply_chat_template(list(turns), tokenize=False, **options))
