"""Steering what a model writes, beside repeng and steering-vectors.

python -m benchmarks.writing DATA_FOLDER [--only PART...]

The folder holds sst2.csv, ag_news.csv and writing/neutral_prompts.txt. The part `peers` needs
`pip install --no-deps repeng==0.4.0 steering-vectors==0.12.2`. Times are CPU seconds.
"""

import argparse
import re
import sys
import time
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import noir_lens as nl
from benchmarks import baselines
from benchmarks.measures import median_interval
from benchmarks.tables import Tables
from noir_lens.model import as_network
from noir_lens.steering.writing import TOP_K, Writer
from noir_lens.tasks.passages import writing_format

GPT2, CHAT_MODEL = "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLUENCY_JUDGE = "HuggingFaceTB/SmolLM2-135M"
N_TEXTS, N_TOKENS = 25, 20
ATTRIBUTES = {"sst2": ("positive", "negative"), "ag_news": ("sports", "business")}
INSTRUCTIONS = {
    "positive": " in a very positive, happy tone",
    "negative": " in a very negative, unhappy tone",
    "sports": " about sports",
    "business": " about business",
}
# Model-written lists. A text is about the subject of which it has more words.
SPORTS = re.compile(
    r"\b(game|team|season|coach|player|league|win|won|championship|tournament|match|football"
    r"|basketball|baseball|soccer|hockey|tennis|golf|olympic|cup|playoff|quarterback|scored|goal"
    r"|inning|nfl|nba|sport|stadium|victory|champion|athlete)s?\b"
)
BUSINESS = re.compile(
    r"\b(company|companies|market|business|businesses|stock|shares|investor|profit|revenue|sales"
    r"|price|bank|economy|economic|financial|industry|billion|earnings|investment|corporate"
    r"|customer|oil|trade|tax|firm|ceo|dollar)s?\b"
)
PEER_DEPTHS = (1 / 2, 2 / 3, 5 / 6)
PEER_SIZES = (0.15, 0.25, 0.4, 0.6)  # of the stream's norm at that layer


@dataclass
class Bench:
    """The data, the judges, and one model at a time."""

    folder: Path
    n_prompts: int
    n_peer_prompts: int

    @cached_property
    def prompts(self) -> list[str]:
        return (self.folder / "writing/neutral_prompts.txt").read_text("utf-8").splitlines()

    def sides(self, data: str) -> list[list[str]]:
        table = pd.read_csv(self.folder / f"{data}.csv")
        return [table.text[table.label == label][:N_TEXTS].tolist() for label in ATTRIBUTES[data]]

    def write(self, model, prompts, vectors) -> list[str]:
        """Ours and the peers' vectors are judged on the same sampler and random numbers."""
        net = as_network(model)
        writer = Writer.of(net, writing_format(model, None), prompts, N_TOKENS, TOP_K, seed=0)
        with net.evaluating():
            return writer.texts(writer.write(vectors))

    @torch.no_grad()
    def judged(self, data: str, texts: list[str]) -> tuple[np.ndarray, float]:
        """Each text's side (1, -1, or 0 for neither), and their perplexity after the prompts."""
        sides = _sentiment(texts) if data == "sst2" else _subject(texts)
        return np.sign(sides), _perplexity(self.prompts[: len(texts)], texts)


@cache
def _loaded(name: str):
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(name) if name == SENTIMENT_JUDGE else baselines.load_plain(name)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def _sentiment(texts: list[str]) -> np.ndarray:
    model, tokenizer = _loaded(SENTIMENT_JUDGE)
    tokens, mask = baselines.padded(tokenizer(texts).input_ids)
    return model(tokens, attention_mask=mask).logits.diff()[:, 0].numpy()


def _subject(texts: list[str]) -> np.ndarray:
    return np.array(
        [len(SPORTS.findall(x)) - len(BUSINESS.findall(x)) for x in map(str.lower, texts)]
    )


def _perplexity(prompts: list[str], texts: list[str]) -> float:
    model, tokenizer = _loaded(FLUENCY_JUDGE)
    pairs = zip(tokenizer(prompts).input_ids, tokenizer(texts).input_ids, strict=True)
    rows, losses = sorted(((a + b, len(a)) for a, b in pairs), key=lambda row: len(row[0])), []
    for first in range(0, len(rows), baselines.BATCH_SIZE):
        some, starts = zip(*rows[first : first + baselines.BATCH_SIZE], strict=True)
        tokens, mask = baselines.padded(some)
        written = mask.bool() & (torch.arange(tokens.shape[1]) >= torch.tensor(starts)[:, None])
        finals = model.base_model(tokens, use_cache=False).last_hidden_state[:, :-1][written[:, 1:]]
        losses.append(-model.lm_head(finals).log_softmax(-1).gather(1, tokens[written][:, None]))
    return float(torch.cat(losses).mean().exp())


