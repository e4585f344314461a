"""The response to each dose of a steering: its effect on what a model writes, and its cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch

from noir_lens.core.messages import NoirLensError, progress
from noir_lens.core.result import Result
from noir_lens.core.sampling import seeded
from noir_lens.engine.decoding import Vectors
from noir_lens.plots import sized
from noir_lens.plots.writing import dose_response
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.writing import MAX_NEW_TOKENS, TOP_K, Gauge, log_likelihoods, writer_for
from noir_lens.tasks.passages import Texts, as_chats, writing_format

Judge = Callable[[list[str]], Any]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sweep(Result, tag="sweep"):
    """What a model wrote at each scale of a steering, beside random vectors of the same KL."""

    table: pd.DataFrame
    """A row for each `scale` and kind of `vectors`: "steering", "random", or "none" at scale 0."""
    samples: pd.DataFrame
    """Every `text`, with its `scale`, `vectors`, `prompt` and any judge's `score`."""
    effect: str
    """What the table's `effect` is, or "" if nothing could measure it."""

    def summary(self) -> str:
        rows = self.table[self.table["vectors"] != "none"]
        nearest = rows["scale"].iloc[(rows["scale"] - 1).abs().argmin()]
        at = self.table[self.table["scale"].isin([0, nearest])].set_index("vectors")

        def compared(name: str, values: pd.Series) -> str:
            ours, none, random = values[["steering", "none", "random"]]
            return f"the {name} is {ours} ({none} unsteered, {random} with random vectors)"

        cost = compared("perplexity", at["perplexity"].map("{:.1f}".format))
        if not self.effect:
            return f"at scale {nearest:g}, {cost}. To measure the effect, give a judge."
        errors = at["effect_error"].map(lambda error: f" ± {error:.2g}" if error > 0 else "")
        effect = compared(self.effect, at["effect"].map("{:.3g}".format) + errors)
        return f"at scale {nearest:g}, {effect}, and {cost}."

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    @sized
    def plot(self, prompt: int = 0) -> Any:
        """The dose against the response, above what was written after one prompt.

        Args:
            prompt: Which prompt's texts to show, counted from 0.
        """
        steered = self.samples[self.samples["vectors"] != "random"]
        if (shown := steered.groupby("scale").nth(prompt).set_index("scale")).empty:
            raise NoirLensError(f"There is no prompt {prompt}; give a smaller number.")
        return dose_response(self.table, shown["text"], self.effect, shown["prompt"].iloc[0])


def sweep(
    model: Any,
    steering: Steering | HoldsSteering,
    prompts: Texts,
    *,
    scales: Iterable[float] | float = (-1, 0.5, 1, 2),
    judge: Judge | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    top_k: int = TOP_K,
    seed: int = 0,
) -> Sweep:
    """Generate text at several strengths of a steering, and measure the effect and the cost.

    The perplexity is under the unsteered model. Repetition is the share of a text's pairs of
    adjacent tokens that it has used before. As a control, each prompt is also continued with random
    vectors of its own, at the same layers and the same KL from the unsteered model.

    Args:
        model: The model that the steering was found on.
        steering: What `contrast` returned, or any steering that edits all positions.
        prompts: A list of strings, or of chats. If the steering was found in the chat format, a
            string is the user's message. A chat that ends with the assistant's words is continued.
        scales: Multiples of the steering to try. Scale 0 is always added.
        judge: A function from a list of written texts, without their prompts, to a score for each.
            With no judge, the effect is the held-out likelihood gap: how many nats a token the
            `toward` texts that `contrast` held out gain, less what the `away` texts gain.
        max_new_tokens: A text ends after this many tokens, or earlier at a special token.
        top_k: Each token is drawn from this many of the likeliest. 1 is greedy, and 0 is all.
        seed: Chooses the random vectors and the draws, which are the same at every scale.
    """
    pairs, found = getattr(steering, "held_out", []), steering_of(steering)
    doses = sorted({0.0, *map(float, scales if isinstance(scales, Iterable) else [scales])})
    if len(doses) < 2:
        raise NoirLensError("There is no scale to compare with 0; give some, as in scales=[1, 2].")
    chats = as_chats(prompts, bool(writing_format(model, found.origin.format.chat).chat), "user")
    writer = writer_for(model, found, chats, max_new_tokens, top_k, seed)
    edits = {scale: found.scaled(scale).additions(None) for scale in doses}
    net, held_out = writer.net, [passage for pair in pairs for passage in pair]
    rows: list[dict[str, Any]] = []
    samples: list[pd.DataFrame] = []

    def gaps(vectors: Vectors) -> np.ndarray:
        paired = {n: v.repeat_interleave(2, 0) if v.ndim > 1 else v for n, v in vectors.items()}
        means = np.array([float(x.mean()) for x in log_likelihoods(net, held_out, paired)])
        return means[::2] - means[1::2]

    def measure(scale: float, name: str, vectors: Vectors, kl: float) -> None:
        passages = writer.write(vectors) if scale else unsteered
        texts, scores = writer.texts(passages), np.full(1, np.nan)
        setting = {"scale": scale, "vectors": name}
        written = setting | {"prompt": [chat[-1]["content"] for chat in chats], "text": texts}
        if judge:
            written["score"] = scores = _judged(judge, texts)
        elif held_out:
            scores = gaps(vectors) - unsteered_gaps
        samples.append(pd.DataFrame(written))
        rows.append(
            setting
            | {"kl": kl, "effect": scores.mean(), "effect_error": pd.Series(scores).sem()}
            | {"perplexity": float((-torch.cat(log_likelihoods(net, passages, {})).mean()).exp())}
            | {"repetition": np.mean([_repetition(passage.written) for passage in passages])}
        )

    with net.evaluating(), progress("Writing", len(doses), "scale") as bar:
        unsteered = writer.write({})
        gauge, unsteered_gaps = Gauge(net, unsteered), gaps({}) if held_out and not judge else 0
        for scale, vectors in edits.items():
            kl = gauge.measure(vectors)[0] if scale else 0.0
            measure(scale, "steering" if scale else "none", vectors, kl)
            if scale:
                control = _random_like(vectors, max(len(chats), len(pairs)), scale, seed)
                measure(scale, "random", *(gauge.dosed(control, kl)[:2] if kl else (control, 0.0)))
            bar.update()
    effect = "judge's mean score" if judge else "held-out likelihood gap" * bool(held_out)
    written = pd.concat(samples, ignore_index=True)
    return Sweep(table=pd.DataFrame(rows), samples=written, effect=effect)


def _judged(judge: Judge, texts: list[str]) -> np.ndarray:
    given = judge(list(texts))
    try:
        scores = np.array([float(score) for score in given])
    except (TypeError, ValueError):
        scores = np.zeros(0)
    if len(scores) != len(texts) or not np.isfinite(scores).all():
        raise NoirLensError(
            f"The judge returned {given!r:.40} for {len(texts)} texts; have it return one finite "
            "number for each text in the list."
        )
    return scores


def _random_like(vectors: Vectors, count: int, scale: float, seed: int) -> Vectors:
    """`count` vectors of about each one's norm. Every scale gets the same ones, with its sign."""
    rng = seeded(seed + 1)
    return {
        layer: torch.tensor(np.sign(scale) * rng.standard_normal((count, len(v)), np.float32))
        * v.square().mean().sqrt().cpu()
        for layer, v in vectors.items()
    }


def _repetition(tokens: Sequence[int]) -> float:
    pairs = list(pairwise(tokens))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
