"""Nothing is replaced unasked, and a folder holds one whole run."""

import errno
import os
from pathlib import Path

import pytest

import noir_lens as nl
from noir_lens.cli.options import ModelOptions
from noir_lens.cli.places import RunFolder
from noir_lens.core.storage import write_atomically

STEERING = Path(__file__).parents[1] / "saved/format-1/constant-steering.safetensors"


def contents(folder):
    return {str(f.relative_to(folder)): f.is_dir() or f.read_bytes() for f in folder.rglob("*")}


def visible(folder):
    return {file.name: file.read_text() for file in folder.glob("[!.]*")}


def write_run(folder, content, names="ab", **options):
    place = RunFolder(folder, options.pop("name", "run"), {n: n for n in names}, **options)
    return place.write(dict.fromkeys(names, lambda path: write_atomically(path, content.encode())))


@pytest.mark.parametrize(
    ("words", "file"),
    [
        (["discover", "reviews.csv", "--out", "."], "report.html"),
        (["chronometry", "reviews.csv", "--out", "."], "crystallization.html"),
        (["fingerprint", "reviews.csv", "--out", "."], "fingerprint.html"),
        (["compare-fingerprints", "a", "b", "--out", "."], "fingerprints.html"),
        (["washout", "reviews.csv", "--out", "."], "washout.html"),
        (["audit", "reviews.csv", "--cap=1", "--out", "."], "capped-steering.safetensors"),
        (["study", "study.toml", "--out", "."], "table.csv"),
        (["predict", STEERING, "reviews.csv", "--out", "mine.csv"], "mine.csv"),
        (["plot", STEERING, "--out", "mine.html"], "mine.html"),
        (["export", STEERING, "--gguf", "mine.gguf"], "mine.gguf"),
    ],
)
def test_a_users_file_is_refused_before_the_model_loads(run, monkeypatch, words, file):
    monkeypatch.setattr(ModelOptions, "load", lambda *_: pytest.fail("The model was loaded."))
    Path(file).write_text("mine")
    message, _, _ = run(*words)
    assert file in message and "--overwrite" in message
    assert Path(file).read_text() == "mine"


def test_a_second_run_replaces_the_first_only_if_asked(run, model_folder, tmp_path):
    words = ["chronometry", "reviews.csv", "--model", model_folder, "--out", "o"]
    run(*words, "--examples", 10)
    before = contents(tmp_path)
    assert "earlier run" in run(*words, "--examples", 12)[0] and contents(tmp_path) == before
    assert not run(*words, "--examples", 12, "--overwrite")[0]
    assert len(nl.load("o/chronometry.safetensors").targets) == 12


def test_overwriting_removes_all_of_the_earlier_run_and_nothing_of_the_users(tmp_path):
    (tmp_path / "notes").write_text("mine")
    write_run(tmp_path, "first", "abc")
    (tmp_path / "c").write_text("edited")
    write_run(tmp_path, "second", "ad", overwrite=True)
    assert visible(tmp_path) == {"notes": "mine", "c": "edited", "a": "second", "d": "second"}


def test_a_run_never_removes_what_it_reads(tmp_path):
    files = write_run(tmp_path, "first")
    with pytest.raises(nl.NoirLensError, match="which it reads"):
        write_run(tmp_path, "second", "c", overwrite=True, reads=[files["a"]])
    (alias := tmp_path / "alias").hardlink_to(files["a"])
    with pytest.raises(nl.NoirLensError, match="which it reads"):
        write_run(tmp_path, "second", "c", overwrite=True, reads=[alias])


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("step", ["fsync", "rename"])
def test_a_full_disk_half_way_leaves_things_as_they_were(tmp_path, monkeypatch, earlier, step):
    if earlier:
        write_run(tmp_path / "o", "first")
    before, real = contents(tmp_path), getattr(os, step)
    calls_left = iter(range({"fsync": 1, "rename": 5 * earlier}[step], -99, -1))

    def failing(*arguments):
        if next(calls_left) == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, step, failing)
    with pytest.raises(nl.NoirLensError, match=r"o \(No space left"):
        write_run(tmp_path / "o", "second", overwrite=True)
    assert contents(tmp_path) == before


def test_only_the_same_study_resumes(tmp_path):
    for content in ("first", "second"):
        write_run(tmp_path, content, resumes=True)
    assert visible(tmp_path) == {"a": "second", "b": "second"}
    with pytest.raises(nl.NoirLensError, match="earlier run"):
        write_run(tmp_path, "third", name="other", resumes=True)


def test_runs_that_overlap_do_not_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow, named = RunFolder(None, "run", {"a": "a"}), RunFolder(Path("o"), "run", {"a": "a"})
    assert write_run(None, "quick") != slow.write({"a": Path.touch})
    assert Path("noir-lens-out/run-1/a").read_text() == "quick"
    write_run(Path("o"), "quick")
    with pytest.raises(nl.NoirLensError, match="earlier run"):
        named.write({"a": Path.touch})
