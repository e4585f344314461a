"""From texts to the exact tokens that a model is given, and the token that scores each label."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from noir_lens.core.messages import NoirLensError, listing
from noir_lens.core.storage import Saved
from noir_lens.tasks import chats
from noir_lens.tasks.cutting import shortened
from noir_lens.tasks.stand_ins import LEGEND_TITLE, choose_stand_ins, gap_after, with_legend
from noir_lens.tasks.templates import Page, Template, escaped, field_names, filled, marked, page_of
from noir_lens.tasks.texts import fields_of, text_of
from noir_lens.tasks.tokenizing import fill, tokenize

if TYPE_CHECKING:  # it imports torch, which reading and dividing data should not wait for
    import noir_lens.tasks.objectives

SLOT = "{text}"
MAX_TEXT_TOKENS = 512
# Tokens can split differently where a text meets the template.
_SEAM_TOKENS = 4
_LEAST_ROOM = 1 / 8  # the share of the context that a legend must leave for the text
_OPTIONS = ("classes", "template", "chat", "prepend_bos", "max_text_tokens")


@dataclass(frozen=True)
class Prompts:
    """Tokenised prompts. The answer position is the last token of each."""

    tokens: list[list[int]]
    objective: "noir_lens.tasks.objectives.Objective"
    frame: tuple[int, int]
    """How many of the template's tokens come before the text, and how many after it."""
    n_cut: int = 0
    format: "PromptFormat | None" = field(default=None, compare=False, repr=False)
    """The format that made them, with its page as it was rendered at the time."""
    corrupted: list[list[int]] | None = None
    """A second prompt of the same length for each, from which patching takes activations."""

    def take(self, rows: Sequence[int]) -> "Prompts":
        tokens, corrupted = (x and [x[row] for row in rows] for x in (self.tokens, self.corrupted))
        objective = self.objective.take(rows)
        return replace(self, tokens=tokens or [], objective=objective, corrupted=corrupted)


