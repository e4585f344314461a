"""Studies of tiny models, saved in folders as a user's would be."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import tiny
from typer.testing import CliRunner

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.experiments.study import cells, run_study
from noir_lens.experiments.study.plan import plan_cells

STUDY = """
[tasks.reviews]
source = "reviews.csv"
template = "Review: {text}\\nAnswer:"

[[grid]]
models = ["gpt2-tiny"]
tasks = ["reviews"]
experiments = ["compare"]
seeds = [0, 1]
train_size = 8
max_held_out = 12
"""
LONGER = STUDY.replace("[0, 1]", "[0, 1, 2]").replace('"compare"', '"compare", "baselines"')


def save_model(folder, seed=0):
    tiny.huggingface(seed=seed).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)


def save_data(folder, seed=0):
    tiny.task(32, seed=seed).to_frame().to_csv(folder / "reviews.csv", index=False)


def write(folder, study=STUDY):
    (folder / "study.toml").write_text(study)
    return folder / "study.toml"


def saved_cells(out):
    return {file.name: file.stat().st_mtime_ns for file in out.glob("cells/*.safetensors")}


def wait_for_a_cell(out, running):
    deadline = time.monotonic() + 300
    while not saved_cells(out):
        assert running()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder with a model, data, a study file and a finished run; and that run."""
    folder = tmp_path_factory.mktemp("study")
    save_model(folder / "gpt2-tiny")
    save_data(folder)
    return folder, run_study(write(folder), folder / "out")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


@pytest.fixture(scope="module")
def unbroken(original, tmp_path_factory):
    folder = shutil.copytree(original[0], tmp_path_factory.mktemp("unbroken") / "copy")
    return run_study(write(folder, LONGER), folder / "fresh").to_frame()


def test_the_table_averages_what_compare_gives_for_each_seed(original):
    folder, study = original
    model, task = nl.load_model(folder / "gpt2-tiny"), tiny.task(32)
    direct = [nl.compare(model, task, train_size=8, max_held_out=12, seed=s) for s in (0, 1)]
    gains = [one.accuracy("relay") - one.accuracy("unsteered") for one in direct]
    row = study.to_frame().set_index("method").loc["relay"]
    assert row["gain"] == pytest.approx(sum(gains) / 2)
    assert (row["runs"], row["improved"]) == (2, sum(gain > 0 for gain in gains))
    layers = [one.discoveries["deep-noir"][0].layer for one in direct]
    assert study.layers["layers"].item().split() == sorted(str(n) for n in layers if n is not None)


def test_a_rerun_in_another_place_runs_nothing_and_loads_no_model(original, folder, monkeypatch):
    monkeypatch.delattr(cells, "load_model")
    again = run_study(folder / "study.toml", folder / "out")
    assert not again.failures
    pd.testing.assert_frame_equal(again.to_frame(), original[1].to_frame())


def test_a_rerun_after_the_code_has_changed_reuses_no_cell(folder, monkeypatch):
    edited = shutil.copytree(Path(nl.__file__).parent, folder / "noir_lens")
    hash_of = cells._own_code.__wrapped__
    assert hash_of(edited) == cells._own_code()
    with (edited / "core/ridge.py").open("a") as file:
        file.write("_STRENGTH = 2.0\n")
    monkeypatch.setattr(cells, "_own_code", lambda: hash_of(edited))
    monkeypatch.delattr(cells, "load_model")  # so a cell that is run again fails
    assert len(run_study(folder / "study.toml", folder / "out").failures) == 2


@pytest.mark.slow
def test_a_rerun_does_only_the_damaged_cell(original, folder):
    before = saved_cells(folder / "out")
    damaged, whole = sorted(before)
    (folder / "out/cells" / damaged).write_bytes(b"half a file")
    again = run_study(folder / "study.toml", folder / "out")
    assert saved_cells(folder / "out")[whole] == before[whole]
    pd.testing.assert_frame_equal(again.to_frame(), original[1].to_frame())


@pytest.mark.parametrize(
    "change",
    [
        lambda folder, _: write(folder, STUDY.replace("Review:", "Film:")),
        lambda folder, _: write(folder, STUDY.replace("= 12", "= 10")),
        lambda folder, _: write(folder, STUDY + "options = { mask = 'none' }"),
        lambda folder, _: write(folder, STUDY + "dtype = 'bfloat16'"),
        lambda folder, _: save_data(folder, seed=1),
        lambda folder, _: save_model(folder / "gpt2-tiny", seed=1),
        lambda _, monkeypatch: monkeypatch.setattr(cells.metadata, "version", lambda _: "99"),
    ],
    ids=["template", "size", "option", "dtype", "data", "weights", "version"],
)
def test_whatever_changes_a_result_changes_its_key(folder, monkeypatch, change):
    def names():
        planned = plan_cells(folder / "study.toml", None)
        return {cell.file_name(cell.model.contents()) for cell in planned}

    saved = set(saved_cells(folder / "out"))
    assert names() == saved
    change(folder, monkeypatch)
    assert not names() & saved


