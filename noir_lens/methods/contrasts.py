"""Steering what a model writes, from texts to write more like and texts to write less like.

1. Read each text, and then a few neutral words after it, which show what the text leaves behind.
2. At each layer, take the difference between the two sides' mean streams.
3. Keep the third of the layers where the most of that difference repeats from text to text.
4. Add a vector after the last block that keeps the entropy of the model's predictions as it was.
5. Scale the whole to the budget for perplexity, on a few texts that the unsteered model wrote.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from noir_lens.core import limits
from noir_lens.core.messages import NoirLensError, import_extra
from noir_lens.core.result import NOT_MATH, Result
from noir_lens.core.sampling import seeded
from noir_lens.core.storage import StrPath
from noir_lens.engine.decoding import decoders
from noir_lens.methods.explorer import show_widget
from noir_lens.model import Network, as_network
from noir_lens.model.signature import signature_of
from noir_lens.plots import sized
from noir_lens.plots.writing import contrast_by_layer
from noir_lens.steering.constant import ConstantSteering
from noir_lens.steering.origin import Origin, dtype_of
from noir_lens.steering.writing import N_SAMPLES, TOP_K, Gauge, Writer, generate
from noir_lens.tasks import copies
from noir_lens.tasks.passages import (
    Passage,
    Texts,
    as_chats,
    check_length,
    passage_of,
    writing_format,
)
from noir_lens.tasks.prompts import PromptFormat
from noir_lens.tasks.tokenizing import tokenize

_SEQUELS = (" It was a", " I think this is", " And so the", " They are very")
_TEXT_TOKENS, _CHARACTERS_TO_TOKENIZE = 64, 4096
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 32
_MOST_FOLDS = 64
_SAMPLE_TOKENS = 20
_FIRST_LAYER = 2  # llama.cpp can add no vector before it
_FIRST_SIZE = 0.35  # where the search starts: shares of the stream's norm, summed over the layers
_MOST_CORRECTION = 0.1  # of the final stream's norm, in one step
_CLEAR_AGREEMENT = 2.0  # in standard errors


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Contrast(Result, tag="contrast"):
    """A steering of what a model writes, and how its layers and strength were found."""

    steering: ConstantSteering
    """Adds its vectors at every position, generated ones included."""
    by_layer: pd.DataFrame
    """For the stream that enters each `layer`: the `signal`, which is the part of the sides'
    difference that repeats from text to text, over the stream's norm; the texts' `agreement` on it,
    in standard errors; and whether the layer was `chosen`."""
    kl: float
    """KL(steered || unsteered) on the model's own samples, in nats a token."""
    perplexity_ratio: float
    """The forecast, from those samples, of the steered text's perplexity over the unsteered's."""
    held_out: list[tuple[Passage, Passage]] = field(default_factory=list)
    """Pairs of a `toward` and an `away` text, as tokens, that were set aside for `sweep`."""

    @property
    def layers(self) -> tuple[int, ...]:
        """The layers whose input gets the direction."""
        return tuple(self.overview()["layer"].tolist())

    def summary(self) -> str:
        agreement = self.overview()["agreement"].mean()
        count = len(self.steering.origin.train_digests)
        doubt = " That could be chance; give more texts, or texts that differ more clearly."
        return (
            f"steers {self.steering.origin.model} at layers {', '.join(map(str, self.layers))}. "
            f"The forecast is {self.perplexity_ratio:.2f} times the unsteered perplexity, at a KL "
            f"of {self.kl:.2f} nats a token. The {count} train texts agree on the direction by "
            f"{agreement:.1f} standard errors."
        ) + doubt * bool(agreement < _CLEAR_AGREEMENT)

    def save(self, path: StrPath) -> Path:
        """Write one safetensors file, without the held-out texts, which could be read from it."""
        return Result.save(replace(self, held_out=[]), path)

    def to_frame(self) -> pd.DataFrame:
        return self.by_layer.copy()

    def overview(self) -> pd.DataFrame:
        return self.by_layer[self.by_layer["chosen"]].drop(columns="chosen")

    @sized
    def plot(self) -> Any:
        """How far the two sides differ at each layer, with the steered layers marked."""
        return contrast_by_layer(self.by_layer)

    def generate(self, model: Any, prompts: Texts, **options: Any) -> list[str]:
        """What the steered model writes after each prompt.

        Args:
            model: The model that the steering was found on.
            prompts: A list of strings or chats, as in `sweep`.
            **options: `scale`, which multiplies the steering, and `max_new_tokens`, `top_k` and
                `seed`, as in `sweep`.
        """
        return generate(model, self.steering, prompts, **options)

    def explore(self, model: Any, prompts: Texts, **options: Any) -> Any:
        """A notebook slider for the strength, above what the model writes at that strength.

        To move it from code, set `.children[0].value`. To keep a strength, use `steering.scaled`.

        Args:
            model: The model that the steering was found on.
            prompts: A few strings or chats, as in `sweep`.
            **options: `max_new_tokens`, `top_k` and `seed`, as in `sweep`.
        """
        widgets = import_extra("ipywidgets", "notebook")
        prompts = prompts if isinstance(prompts, str) else list(prompts)
        reach = {"min": -2, "max": 2, "step": 0.1, "continuous_update": False}
        slider, shown = widgets.FloatSlider(1, description="Scale", **reach), widgets.HTML()

        def redraw(_change: Any = None) -> None:
            texts = self.generate(model, prompts, scale=slider.value, **options)
            start = f'<p class="{NOT_MATH}" style="white-space: pre-wrap">'
            shown.value = "".join(f"{start}{escape(text)}</p>" for text in texts)

        def show(box: Any) -> None:
            bundle = box._repr_mimebundle_() | {"text/plain": "A slider for the strength."}
            show_widget(bundle, "To keep a strength, use <code>.steering.scaled(scale)</code>.")

        slider.observe(redraw, "value")
        redraw()
        return type("Dial", (widgets.VBox,), {"_ipython_display_": show})([slider, shown])


