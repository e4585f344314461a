"""The lens on one prompt, at every layer and position. It needs no data set."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.special import softmax

from noir_lens import plots
from noir_lens.core.messages import NoirLensError, notify
from noir_lens.engine.passes import choose_engine
from noir_lens.instruments.crystallization import Crystallizing, Draws, Progress, among_labels
from noir_lens.instruments.readings import ROWS_TO_UNEMBED, read_layers, streams_of
from noir_lens.instruments.tuned import TunedLens, reader_for
from noir_lens.model import as_network
from noir_lens.steering.base import Steering
from noir_lens.tasks.objectives import AmongLabels
from noir_lens.tasks.prompts import SLOT, Prompts, lone_prompt
from noir_lens.tasks.task import Task
from noir_lens.tasks.templates import escaped
from noir_lens.tasks.tokenizing import readable

_LIKELIEST = 3  # how many of the model's own top tokens stand in for labels, if none are given
_POSITIONS_SHOWN = 10


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PromptLens(Crystallizing, tag="prompt-lens"):
    """What the model would say next after each block. It holds the prompt, as `tokens`."""

    model: str
    classes: tuple[str, ...]
    tokens: tuple[str, ...]
    logits: Float[np.ndarray, "1 layer label"]
    """At the answer position. As in a `Chronometry`, the first axis is the example's."""
    answer_mass: Float[np.ndarray, "1 layer"]
    """The labels' share of the whole vocabulary's probability."""
    top_ids: Int[np.ndarray, "layer pos"]
    top_probabilities: Float[np.ndarray, "layer pos"]
    vocabulary: dict[int, str]
    """The text of each of `top_ids`."""
    steered: bool = False
    tuned: bool = False
    """Whether the layers were read with a tuned lens, and not the logit lens."""

    @property
    def probabilities(self) -> Float[np.ndarray, "1 layer label"]:
        """The softmax over the labels."""
        return softmax(self.logits, axis=-1)

    @property
    def top_tokens(self) -> pd.DataFrame:
        """The likeliest next token, with a row for each layer and a column for each position."""
        texts = pd.DataFrame(self.top_ids).map(self.vocabulary.__getitem__)
        return texts.rename_axis(index="layer", columns="position")

    @property
    def answer(self) -> str:
        """The label that leads at the last layer."""
        return self.classes[self.logits[0, -1].argmax()]

    def summary(self) -> str:
        return (
            f"{self.model} answers {self.answer!r} ({self.probabilities[0, -1].max():.1%} among "
            f"the labels), and {self._where()}. The labels "
            f"hold {self.answer_mass[0, -1]:.1%} of its probability, and its top token is "
            f"{self.top_tokens.iloc[-1, -1]!r}."
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per layer, at the answer position."""
        pairs = zip(self.classes, self.probabilities[0].T, strict=True)
        columns = {"layer": np.arange(len(self.top_ids))} | {f"p_{name}": p for name, p in pairs}
        tops = self.top_tokens.iloc[:, -1].to_numpy()
        return pd.DataFrame(columns | {"answer_mass": self.answer_mass[0], "top_token": tops})

    @plots.sized
    def plot(self, positions: Any = slice(-_POSITIONS_SHOWN, None)) -> Any:
        """The labels' curve, above the top tokens at some `positions`: the last ten by default."""
        if isinstance(positions, Crystallizing):
            raise NoirLensError("The lens on one prompt cannot share a figure; plot each alone.")
        shown = np.atleast_1d(np.arange(len(self.tokens))[positions])
        if not len(shown):
            raise NoirLensError(f"The prompt has {len(self.tokens)} positions; choose among them.")
        return plots.prompt_lens(
            self.model + ", steered" * self.steered + ", tuned" * self.tuned,
            pd.DataFrame(self.probabilities[0], columns=list(self.classes)),
            self.crystallization_layer,
            pd.Series(self.tokens)[shown],
            self.top_tokens[shown],
            self.top_probabilities[:, shown],
        )

    @property
    def _counted(self) -> Int[np.ndarray, " row"]:
        return np.arange(1)

    def _progress(self, draws: Draws) -> Progress:
        return among_labels(self.logits, self.answer_mass, draws)


def read_prompt(
    model: Any,
    prompt: str,
    labels: Sequence[str] | None,
    steering: Steering | None,
    lens: TunedLens | None,
) -> PromptLens:
    """The lens on an ordinary call of the model, so that the user's own hooks take part."""
    net = as_network(model)
    prompts, read = _encoded(model, prompt, labels, steering), reader_for(net, lens)
    with net.evaluating():
        choose_engine(net, prompts)  # refuses a model whose logits the lens cannot follow
        with steering.apply(model) if steering else nullcontext():
            streams = streams_of(net, prompts.tokens[0])
        parts = streams.split(max(1, ROWS_TO_UNEMBED // net.n_layers), 1)
        tops = [read(part).softmax(-1).max(-1) for part in parts]
        label_ids = prompts.objective.candidates
        if labels is None:
            label_ids = tuple(net.logits(streams[-1, -1]).topk(_LIKELIEST).indices.tolist())
            labels = _distinct([model.tokenizer.decode([token]) for token in label_ids])
        objective = AmongLabels(label_ids, np.zeros(1, np.int64))
        logits, mass, *_ = read_layers(read, streams[None, :, -1], objective)
    chances, ids = (torch.cat(x, 1).numpy() for x in zip(*tops, strict=True))
    return PromptLens(
        model=net.name,
        classes=tuple(labels),
        tokens=readable(model.tokenizer, prompts.tokens[0]),
        logits=logits.numpy(),
        answer_mass=mass.numpy(),
        top_ids=ids,
        top_probabilities=chances,
        vocabulary={token: model.tokenizer.decode([token]) for token in np.unique(ids).tolist()},
        steered=steering is not None,
        tuned=lens is not None,
    )


def _distinct(texts: list[str]) -> list[str]:
    """Tokens that are parts of a character all read alike."""
    return [f"{x} #{i + 1}" if texts.count(x) > 1 else x for i, x in enumerate(texts)]


def _encoded(
    model: Any, prompt: str, labels: Sequence[str] | None, steering: Steering | None
) -> Prompts:
    if not prompt.strip():
        raise NoirLensError("The prompt is empty; give the text that the labels would follow.")
    own = steering.origin.format if steering else None
    bos = own.prepend_bos if own else None
    if labels is None:
        return lone_prompt(model, prompt, bos)
    if isinstance(labels, str) or len(labels) < 2 or not all(isinstance(x, str) for x in labels):
        raise NoirLensError(
            'One prompt needs two or more words to compare; give them as labels=["yes", "no"].'
        )
    # Under a steering that scores stand-ins, each label keeps the one that it was fitted with.
    classes = own.classes if own and set(labels) <= set(own.stand_ins) else labels
    task = Task([], [], classes=classes, template=SLOT + escaped(prompt), prepend_bos=bos)
    fitted = task.format.for_model(model)
    if fitted.codes:
        notify(fitted.stand_in_notice())
    prompts = replace(fitted, context=None).encode(model.tokenizer, [""])
    if fitted.context and len(prompts.tokens[0]) > fitted.context:
        raise NoirLensError(
            f"The prompt has {len(prompts.tokens[0]):,} tokens, and the model takes "
            f"{fitted.context:,}; shorten it."
        )
    ids = dict(zip(classes, prompts.objective.candidates, strict=True))
    return replace(prompts, objective=AmongLabels(tuple(ids[label] for label in labels)))