def test_a_failed_cell_is_reported_and_the_rest_still_run(folder):
    (folder / "empty").mkdir()
    study = STUDY.replace('["gpt2-tiny"]', '["empty", "gpt2-tiny"]').replace("[0, 1]", "[5]")
    done = run_study(write(folder, study), folder / "out")
    assert list(done.failures) == ["compare of empty on reviews, seed 5"]
    assert set(done.to_frame()["model"]) == {"gpt2-tiny"}
    again = nl.load(done.save(folder / "study.safetensors"))
    assert "Failed: compare of empty" in again.summary()
    assert again.plot().data


def test_a_study_in_which_all_failed_still_has_its_tables(folder):
    done = run_study(write(folder, STUDY + "folds = 50"), folder / "out")
    assert all("Too few examples" in why for why in done.failures.values())
    assert done.to_frame().empty
    assert done.layers.empty
    assert not done.plot().data


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ("[[grid", "Cannot read the study"),
        (STUDY.replace("models", "modles"), "grid.1.modles"),
        (STUDY.replace("= 8", "= '8'"), "grid.1.train_size"),
        (STUDY.replace('"compare"', '"contrast"'), "'washout'"),
        (STUDY.replace('["reviews"]', '["spam"]'), "'reviews'"),
        (STUDY.replace("reviews.csv", "other.csv"), "--data"),
        (STUDY + "options = { rank = 2 }", "no option 'rank'"),
        (STUDY + STUDY[STUDY.index("[[grid]]") :] + "folds = 2", "two sets of settings"),
    ],
)
def test_a_mistake_in_the_file_is_refused_before_anything_runs(folder, study, message):
    with pytest.raises(nl.NoirLensError, match=message):
        run_study(write(folder, study), folder / "fresh")
    assert not (folder / "fresh").exists()


@pytest.mark.parametrize("file", (Path(__file__).parents[2] / "studies").glob("*.toml"))
def test_the_shipped_studies_are_valid(file, tmp_path):
    for name in ("sms_spam", "sst2", "mcq"):
        tiny.task(8).to_frame().to_csv(tmp_path / f"{name}.csv", index=False)
    assert {"spam", "sentiment"} <= {cell.task.name for cell in plan_cells(file, tmp_path)}


def test_the_command_reports_failures_and_still_writes_its_files(folder):
    arguments = ["study", str(write(folder, STUDY + "folds = 50")), "--out", str(folder / "out")]
    result = CliRunner().invoke(app, arguments)
    assert "2 cell(s) failed" in str(result.exception)
    assert "Too few examples" in (folder / "out/report.html").read_text("utf-8")
    assert "gain" in pd.read_csv(folder / "out/table.csv")


@pytest.mark.slow
def test_a_study_that_is_killed_and_rerun_gives_the_table_of_an_unbroken_one(folder, unbroken):
    out, start = folder / "fresh", "from noir_lens.cli import main; main()"
    command = [sys.executable, "-c", start, "study", write(folder, LONGER), "--out", out, "--json"]
    with subprocess.Popen(command) as process:
        try:
            wait_for_a_cell(out, lambda: process.poll() is None)
        finally:
            process.kill()
    before = saved_cells(out)
    assert 0 < len(before) < 6
    printed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert before.items() < saved_cells(out).items()
    pd.testing.assert_frame_equal(pd.DataFrame(printed["table"]), unbroken)
    assert "baselines of gpt2-tiny on reviews, seed 2" in (out / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_same_table(folder, unbroken):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=scheduler, **loopback
        ) as cluster,
        ThreadPoolExecutor(1) as pool,
    ):
        file, out = write(folder, LONGER), folder / "fresh"
        running = pool.submit(run_study, file, out, scheduler=cluster.scheduler_address)
        wait_for_a_cell(out, lambda: not running.done())
        workers = cluster.scheduler.workers
        busy = max(workers.values(), key=lambda worker: len(worker.processing))
        assert busy.processing
        os.kill(cluster.workers[busy.name].pid, signal.SIGKILL)
        done = running.result(timeout=600)
        assert busy.address not in workers
    assert not done.failures
    pd.testing.assert_frame_equal(done.to_frame(), unbroken)
