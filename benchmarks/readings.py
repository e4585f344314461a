"""How well the readings repeat, and whether they find what is there.

python -m benchmarks.readings DATA_FOLDER [--only fingerprints diff lens]
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import noir_lens as nl
from benchmarks import public_data
from noir_lens.experiments.fingerprints.distances import distance
from noir_lens.instruments.readings import streams_of
from noir_lens.model import as_network

RESULTS = Path(__file__).parents[1] / "figures/results"
CHOSEN_ON, UNTOUCHED = ("sst2", "sms_spam", "subj"), ("email_spam", "ag_news")
LENS_MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
_WINDOW, _WINDOWS = 128, 8


def fingerprints(_folder: Path) -> pd.DataFrame:
    """From the eight saved fingerprints: the spread of the depth, and each run's neighbours."""
    saved = [nl.load(path) for path in sorted(RESULTS.glob("*.safetensors"))]
    saved = [one for one in saved if hasattr(one, "runs")]
    runs = [run for one in saved for run in one.runs]
    gaps = np.zeros((len(runs), len(runs)))
    for i, j in zip(*np.triu_indices(len(runs), 1), strict=True):
        gaps[i, j] = gaps[j, i] = distance([runs[i]], [runs[j]])
    model = np.array([run.topology.model.rpartition("/")[2] for run in runs])
    family = np.array([name.removeprefix("distil")[:4] for name in model])
    task = np.array([run.task for run in runs])
    same_model, same_task = (x[:, None] == x for x in (model, task))
    rows = {}
    for tasks in (CHOSEN_ON, UNTOUCHED):
        asked, known = np.isin(task, tasks), np.isin(task, (*CHOSEN_ON, *tasks))

        def share(allowed, right, asked=asked, known=known):
            nearest = np.where(allowed & known, gaps, np.inf).argmin(1)
            return (right[nearest] == right)[asked].mean()

        groups = [one.runs_of(name) for one, name in product(saved, tasks)]
        spreads = [np.ptp([run.crystallization_depth for run in group]) for group in groups]
        repeats = pd.DataFrame(one.topology(x).repeats for one, x in product(saved, tasks))
        rows[", ".join(tasks)] = {
            "range of the depth over seeds, median": np.median(spreads),
            "range of the depth over seeds, largest": np.max(spreads),
            "nearest on other examples: same model": share(
                same_task & ~np.eye(len(runs), dtype=bool), model
            ),
            "nearest on another task: same model": share(~same_task, model),
            "nearest of another model: same family": share(~same_model, family),
            **{f"{x} across seeds, lowest": repeats[x].min() for x in repeats},
            "distance between seeds": gaps[asked][
                (same_model & same_task & (gaps > 0))[asked]
            ].mean(),
            "distance between tasks": gaps[asked][(same_model & ~same_task)[asked]].mean(),
            "distance between models": gaps[asked][(~same_model & same_task)[asked]].mean(),
        }
    return pd.DataFrame(rows)


def diff(folder: Path) -> pd.DataFrame:
    """Zero each of gpt2's ten heads of largest ablation effect, and see which `diff` names."""
    before, after = nl.load_model("gpt2"), nl.load_model("gpt2")
    task = public_data.load(folder, "sst2", max_text_tokens=32).distinct().balanced(50)
    sizes = np.square(nl.patch(before, task[:8]).effects).mean(0)
    rows = [{"zeroed": None, "named": nl.diff(before, after, task).top_heads}]
    for layer, head in zip(
        *np.unravel_index(np.argsort(-sizes, None)[:10], sizes.shape), strict=True
    ):
        weights = after.blocks[layer].attn.W_O
        kept = weights[head].detach().clone()
        with torch.no_grad():
            weights[head] = 0
        rows.append({"zeroed": f"{layer}.{head}", "named": nl.diff(before, after, task).top_heads})
        with torch.no_grad():
            weights[head] = kept
    return pd.DataFrame(rows)


@torch.no_grad()
def lens(folder: Path) -> pd.DataFrame:
    """The mean KL over all layers, on WikiText-2 articles that no lens was fitted on."""
    articles = (folder / "writing/wikitext2.txt").read_text("utf-8").split("\n = ")
    fitted, apart = (
        "\n".join(x) for x in np.split(np.array(articles, object), [len(articles) * 4 // 5])
    )
    rows = []
    for name in LENS_MODELS:
        model = nl.load_model(name)
        net, ids = as_network(model), model.tokenizer.encode(apart, add_special_tokens=False)
        starts = np.linspace(0, len(ids) - _WINDOW, _WINDOWS).astype(int)
        windows = [ids[start : start + _WINDOW] for start in starts]

        def add(kind, seconds, read, name=name, windows=windows):
            each = (read(tokens).log_softmax(-1) for tokens in windows)
            kl = np.mean([(x[-1].exp() * (x[-1] - x)).sum(-1).mean() for x in each])
            rows.append({"model": name, "lens": kind, "CPU seconds": seconds, "KL": kl})
            print(rows[-1], flush=True)

        add("logit lens", 0, lambda tokens, net=net: net.logits(streams_of(net, tokens)))
        for kind, texts in (("other articles", [fitted]), ("own samples", None)):
            start = time.process_time()
            tuned = nl.fit_lens(model, texts)
            add(kind, time.process_time() - start, lambda x, t=tuned, m=model: t.logits(m, x))
        if name == "gpt2":
            seconds = 5 * rows[-2]["CPU seconds"]
            add(
                "tuned-lens package",
                seconds,
                _peers_lens(name, model.tokenizer.encode(fitted), seconds),
            )
    return pd.DataFrame(rows)


def _peers_lens(name: str, ids: list[int], seconds: float):
    """The tuned-lens package's lens and loss, with its own optimiser, trained for a time."""
    from transformers import AutoModelForCausalLM
    from tuned_lens import TunedLens

    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    peer, rng = TunedLens.from_model(model), np.random.default_rng(0)
    weights = [weight for weight in peer.parameters() if weight.requires_grad]
    optimiser = torch.optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-3)

    def read(tokens):
        out = model(torch.tensor([tokens]), output_hidden_states=True)
        return [peer(x[0], n) for n, x in enumerate(out.hidden_states[1:-1], 1)], out.logits[0]

    start = time.process_time()
    while (spent := (time.process_time() - start) / seconds) < 1:
        first = rng.integers(len(ids) - _WINDOW)
        with torch.enable_grad():
            layers, own = read(ids[first : first + _WINDOW])
            sum(torch.nn.functional.cross_entropy(x, own.softmax(-1)) for x in layers).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.param_groups[0]["lr"] = 0.1 * (1 - spent)
        optimiser.step()
        optimiser.zero_grad()
    return lambda tokens: torch.stack([*(both := read(tokens))[0], both[1]])


PARTS = {part.__name__: part for part in (fingerprints, diff, lens)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    given = parser.parse_args()
    for part in given.only:
        print(PARTS[part](given.folder).to_string(float_format="{:.3f}".format), flush=True)
