"""The benchmarks run, and their baselines do the job that they are timed on. No time is judged."""

import json
import time

import numpy as np
import pytest
import tiny
import torch

import noir_lens as nl
from benchmarks import baselines, circuits, features, public_data
from benchmarks.__main__ import GROUPS, main
from benchmarks.measures import seconds_and_growth, share_in_products
from benchmarks.peers.protocol import Problem
from benchmarks.tables import at_least, at_most
from noir_lens.core.messages import log

SOME_GPT2 = [f"{kind}-gpt2" for kind in tiny.KINDS]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs some parts on a tiny model and made-up data, and gives the saved tables."""
    model = tmp_path / "tiny"
    tiny.huggingface().save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    for name in public_data.TEMPLATES:
        tiny.task(120).to_frame().to_csv(public_data.path(tmp_path, name), index=False)
    monkeypatch.setattr(features, "MODEL_VARIATIONS", [str(model)])
    level, saved = log.level, tmp_path / "tables.json"

    def run(*parts):
        sizes = ["--train-size", "10", "--held-out", "8", "--repeats", "1"]
        main([str(tmp_path), "--model", str(model), "--json", str(saved), *sizes, "--only", *parts])
        return json.loads(saved.read_text())["tables"]

    yield run
    log.setLevel(level)


def test_the_command_prints_and_saves_every_cell(run, capsys):
    (rows,) = run("passes").values()
    assert [row["job"] for row in rows] == [
        "one pass",
        "chronometry",
        "relay",
        "Deep Noir",
        "distance",
    ]
    unit, *jobs = rows
    for row in jobs:
        assert row["passes"] == pytest.approx(row["seconds"] / unit["seconds"])
        assert None not in row.values()
    assert capsys.readouterr().out.count("\n| tiny | ") == len(rows)


@pytest.mark.slow
def test_every_part_that_needs_no_other_process_runs(run):
    tables = run("targets", "calls", "variations", "many")
    assert len(tables) == len(GROUPS["targets"]) + 3
    assert all(tables.values())


def test_a_failing_row_is_reported_and_the_others_still_run(run, monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no cache today")

    monkeypatch.setattr(baselines, "cached_lens", broken)
    with pytest.raises(SystemExit, match="run_with_cache"):
        run("routes")
    *_, failed, measured = capsys.readouterr().out.splitlines()
    assert "failed: no cache today" in failed
    assert "at least 50" in measured


def test_a_folder_without_the_data_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert "sms_spam.csv is missing" in capsys.readouterr().err


def test_a_pass_gives_the_logits_of_each_prompt_alone():
    model, prompts = tiny.huggingface("llama"), tiny.task().tokens(tiny.model())
    alone = torch.stack([model(torch.tensor([tokens])).logits[0, -1] for tokens in prompts])
    torch.testing.assert_close(baselines.plain_pass(model, prompts), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SOME_GPT2)
def test_the_transformer_lens_routes_give_the_same_answers_as_ours(name):
    model, task = tiny.model(name), tiny.task(20)
    prompts = task.tokenized(model)
    hooks = [("blocks.1.hook_resid_pre", lambda stream, hook: stream.roll(1, -1))]
    hooked = baselines.hooked_pass(model, prompts.tokens, hooks)[
        :, list(prompts.objective.candidates)
    ]
    np.testing.assert_allclose(hooked, tiny.label_logits(model, task, fwd_hooks=hooks), atol=1e-4)
    lens = baselines.cached_lens(model, prompts.tokens, prompts.objective.candidates)
    ours = nl.chronometry(model, task).logits
    np.testing.assert_allclose(np.diff(lens.numpy()), np.diff(ours), atol=1e-4)


def test_peak_memory_counts_what_a_job_has_freed_again():
    def job():
        held = np.ones(25_000_000)
        time.sleep(0.3)
        del held

    assert seconds_and_growth(job)[1] == pytest.approx(0.2, abs=0.03)


def test_a_peer_gets_pairs_of_one_prompt_from_each_class():
    problem = Problem("any", [0, 1], [[1, 1], [2], [3], [4, 4]], [1, 0, 1, 0], [])
    assert problem.pairs() == [([3], [2]), ([1, 1], [4, 4])]


def test_a_target_is_missed_on_its_wrong_side():
    verdicts = [at_most(1.2, 1.2), at_most(1.21, 1.2), at_least(50, 50), at_least(49.9, 50)]
    assert [verdict.split()[-1] for verdict in verdicts] == ["met", "missed"] * 2


def test_the_profile_tells_matrix_products_from_other_work():
    square = torch.ones(600, 600)
    assert share_in_products(square.sort) == 0
    assert 0 < share_in_products(lambda: square @ square) <= 1


@pytest.mark.parametrize("frozen", [False, True])
def test_the_peers_attribution_is_ours(frozen):
    model, task = tiny.model(SOME_GPT2[-1]), tiny.completions(4)[[0, 3]]
    expected = nl.head_scores(model, task).mean_attribution
    np.testing.assert_allclose(circuits.Peer(model, task).attribution(frozen), expected, atol=1e-5)
