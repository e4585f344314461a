"""The tables of docs/results.md: `python -m benchmarks.accuracy DATA_FOLDER`.

Each measurement is saved as it ends, and a rerun does only what is missing.
"""

import argparse
import time
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

import noir_lens as nl
from benchmarks import baselines, public_data
from benchmarks.tables import print_row
from noir_lens.core import stats
from noir_lens.core.storage import write_atomically
from noir_lens.engine import Edit, Keep, Trace, traces
from noir_lens.experiments.controls import random_directions
from noir_lens.model import as_network
from noir_lens.steering.evaluation import evaluate_each
from noir_lens.steering.shared_pass import unrelated_kl

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (INSTRUCT, "gpt2", "EleutherAI/pythia-160m")
LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "EleutherAI/pythia-70m"
TASKS = ("sms_spam", "email_spam", "sst2", "subj", "ag_news")
TRAIN, FOLDS, HELD_OUT = 50, 5, 400
SWEPT = ((INSTRUCT, "sms_spam"), (INSTRUCT, "sst2"), ("gpt2", "sms_spam"))
"""The cases on which docs/performance.md has the steering-vectors sweep."""

load_model = lru_cache(maxsize=1)(nl.load_model)


def split(task):
    trains, rest = task.folds(TRAIN, FOLDS)
    return trains, rest.balanced(HELD_OUT)


def comparison(model, task):
    """Every row of `compare`, and a few more facts about the relay."""
    result = nl.compare(model, task, train_size=TRAIN, folds=FOLDS, max_held_out=HELD_OUT)
    relays = [found.steering for found in result.discoveries["relay"]]
    scores = result.evaluations["relay"]
    pairs = zip(relays, scores, strict=True)
    confidence = [softmax(e.logits / s.temperature, 1).max(1).mean() for s, e in pairs]
    return result.to_frame().assign(
        confidence=np.mean(confidence),
        same_under_apply=same_under_apply(model, split(task)[1], relays[0], scores[0]),
    )


def same_under_apply(model, task, steering, score, count=40):
    """How often an ordinary steered call gives the answer that `compare` got by replay."""
    ids = steering.label_ids(model.tokenizer)
    with torch.no_grad(), steering.apply(model):
        answers = [
            int(model(torch.tensor([t]))[0, -1, ids].argmax()) for t in task[:count].tokens(model)
        ]
    return np.mean(answers == score.logits[:count].argmax(1))


def in_chat(model, task):
    score = nl.evaluate(model, split(task.replace(chat=True))[1])
    return pd.DataFrame([{"method": "unsteered, chat format", **score.measures()}])


def steered_logits(model, task, steering):
    """Under a constant steering, from one pass. `evaluate` would add an unsteered one."""
    net, prompts = as_network(model), task.tokenized(model)
    edit = Edit(steering.vectors, everywhere=steering.everywhere)
    with net.evaluating():
        whole = Trace.join(traces(net, prompts, Keep(), edit=edit), len(task))
        return prompts.objective.read(net.logits, whole.resid[:, -1]).double().numpy()


def processor_seconds(job):
    start = time.process_time()
    return job(), time.process_time() - start


def gradient(model, task, fold):
    """The gradient method, on one of the train sets."""
    trains, held_out = split(task)
    train = trains[fold]
    found, seconds = processor_seconds(partial(nl.discover, model, train, method="gradient"))
    steering = found.steering
    logits = steered_logits(model, held_out, steering)
    row = found.chosen.assign(
        held_out=stats.balanced_accuracy(logits, held_out.targets),
        confidence=softmax(logits / steering.temperature, 1).max(1).mean(),
        unrelated_kl=unrelated_kl(as_network(model), train.tokenized(model), [steering]),
        relative_norm=steering.relative_norm,
        seconds=seconds,
    )
    name = {Path(one).name: one for one in MODELS}.get(Path(model.cfg.model_name).name)
    if fold or (name, task.name) not in SWEPT:
        return row
    theirs = task.split(TRAIN)[1].balanced(200)  # as in `cases.py`, whose train set is this one
    one_pass = partial(baselines.plain_pass, baselines.load_plain(name))
    one_pass([[0, 1]])
    return row.assign(
        on_the_sweeps_rows=stats.balanced_accuracy(
            steered_logits(model, theirs, steering), theirs.targets
        ),
        passes=seconds / processor_seconds(partial(one_pass, train.tokens(model)))[1],
    )