@dataclass(frozen=True)
class PromptFormat(Saved, tag="prompt-format"):
    """All that decides a prompt, apart from its text. `None` leaves a choice open."""

    classes: tuple[str, ...]
    template: Template | None = None
    chat: bool | None = None
    prepend_bos: bool | None = None
    max_text_tokens: int | None = None
    context: int | None = None
    """The most tokens that the model takes."""
    page: Page = field(default=(), compare=False)
    """The prompt as it was rendered. A chat template may put the date in it."""
    bos: str | None = None
    """The token that `prepend_bos` puts first, or "" if the tokenizer had none."""
    codes: tuple[str, ...] = ()
    """What continues the page for each class, if the labels themselves start too much alike."""
    keeps_end: bool = True
    """Whether a long text loses its middle. If not, it loses its end."""
    finds_answer: bool = True
    """Whether a chat is scored at the final answer. If not, at the generation prompt."""

    @property
    def text_limit(self) -> int:
        return MAX_TEXT_TOKENS if self.max_text_tokens is None else self.max_text_tokens

    @property
    def fields(self) -> tuple[str, ...]:
        return field_names(self.template)

    @property
    def stand_ins(self) -> dict[str, str]:
        """The token that is scored in each label's place. Empty if the labels themselves are."""
        return {label: code.strip() for label, code in zip(self.classes, self.codes, strict=False)}

    def stand_in_notice(self) -> str:
        (label, code), *_ = self.stand_ins.items()
        explained = LEGEND_TITLE in "".join(self.page)
        legend = "A legend in the prompt lists them" if explained else "No legend fits the context"
        return (
            f"Some labels start with the same token, so a stand-in is scored for each, such as "
            f"{code!r} for {label!r}. {legend}; see task.scored_tokens(model)."
        )

    def options(self) -> dict[str, Any]:
        """This format as keywords of `Task`."""
        return {name: getattr(self, name) for name in _OPTIONS}

    def changed(self, **options: Any) -> "PromptFormat":
        """This format with other `options`. It keeps its page unless they would reword it."""
        changes = {name: value for name, value in options.items() if value != getattr(self, name)}
        if changes.keys() <= {"prepend_bos", "max_text_tokens"}:
            return replace(self, **changes)
        return PromptFormat(**self.options() | changes)

    def for_model(self, model: Any) -> "PromptFormat":
        """This format with every open choice made as a TransformerLens model would have it."""
        tokenizer = tokenizer_of(model)
        bos = model.cfg.default_prepend_bos if self.prepend_bos is None else self.prepend_bos
        contexts = (model.cfg.n_ctx, self.context if self.page else None)
        chosen = replace(
            self,
            prepend_bos=bool(bos),
            max_text_tokens=self.text_limit,
            context=min((n for n in contexts if n and n > 0), default=None),
            bos=(tokenizer.bos_token or "") if self.bos is None else self.bos,
        )
        return chosen if self.page or not self.classes else chosen._written(tokenizer)

    def encode(self, tokenizer: Any, texts: Sequence[str]) -> Prompts:
        """Each text's prompt, up to the token at which the labels part ways."""
        from noir_lens.tasks.objectives import AmongLabels

        if not texts:
            raise NoirLensError("There are no texts; give at least one.")
        if not self.classes:
            raise NoirLensError(
                "This steering has no labels or template; use it with apply, or with evaluate."
            )
        if not self.page:
            return self._written(tokenizer).encode(tokenizer, texts)
        label_ids, tail = self._parting(tokenizer)
        if len(set(label_ids)) < len(self.classes):
            raise NoirLensError(
                f"This tokenizer cannot tell the labels {listing(self.classes)} apart in the "
                "prompt that was fitted; use the tokenizer of the model that it was fitted on."
            )
        # A prompt is tokenised with a label after it, which is then taken off: a closing space
        # or a word that all labels share thus lands where the tokenizer would put it.
        names = self.fields
        given = [fields_of(text, names) for text in texts]
        rows = self._cut(tokenizer, given)
        answered = (*self.page[:-1], self.page[-1] + self._answers[0])
        probes = [dict.fromkeys(names, word) for word in ("the", "7")]
        whole = self._with_bos(tokenizer, fill(tokenizer, answered, probes + rows))
        one, other, *tokens = (row[:-tail] for row in whole)
        if not all(tokens):
            raise NoirLensError("A text is empty and so is the template; remove the empty text.")
        frame = common_start([one, other]), common_start([one[::-1], other[::-1]])
        n_cut = sum(short != full for short, full in zip(rows, given, strict=True))
        return Prompts(tokens, AmongLabels(label_ids), frame, n_cut, self)

    def cut(self, tokenizer: Any, texts: Sequence[str], reserve: int = 0) -> list[str]:
        """The texts, cut to `max_text_tokens` and to the model's room less `reserve` tokens."""
        names = self.fields
        rows = self._cut(tokenizer, [fields_of(text, names) for text in texts], reserve)
        return [text_of(fields) for fields in rows]

    def _cut(
        self, tokenizer: Any, rows: list[dict[str, str]], reserve: int = 0
    ) -> list[dict[str, str]]:
        limit = self.text_limit
        if self.context:
            taken, uses = self._length(tokenizer), Counter(self.page[1::2])
            room = (self.context - taken) // max(uses.values()) - _SEAM_TOKENS * len(uses)
            limit = min(limit, room - reserve)
            if limit < 1:
                raise NoirLensError(
                    f"The template takes {taken} of the model's {self.context} tokens and leaves "
                    "no room for the text; shorten it."
                )
        return [
            fields
            if len(" ".join(fields.values()).encode(errors="replace")) < limit
            else shortened(tokenizer, fields, limit, keep_end=self.keeps_end)
            for fields in rows
        ]

    def _written(self, tokenizer: Any) -> "PromptFormat":
        """This format with its page, and with stand-ins if the tokenizer needs them."""
        has_chat = bool(getattr(tokenizer, "chat_template", None))
        chat = self.chat
        if chat is None:
            chat = has_chat if self.template is None else not isinstance(self.template, str)
        if chat and not has_chat:
            raise NoirLensError(
                "This model has no chat template; give the template as one string, and leave "
                "the chat option out."
            )
        *others, last = map(escaped, self.classes)
        named = self._asking(f"Is this text {', '.join(others)} or {last}?", chat)
        named = replace(named, page=named._render(tokenizer, {}))
        if len(set(named._parting(tokenizer)[0])) == len(self.classes):
            return named

        coded = self._asking("Which label fits this text?", chat)
        bare = coded._render(tokenizer, {})
        coded = replace(coded, codes=choose_stand_ins(tokenizer, bare, self.classes))
        coded = replace(coded, page=coded._render(tokenizer, coded.stand_ins))
        crowded = self.context and coded._length(tokenizer) > (1 - _LEAST_ROOM) * self.context
        return replace(coded, page=bare) if crowded else coded

    def _asking(self, question: str, chat: bool) -> "PromptFormat":
        default = f"Text: {SLOT}\nQuestion: {question}\nAnswer:"
        return replace(self, template=self.template or default, chat=chat)

    def _render(self, tokenizer: Any, legend: Mapping[str, str]) -> Page:
        """The template as the model reads it."""

        def explained(text: str) -> str:
            return with_legend(tokenizer, text, legend) if legend else text

        template = self.template or SLOT
        if isinstance(template, str):
            text = explained(marked(template))
            if not self.chat:
                return page_of(text)
            messages = chats.as_messages(text)
        else:
            turns = [{**turn, "content": marked(turn["content"])} for turn in template]
            for turn in turns[:-1]:
                if turn["role"] == "assistant":  # the examples answer as the legend asks
                    turn["content"] = legend.get(turn["content"].strip(), turn["content"])
            first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
            first["content"] = explained(first["content"])
            messages = turns
        page = page_of(chats.rendered(tokenizer, messages, find_answer=self.finds_answer))
        if lost := [name for name in self.fields if name not in page[1::2]]:
            raise NoirLensError(
                f"This model's chat template drops the message with {listing(lost)}; "
                "move that field to a user message."
            )
        return page

    @property
    def _answers(self) -> tuple[str, ...]:
        return self.codes or tuple(gap_after(self.page) + label for label in self.classes)

    def _parting(self, tokenizer: Any) -> tuple[tuple[int, ...], int]:
        """The tokens at which the answers part ways, and the first answer's length from there."""
        prompt = filled(self.page, dict.fromkeys(self.page[1::2], "the"))
        rows = tokenize(tokenizer, [prompt + answer for answer in self._answers])["input_ids"]
        shared = common_start(rows)
        return tuple(row[shared] for row in rows if row[shared:]), len(rows[0]) - shared

    def _length(self, tokenizer: Any) -> int:
        """The tokens that the page and the longest answer take."""
        longest = max(self.stand_ins.values() or self.classes, key=len)
        empty = tokenize(tokenizer, f"{''.join(self.page[::2])} {longest}")["input_ids"]
        return len(self._with_bos(tokenizer, [empty])[0])

    def _with_bos(self, tokenizer: Any, rows: list[list[int]]) -> list[list[int]]:
        # Format 1 kept no BOS. TransformerLens gives a tokenizer that has none its EOS as one.
        token = (tokenizer.bos_token or tokenizer.eos_token) if self.bos is None else self.bos
        if not (self.prepend_bos and token):
            return rows
        bos = tokenizer.convert_tokens_to_ids(token)
        return [row if row[:1] == [bos] else [bos, *row] for row in rows]


def lone_prompt(model: Any, prompt: str, prepend_bos: bool | None = None) -> Prompts:
    """One prompt exactly as typed, of which nothing is asked."""
    from noir_lens.tasks.objectives import AmongLabels

    chosen = PromptFormat((), SLOT, False, prepend_bos).for_model(model)
    (tokens,) = chosen._with_bos(model.tokenizer, [tokenize(model.tokenizer, prompt)["input_ids"]])
    if not 0 < len(tokens) <= (chosen.context or len(tokens)):
        raise NoirLensError(
            f"The prompt has {len(tokens):,} tokens, and the model takes 1 to {chosen.context}; "
            "change its length."
        )
    return Prompts([tokens], AmongLabels(()), (0, 0))


def common_start(rows: Sequence[list[int]]) -> int:
    """How many tokens all rows start with."""
    extremes = zip(min(rows), max(rows), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], extremes))


def tokenizer_of(model: Any) -> Any:
    if getattr(model, "tokenizer", None) is None or not hasattr(model, "cfg"):
        raise NoirLensError(
            f"Expected a TransformerLens model with a tokenizer, not this {type(model).__name__}; "
            "get one from noir_lens.load_model(name)."
        )
    return model.tokenizer