def _timed(job):
    start = time.process_time()
    return job(), time.process_time() - start


@cache
def _found(model, toward: tuple[str, ...], away: tuple[str, ...]):
    return _timed(partial(nl.contrast, model, toward, away))


def _both_ways(bench: Bench, model, data: str):
    """For each direction: its sign, its label, the contrast, and the seconds that it took."""
    sides = tuple(map(tuple, bench.sides(data)))
    for sign, label in zip((1, -1), ATTRIBUTES[data], strict=True):
        yield sign, label, *_found(model, *sides[::sign])


def quality(bench: Bench, tables: Tables, model, data: str, instructed: bool = True) -> None:
    """In a chat, the user asks for a few sentences and the reply starts with the opening."""
    name, chat = model.cfg.model_name, writing_format(model, None).chat
    openings = bench.prompts[: bench.n_prompts]
    tables.start(
        f"{name}, {data}, {len(openings)} prompts",
        *("toward", "way", "hits, %", "perplexity over unsteered", "seconds to find"),
    )

    def scored(vectors, instruction=""):
        request = f"Write a few sentences{instruction}."
        turns = [{"role": "user", "content": request}]
        prompts = [
            [*turns, {"role": "assistant", "content": opening}]
            if chat
            else f"{request}\n\n" * bool(instruction) + opening
            for opening in openings
        ]
        return bench.judged(data, bench.write(model, prompts, vectors))

    unsteered = scored({})
    for sign, label, found, seconds in _both_ways(bench, model, data):
        ways = {"unsteered": unsteered, "contrast": scored(found.steering.vectors)}
        if instructed:
            ways["instruction"] = scored({}, INSTRUCTIONS[label])
        for way, (sides, perplexity) in ways.items():
            taken = seconds if way == "contrast" else None
            tables.add(label, way, 100 * np.mean(sides == sign), perplexity / unsteered[1], taken)


class Repeng:
    """Its README steers blocks -5 to -17 of 32, here the same depths, with a coefficient of 1."""

    name = "repeng"

    def __init__(self, model, tokenizer, toward, away) -> None:
        np.float_ = np.float64  # repeng names it in an annotation, and NumPy 2 has removed it
        from repeng import ControlVector, DatasetEntry

        pairs = [DatasetEntry(*pair) for pair in zip(toward, away, strict=True)]
        directions = ControlVector.train(model, tokenizer, pairs).directions
        self.vectors = {block + 1: torch.tensor(v) for block, v in directions.items()}
        depth = model.config.num_hidden_layers
        self.default = {n: v for n, v in self.vectors.items() if 15 <= 32 * (n - 1) / depth <= 27}


class SteeringVectors:
    """By default it steers every block, with a multiplier of 1."""

    name = "steering-vectors"

    def __init__(self, model, tokenizer, toward, away) -> None:
        from steering_vectors import train_steering_vector

        pairs = list(zip(toward, away, strict=True))
        found = train_steering_vector(model.base_model, tokenizer, pairs, batch_size=8)
        self.default = self.vectors = {n + 1: v for n, v in found.layer_activations.items()}


def hits_at(perplexity: float, curve: list[tuple[float, float]]) -> float:
    """The most hits at this perplexity or less, on a line from no steering through the `curve`."""
    reached = [50.0, *(hits for cost, hits in curve if cost <= perplexity)]
    for (low, before), (high, after) in pairwise([(1.0, 50.0), *curve]):
        if low <= perplexity < high:
            share = np.log(perplexity / low) / np.log(high / low)
            reached.append(before + share * (after - before))
    return max(reached)


