"""Options that several commands share, and the objects that they describe."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from noir_lens.cli.entry import app
from noir_lens.cli.places import RunFolder
from noir_lens.core.messages import NoirLensError, log, notify

if TYPE_CHECKING:
    from noir_lens.tasks.task import Task

Seed = Annotated[int, Option(min=0, help="Decides the split and every other draw.")]
Methods = Annotated[
    list[str] | None,
    Option(
        help="deep-noir, relay, gradient, repe, repe-grid or random-search; may be repeated.  "
        "[default: the first two]"
    ),
]
TrainSize = Annotated[int, Option(help="Class-balanced examples to train on.")]
MaxHeldOut = Annotated[int, Option(help="Score at most this many examples, balanced by class.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result in that place.")]


@dataclass(frozen=True)
class SourceOptions:
    data: Annotated[str, Argument(help="A file or folder, hf:NAME, or a built-in task.")]
    text: Annotated[str | None, Option(help="The column of texts: a name, or a number from 0.")] = (
        None
    )
    sep: Annotated[str | None, Option(help="Between columns: a character, tab, or none.")] = None
    encoding: Annotated[str | None, Option(help="The file's encoding, such as cp1250.")] = None
    header: Annotated[bool | None, Option(help="Whether a row names the columns.")] = None
    header_row: Annotated[int | None, Option(min=0, help="That row's number, from 0.")] = None
    sheet: Annotated[str | None, Option(help="A sheet's name, or its number from 0.")] = None

    def reading(self) -> dict[str, Any]:
        header = self.header if self.header_row is None else self.header_row
        plain = {name: getattr(self, name) for name in ("text", "sep", "encoding", "sheet")}
        return plain | {"header": header}


@dataclass(frozen=True)
class DataOptions(SourceOptions):
    label: Annotated[str | None, Option(help="The column of labels.")] = None
    label_map: Annotated[
        str | None, Option(help="Words for labels: 0=negative,1=positive. -1= drops that label.")
    ] = None
    template: Annotated[
        str | None,
        Option(
            help="The prompt, with {text} or the names of columns in braces. \\n is a new line. "
            "Or chat messages, as JSON."
        ),
    ] = None
    template_file: Annotated[Path | None, Option(help="A file that holds the template.")] = None
    chat: Annotated[bool | None, Option(help="Put the prompt in the model's chat format.")] = None
    prepend_bos: Annotated[
        bool | None, Option(help="Start with the BOS token.  [default: as the model's]")
    ] = None
    max_text_tokens: Annotated[int | None, Option(help="Cut texts here.  [default: 512]")] = None

    def load(self, **task_options: Any) -> "Task":
        from noir_lens.tasks.task import check_task

        check_task(task := self._read(**task_options))
        return task

    def _read(self, **task_options: Any) -> Any:
        from noir_lens.readers import load_task

        given = {
            "template": self._template(),
            "chat": self.chat,
            "prepend_bos": self.prepend_bos,
            "max_text_tokens": self.max_text_tokens,
        }
        options = task_options | {name: value for name, value in given.items() if value is not None}
        options |= self.reading()
        return load_task(self.data, label=self.label, label_map=self._label_map(), **options)

    def _template(self) -> Any:
        from noir_lens.readers.files import read_texts

        if self.template_file is None:
            return self.template and parse_template(self.template)
        if self.template is not None:
            raise NoirLensError("There are two templates; give --template or --template-file.")
        try:
            (content,) = read_texts([self.template_file.expanduser()])
        except OSError as error:
            raise NoirLensError(
                f"Cannot read {self.template_file} ({error.strerror}); check the path."
            ) from error
        return parse_template(content.removesuffix("\n"), typed=False)

    def _label_map(self) -> dict[str, str | None] | None:
        if self.label_map is None:
            return None
        pairs = [
            [side.strip() for side in pair.split("=", 1)] for pair in self.label_map.split(",")
        ]
        if not all(len(pair) == 2 and pair[0] for pair in pairs):
            raise NoirLensError(
                f"Cannot read --label-map {self.label_map!r}; write it as 0=negative,1=positive."
            )
        return {label: word or None for label, word in pairs}


@dataclass(frozen=True)
class ExampleOptions(DataOptions):
    """For the commands that also take completions."""

    prompt: Annotated[str | None, Option(help="Completions: the column of prompts.")] = None
    answer: Annotated[str | None, Option(help="Completions: the column of answers.")] = None
    rival: Annotated[str | None, Option(help="Completions: the column of wrong answers.")] = None
    corrupted: Annotated[
        str | None, Option(help="Completions: the column of corrupted prompts, or their template.")
    ] = None
    skip_unusable: Annotated[
        bool, Option("--skip-unusable", help="Set aside completions that the model cannot take.")
    ] = False

    def load(self, **task_options: Any) -> Any:
        columns = {name: getattr(self, name) for name in ("prompt", "answer", "rival")}
        corrupted = self.corrupted and parse_template(self.corrupted)
        return self._read(**columns, corrupted=corrupted, **task_options)

    def sample(self, task: Any, model: Any, at_most: int, seed: int) -> Any:
        """Up to `at_most` distinct examples, balanced by class. Says how many."""
        from noir_lens.tasks.completions import Completions

        if isinstance(task, Completions) and self.skip_unusable:
            task = task.usable(model)
        elif isinstance(task, Completions):
            task.tokens(model)  # so that an unusable row is named by its place in the file
        sample = task.distinct().balanced(at_most, seed)
        how = "" if isinstance(task, Completions) else ", balanced by class"
        notify(f"Reading {len(sample)} of the {len(task)} examples{how}.")
        return sample


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str | None,
        Option(help="A hub name or a folder.  [default: gpt2, or a saved steering's own]"),
    ] = None
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1, or auto for all GPUs.")] = None
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    load_in_4bit: Annotated[bool, Option("--4bit", help="Quantise with bitsandbytes.")] = False
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code from the hub.")
    ] = False

    def load(self, default: str = "gpt2") -> Any:
        options = dict(vars(self))
        name = options.pop("model") or default
        log.info(f"Loading {name}.")
        from noir_lens.model.loading import load_model

        return load_model(name, **options)


@dataclass(frozen=True)
class OutputOptions:
    out: Annotated[
        Path | None, Option(help="The folder for results.  [default: a new one in noir-lens-out/]")
    ] = None
    overwrite: Overwrite = False
    as_json: AsJson = False

    def folder(self, name: str, files: dict[str, str], *reads: str | Path | None) -> RunFolder:
        return RunFolder(self.out, name, files, self.overwrite, reads)


def parse_template(text: str, typed: bool = True) -> Any:
    """Chat messages if this is a JSON list of objects. In a `typed` prompt, `\\n` is a new line."""
    if not re.match(r"""\s*\[\s*\{\s*["']""", text):
        return text.replace("\\n", "\n") if typed else text
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise NoirLensError(
            f"The template's messages are not valid JSON ({error}); write them as "
            '[{"role": "user", "content": "Review: {text}"}].'
        ) from error


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command. A parameter that is a dataclass becomes one option per field."""
    declared = signature(function).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in declared.items() if is_dataclass(p.annotation)
    }
    parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for name, own in declared.items()
        for parameter in (signature(groups[name]).parameters.values() if name in groups else [own])
    ]

    @wraps(function)
    def run(**given: Any) -> None:
        made = {
            name: group(**{field.name: given.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        function(**made, **given)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command()(run)
    return function