def completions(model, task):
    """The gradient method beside random vectors of the same sizes, in two opposite pairs."""
    train, rest = task.usable(model).split(TRAIN)
    recording = nl.record(model, train, positions="all")
    found = nl.discover(model, train, method="gradient", recording=recording)
    steerings = [None, found.steering, *random_directions([found.steering], recording, 2)]
    scores = evaluate_each(model, rest.balanced(150), steerings, in_full=2)
    rows = [{"margin": score.margins.mean(), **score.measures()} for score in scores]
    return pd.DataFrame(rows).assign(method=["unsteered", "gradient", *["random"] * 4])


def load(data, name):
    if name == "agreement":
        columns = {"prompt": "clean_prefix", "answer": "clean_answer", "rival": "patch_answer"}
        return nl.load_task(data / "next_token/agreement.jsonl", **columns)
    return nl.load_task(name) if name == "ioi" else public_data.load(data, name)


def measured(experiment, model, names, *options, data, out):
    """An experiment's rows for each task, from `out` if they are there already."""
    frames = []
    for name in names:
        parts = map(str, (experiment.__name__, Path(model).name, name, *options))
        file = out / f"{'-'.join(parts)}.csv"
        if not file.exists():
            frame = experiment(load_model(model), load(data, name), *options)
            write_atomically(file, frame.to_csv(index=False).encode())
        frames.append(pd.read_csv(file).assign(task=name))
    return pd.concat(frames)


def show(title, table):
    print(f"\n### {title}\n")
    for row in (["", *table.columns], ["---", *["--:"] * table.shape[1]], *table.itertuples()):
        print_row(row)


def by_task(rows, column):
    return rows.pivot(index="method", columns="task", values=column)[list(rows["task"].unique())]


def show_comparison(model, rows):
    order = sorted(rows["method"].unique(), key=lambda row: "chat" not in row)
    accuracy = by_task(rows, "balanced_accuracy").loc[order]
    table = (100 * accuracy.assign(mean=accuracy.mean(axis=1))).map("{:.1f}".format)
    for label, method, column, form in [
        ("Deep Noir against bias, p", "deep-noir", "p_vs_bias", "{:.1g}"),
        ("relay against bias, p", "relay", "p_vs_bias", "{:.0e}"),
        ("relay, SD over folds", "relay", "fold_sd", "{:.1%}"),
        ("relay, mean confidence", "relay", "confidence", "{:.1%}"),
        ("relay, same under `apply`", "relay", "same_under_apply", "{:.0%}"),
        ("relay, relative norm", "relay", "relative_norm", "{:.2f}"),
        ("relay, KL on other tokens", "relay", "kl", "{:.2f}"),
        ("relay, KL on unrelated text", "relay", "unrelated_kl", "{:.2f}"),
        ("Deep Noir, relative norm", "deep-noir", "relative_norm", "{:.2f}"),
        ("Deep Noir, KL on other tokens", "deep-noir", "kl", "{:.2f}"),
    ]:
        table.loc[label] = [*by_task(rows, column).loc[method].map(form.format), ""]
    show(model, table)


def show_gradient(places):
    """The tables of docs/gradient.md."""
    for model in (*MODELS, LARGE):
        names, folds = ["sst2"] if model == LARGE else TASKS, FOLDS if model == INSTRUCT else 1
        rows = pd.concat(measured(gradient, model, names, x, **places) for x in range(folds))
        tasks = rows.groupby("task", sort=False)
        table = tasks.mean(numeric_only=True).assign(
            fold_sd=tasks["held_out"].std(), largest_kl=tasks["unrelated_kl"].max()
        )
        show(model, table.T.map("{:.3g}".format))
    rows = measured(completions, SMALL, ("agreement", "ioi"), **places)
    show(SMALL, rows.groupby(["task", "method"]).mean().map("{:.3g}".format))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sms_spam.csv and the others")
    parser.add_argument("--out", type=Path, default=Path("out/accuracy"))
    parser.add_argument("--gradient", action="store_true", help="measure the gradient method")
    places = vars(parser.parse_args())
    if places.pop("gradient"):
        return show_gradient(places)
    for model in MODELS:
        rows = measured(comparison, model, TASKS, **places)
        if model == INSTRUCT:
            rows = pd.concat([rows, measured(in_chat, model, TASKS, **places)])
        show_comparison(model, rows)
    return None


if __name__ == "__main__":
    main()