def contrast(
    model: Any,
    toward: Texts,
    away: Texts,
    *,
    prompts: Texts | None = None,
    max_perplexity: float = 1.25,
    chat: bool | None = None,
    seed: int = 0,
) -> Contrast:
    """Find a steering that makes the `model` write more like `toward`, and less like `away`.

    It finds the direction, the layers and the strength, and needs no judge. A fifth of the texts is
    held out, so that `sweep` can measure the effect on them.

    Args:
        model: A TransformerLens model.
        toward: A list of texts, of which the first 64 tokens are read. Each is a string, or a list
            of chat messages in which only the closing reply counts. About 25 are enough.
        away: The same for the other side. They count as paired with `toward`, by position, if
            neither list repeats a text.
        prompts: Prompts like those that you will use. The strength is set on what the model writes
            after them, and by default after a few openings on everyday subjects.
        max_perplexity: The budget for fluency, as a multiple of the unsteered text's perplexity.
            It limits a forecast, which steered texts can exceed, most of all on other prompts.
        chat: Whether a string among the texts is a reply in the model's chat format, and one among
            the prompts a user's message. By default that is so if the model has a chat template.
        seed: Chooses the held-out texts and the samples on which the strength is set.
    """
    if not 1 < max_perplexity <= 10:
        raise NoirLensError(
            f"max_perplexity={max_perplexity} is out of range; use over 1, up to 10."
        )
    net, form = as_network(model), writing_format(model, chat)
    sequels = tokenize(model.tokenizer, list(_SEQUELS))["input_ids"]
    room = max(map(len, sequels))
    sides = [_side(model, form, x, n, room, seed) for n, x in (("toward", toward), ("away", away))]
    writer = Writer.of(net, form, _probes(form, prompts, seed), _SAMPLE_TOKENS, TOP_K, seed)
    spare = min(int(_HELD_OUT_SHARE * min(map(len, sides))), _MOST_HELD_OUT)
    held_out = [(a, b) for (_, a), (_, b) in zip(*(side[:spare] for side in sides), strict=True)]
    texts, passages = zip(*sides[0][spare:], *sides[1][spare:], strict=True)
    targets = np.repeat([0, 1], [len(side) - spare for side in sides])

    with net.evaluating():
        differences, norms = _differences(net, passages, targets, sequels)
        by_layer = _ranked(differences, norms)
        vectors = {n: differences[:, n].mean(0) for n in by_layer["layer"][by_layer["chosen"]]}
        if (size := sum(float(v.norm() / norms[n]) for n, v in vectors.items())) < 1e-4:
            raise NoirLensError("The model reads toward and away alike; give texts that differ.")
        vectors = {n: v * _FIRST_SIZE / size for n, v in vectors.items()}
        gauge = Gauge(net, writer.write({}))
        vectors, kl, rise = _fluent(gauge, vectors, float(np.log(max_perplexity)), float(norms[-1]))

    origin = Origin(
        model=net.name,
        signature=signature_of(net),
        task="contrast",
        format=form,
        seed=seed,
        train_digests=copies.digests(texts),
        train_cores=copies.telltale(copies.cores(texts, form.text_limit), targets),
        train_prompts=copies.prompt_digests(p.given + p.written for p in passages),
        dtype=dtype_of(net),
    )
    steering = ConstantSteering(
        origin=origin,
        relative_norm=float(np.linalg.norm([v.norm() / norms[n] for n, v in vectors.items()])),
        vectors=vectors,
        positions="all",
        method="contrast",
    )
    ratio = float(np.exp(kl + rise))
    return Contrast(
        steering=steering, by_layer=by_layer, kl=kl, perplexity_ratio=ratio, held_out=held_out
    )