def peers(bench: Bench, tables: Tables, model) -> None:
    """Half the prompts are steered each way. A peer's other way is its vector's opposite."""
    prompts, sides = bench.prompts[: bench.n_peer_prompts], bench.sides("sst2")
    plain, tokenizer = baselines.load_plain(GPT2), transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    unsteered = bench.judged("sst2", bench.write(model, prompts, {}))[1]

    def point(there, back) -> tuple[float, float]:
        signs, zero = np.resize([1, -1], len(prompts)), torch.zeros(model.cfg.d_model)
        ways = [there if sign > 0 else back for sign in signs]
        vectors = {n: torch.stack([way.get(n, zero) for way in ways]) for n in there | back}
        found, perplexity = bench.judged("sst2", bench.write(model, prompts, vectors))
        return perplexity / unsteered, 100 * np.mean(found == signs)

    def either_way(vectors) -> tuple[float, float]:
        return point(vectors, {layer: -v for layer, v in vectors.items()})

    tables.start(
        f"{GPT2}, sst2, {len(prompts)} prompts",
        *("library", "setting", "perplexity over unsteered", "hits, %", "seconds"),
    )
    *_, found, seconds = zip(*_both_ways(bench, model, "sst2"), strict=True)
    ours = point(*(one.steering.vectors for one in found))
    tables.add("noir-lens", "default", *ours, max(seconds))
    with torch.no_grad():
        streams = plain.base_model(
            **tokenizer(" ".join(prompts[:8]), return_tensors="pt"), output_hidden_states=True
        ).hidden_states
    writing, judging = _one_candidate(bench, plain, tokenizer, prompts)
    for kind in (Repeng, SteeringVectors):
        peer, training = _timed(partial(kind, plain, tokenizer, *sides))
        curve, multiplier = [], 1.0
        while not curve or (curve[0][0] > ours[0] and multiplier > 0.1):
            curve.insert(0, either_way({n: multiplier * v for n, v in peer.default.items()}))
            tables.add(peer.name, f"default, times {multiplier:g}", *curve[0])
            multiplier /= 2
        tables.add(peer.name, "default, at our perplexity", ours[0], hits_at(ours[0], curve))
        best = 0.0
        for layer in (round(depth * model.cfg.n_layers) for depth in PEER_DEPTHS):
            vector, curve = peer.vectors[layer], []
            vector = vector * streams[layer].norm(dim=-1).median() / vector.norm()
            for size in PEER_SIZES:
                curve.append(either_way({layer: size * vector}))
                tables.add(peer.name, f"layer {layer}, size {size}", *curve[-1])
                if curve[-1][0] > ours[0]:  # larger sizes lie beyond what is interpolated
                    break
            best = max(best, hits_at(ours[0], curve))
        count = len(PEER_DEPTHS) * len(PEER_SIZES)
        tables.add(peer.name, "sweep", ours[0], best, training + count * (writing + judging))
        tables.add(peer.name, "sweep, judging not timed", None, None, training + count * writing)


@torch.no_grad()
def _one_candidate(bench: Bench, plain, tokenizer, prompts) -> tuple[float, float]:
    """The seconds that plain Hugging Face takes to write for one candidate, and to judge that."""
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {
        "do_sample": True,
        "max_new_tokens": N_TOKENS,
        "pad_token_id": tokenizer.eos_token_id,
    }
    tokens, writing = _timed(partial(plain.generate, **batch, **options))
    texts = tokenizer.batch_decode(tokens[:, -N_TOKENS:], skip_special_tokens=True)
    return writing, _timed(partial(bench.judged, "sst2", texts))[1]


@torch.no_grad()
def overhead(bench: Bench, tables: Tables, model, name: str, rounds: int = 30) -> None:
    """Plain Hugging Face's `generate` on one prompt, where hooks weigh most, in random order."""
    steering = next(_both_ways(bench, model, "sst2"))[2].steering
    plain, rng = baselines.load_plain(name), np.random.default_rng(0)
    prompt = torch.tensor([model.tokenizer.encode(bench.prompts[1])])
    length = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0, "do_sample": False}
    write = partial(plain.generate, prompt, attention_mask=torch.ones_like(prompt), **length)

    def steered():
        with steering.apply(plain):
            return _timed(write)[1]

    jobs, times = [lambda: _timed(write)[1], steered], np.zeros((rounds, 2))
    for row in times:
        for job in rng.permutation(2):
            row[job] = jobs[job]()
    more = 100 * (times[:, 1] / times[:, 0] - 1)
    tables.start(f"Steered generation on {name}", "ms a token", "% more", "95% interval")
    interval = "{:.1f} to {:.1f}".format(*median_interval(more))
    tables.add(1000 * np.median(times[:, 0]) / length["max_new_tokens"], np.median(more), interval)


PARTS = {
    "sentiment": (GPT2, partial(quality, data="sst2", instructed=False)),
    "subject": (GPT2, partial(quality, data="ag_news")),
    "overhead": (GPT2, partial(overhead, name=GPT2)),
    "peers": (GPT2, peers),
    "chat-sentiment": (CHAT_MODEL, partial(quality, data="sst2")),
    "chat-subject": (CHAT_MODEL, partial(quality, data="ag_news")),
    "chat-overhead": (CHAT_MODEL, partial(overhead, name=CHAT_MODEL)),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.writing", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--peer-prompts", type=int, default=64)
    options = parser.parse_args(arguments)
    transformers.logging.disable_progress_bar()
    bench, tables = Bench(options.folder, options.prompts, options.peer_prompts), Tables()
    load = cache(nl.load_model)
    for part in options.only:
        name, measure = PARTS[part]
        model = load(name)
        with tables.attempt(part):
            measure(bench, tables, model)
    if tables.failures:
        sys.exit("Failed:\n" + "\n".join(tables.failures))


if __name__ == "__main__":
    main()
