import json
import os
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import pytest
import safetensors.numpy
import tiny
import torch

import noir_lens as nl
from noir_lens.core import storage

RELEASED = Path(__file__).parents[1] / "saved" / "format-1"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
"""By file: the start of the table that the release showed for it, and what it predicted."""


def assert_same(ours, theirs):
    assert type(ours) is type(theirs) or np.isscalar(ours)
    if isinstance(ours, pd.DataFrame):
        pd.testing.assert_frame_equal(ours, theirs)
    elif is_dataclass(ours):
        for field in fields(ours):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(
            ours, theirs, strict=isinstance(ours, np.ndarray | torch.Tensor)
        )


@pytest.fixture(scope="module")
def comparison():
    return nl.compare(planted.model(), tiny.task(30), train_size=16, seed=7)


@pytest.fixture
def saved(comparison, tmp_path):
    return comparison.discoveries["deep-noir"][0].save(tmp_path / "found.safetensors")


def rewritten(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        header = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, header | changes)
    return header


def test_results_come_back_whole(comparison, tmp_path):
    curve = nl.chronometry(tiny.model(), tiny.task(6))
    for result in (comparison, curve):
        assert_same(result, nl.load(result.save(tmp_path / "result.safetensors")))


def test_the_file_records_its_origin_and_no_example_text(saved):
    origin, versions = nl.load(saved).steering.origin, json.loads(rewritten(saved)["versions"])
    assert (origin.model, origin.seed) == ("planted", 7)
    assert (origin.format.template, origin.format.classes) == (tiny.TEMPLATE, ("bad", "good"))
    assert (
        torch.__version__.startswith(versions["torch"]) and versions["noir-lens"] == nl.__version__
    )
    assert not any(text.encode() in saved.read_bytes() for text in tiny.task(30).texts)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b"planted", b"painted"),
        lambda data: b"text,label\n" * 9,
        lambda data: safetensors.numpy.save({"weight": np.ones(2)}),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(nl.NoirLensError, match="damaged or was not saved by noir-lens"):
        nl.load(saved)


def test_a_newer_file_asks_for_an_upgrade(saved):
    rewritten(saved, format_version=str(storage.FORMAT_VERSION + 1))
    with pytest.raises(nl.NoirLensError, match=r"newer format.*upgrade"):
        nl.load(saved)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(saved, comparison, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(nl.NoirLensError, match="No space left"):
        comparison.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_file_of_format_1_opens_and_still_steers():
    old = nl.load(RELEASED / "comparison.safetensors")
    assert old.accuracy("unsteered") == 0.5
    for (found,) in old.discoveries.values():
        assert nl.evaluate(planted.model(), tiny.task(20, seed=1), found).accuracy >= 0.9


@pytest.mark.parametrize("name", EXPECTED)
def test_every_kind_that_the_release_saved_opens_whole(name, tmp_path):
    old, expected = nl.load(RELEASED / f"{name}.safetensors"), EXPECTED[name]
    table = json.loads(old.to_frame().head(8).to_json(double_precision=6))
    assert len(old.to_frame()) == expected["rows"]
    widened = ("low", "high") if expected["kind"] == "Comparison" else ()  # these are not saved
    for column, values in expected["table"].items():
        assert column in widened or list(table[column].values()) == values, column
    assert old.summary() and old.plot().data and old._repr_html_()
    assert_same(old, nl.load(old.save(tmp_path / "again.safetensors")))


@pytest.mark.parametrize("name", [name for name in EXPECTED if "p_good" in EXPECTED[name]])
def test_a_steering_that_the_release_saved_predicts_as_it_did(name):
    old = nl.load(RELEASED / f"{name}.safetensors")
    predicted = nl.predict(planted.model(), tiny.task(8, seed=1).texts, old)
    np.testing.assert_allclose(predicted["p_good"], EXPECTED[name]["p_good"], atol=1e-4)