def _side(
    model: Any, form: PromptFormat, texts: Texts, name: str, room: int, seed: int
) -> list[tuple[str, Passage]]:
    """A side's distinct texts with their tokens. Equally long sides are shuffled alike."""
    chats, distinct = as_chats(texts, bool(form.chat), "assistant"), {}
    if len(chats) > limits.MAX_TRAIN_EXAMPLES:
        raise NoirLensError(
            f"{name} has {len(chats):,} texts, over the limit of {limits.MAX_TRAIN_EXAMPLES:,}; "
            "give a sample, as a few dozen do."
        )
    for row, (*earlier, last) in enumerate(chats):
        start = {**last, "content": last["content"][:_CHARACTERS_TO_TOKENIZE]}
        whole = passage_of(model, form, [*earlier, start])
        if not (written := whole.written[:_TEXT_TOKENS]):
            raise NoirLensError(
                f"Row {row} of {name} has nothing to learn from; give a few words, or a chat that "
                "ends with the assistant's reply."
            )
        check_length(form, whole.given, len(written) + room)
        distinct[(*whole.given, *written)] = last["content"], Passage(whole.given, written)
    if len(distinct) < limits.MIN_TRAIN_PER_CLASS:
        raise NoirLensError(
            f"{name} has {len(distinct)} distinct text(s); give at least "
            f"{limits.MIN_TRAIN_PER_CLASS}, and 25 or more if you can."
        )
    rows = list(distinct.values())
    return [rows[row] for row in seeded(seed).permutation(len(rows))]


def _probes(form: PromptFormat, prompts: Texts | None, seed: int) -> list[Any]:
    """The prompts of the samples on which the dose is measured."""
    if prompts is None:
        lines = (resources.files("noir_lens") / "data/unrelated.txt").read_text("utf-8")
        openings = [" ".join(line.split()[:4]) for line in lines.splitlines()]
        chats = as_chats(openings, bool(form.chat), "assistant")
    else:
        chats = as_chats(prompts, bool(form.chat), "user")
    rows = seeded(seed).permutation(len(chats))
    return [chats[row] for row in np.resize(rows, N_SAMPLES * bool(chats))]


