"""The tables of docs/results.md: `python -m benchmarks.accuracy DATA_FOLDER`.

Each measurement is saved as it ends, and a rerun does only what is missing.
"""

import argparse
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

import noir_lens as nl
from benchmarks import public_data
from benchmarks.tables import print_row
from noir_lens.core.storage import write_atomically

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (INSTRUCT, "gpt2", "EleutherAI/pythia-160m")
TASKS = ("sms_spam", "email_spam", "sst2", "subj", "ag_news")
TRAIN, FOLDS, HELD_OUT = 50, 5, 400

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


def measured(experiment, model, names, data, out):
    """An experiment's rows for each task, from `out` if they are there already."""
    frames = []
    for name in names:
        file = out / f"{experiment.__name__}-{Path(model).name}-{name}.csv"
        if not file.exists():
            frame = experiment(load_model(model), public_data.load(data, name))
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sms_spam.csv and the others")
    parser.add_argument("--out", type=Path, default=Path("out/accuracy"))
    places = vars(parser.parse_args())
    for model in MODELS:
        rows = measured(comparison, model, TASKS, **places)
        if model == INSTRUCT:
            rows = pd.concat([rows, measured(in_chat, model, TASKS, **places)])
        show_comparison(model, rows)


if __name__ == "__main__":
    main()