def _differences(
    net: Network, passages: Sequence[Passage], targets: np.ndarray, sequels: list[list[int]]
) -> tuple[Float[Tensor, "fold layer d_model"], Float[Tensor, " layer"]]:
    """Toward less away in folds that share no text and split no pair, and the stream's norm.

    A text's own tokens and the sequels' count for half each.
    """
    sizes = np.bincount(targets)
    count = min(int(sizes.min()), _MOST_FOLDS)
    folds = np.concatenate([np.arange(size) % count for size in sizes])
    shares = (1 - 2 * targets) / np.bincount(2 * folds + targets)[2 * folds + targets]
    differences = torch.zeros(count, net.n_layers + 1, net.d_model)
    norms: list[list[Tensor]] = [[] for _ in range(net.n_layers + 1)]

    def add(rows: np.ndarray, weights: np.ndarray, layer: int, stream: Tensor) -> None:
        stream = stream.float().cpu()
        weighted = stream * torch.tensor(shares[rows] * weights).float()[:, None]
        differences[:, layer].index_add_(0, torch.tensor(folds[rows]), weighted)
        norms[layer].append(stream.norm(dim=-1))

    room = max(len(p.written) for p in passages) + max(map(len, sequels))
    for batch, decoder in decoders(net, [p.given for p in passages], room, {}):
        rows, texts = np.arange(len(passages))[batch], [p.written for p in passages[batch]]
        lengths = np.array([len(text) for text in texts])
        decoder.feed(texts, partial(add, rows.repeat(lengths), (0.5 / lengths).repeat(lengths)))
        for sequel in sequels:
            watch = partial(add, rows.repeat(len(sequel)), np.array(0.5 / sum(map(len, sequels))))
            decoder.feed([sequel] * len(rows), watch, keep=False)
    return differences, torch.stack([torch.cat(parts).median() for parts in norms])


def _ranked(
    differences: Float[Tensor, "fold layer d_model"], norms: Float[Tensor, " layer"]
) -> pd.DataFrame:
    """Only products of two folds count, so what is particular to one text adds nothing."""
    count, n_layers = len(differences), len(norms) - 1

    def products(folds: Tensor) -> Float[Tensor, "layer pair"]:
        return (torch.einsum("ald,bld->lab", folds, folds) * (1 - torch.eye(count))).flatten(1)

    square = products(differences).sum(1) / (count * (count - 1)) / norms**2
    # A few very large coordinates would drown the rest, so the test gives all of them one size.
    # Its standard error is that of swapping each fold's sides at random.
    even = products(normalize(differences, dim=0))
    table = pd.DataFrame(
        {
            "layer": range(n_layers + 1),
            "signal": square.sign() * square.abs().sqrt(),
            "agreement": normalize(even, dim=1).sum(1) / 2**0.5,
        }
    )
    table = table[min(_FIRST_LAYER, n_layers) : max(n_layers, _FIRST_LAYER + 1)]
    chosen = table["signal"].rank(method="first", ascending=False) <= max(1, n_layers // 3)
    return table.assign(chosen=chosen).reset_index(drop=True)


def _fluent(
    gauge: Gauge, vectors: dict[int, Tensor], nats: float, final_norm: float
) -> tuple[dict[int, Tensor], float, float]:
    """The vectors at the dose that costs `nats` of log perplexity, with its KL and rise in entropy.

    The cost is the sum of those two. A direction that happens to raise the entropy would spend the
    budget on noise, and one that lowers it would pass repetition off as fluency.
    """
    last = gauge.net.n_layers
    vectors = {last: torch.zeros(gauge.net.d_model)} | vectors
    for _ in range(2):
        kl, rise = gauge.measure(vectors, slope := torch.zeros(gauge.net.d_model))
        steepness = float(slope.norm().clamp(min=1e-12))
        step = np.clip(rise / steepness, -(most := _MOST_CORRECTION * final_norm), most)
        vectors[last] = vectors[last] - float(step) * slope / steepness
        scale = float(np.clip(nats / max(kl, 1e-12), 1 / 16, 16)) ** 0.5
        vectors = {layer: scale * vector for layer, vector in sorted(vectors.items())}
    return gauge.dosed(vectors, nats, with_entropy=True)
