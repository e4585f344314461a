from functools import partial
from itertools import islice, product

import pytest
import tiny
import torch
from torch.profiler import ProfilerActivity, profile

import noir_lens as nl
from noir_lens.core import limits
from noir_lens.model import memory

TRAIN = tiny.task(24)


@pytest.fixture(scope="module")
def model():
    return tiny.model("bridge-llama")


def peak_tensor_bytes(job):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        job()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    held, peak = 0, 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        peak = max(peak, held := held + event.nbytes())
    return peak


@pytest.mark.parametrize(("max_text_tokens", "most"), [(512, 530), (10**6, 640)])
def test_a_text_of_50_000_words_is_cut_and_counted_and_keeps_its_question(
    model, caplog, max_text_tokens, most
):
    texts, labels = ["great " + "plot " * 50_000, "dull"], ["good", "bad"]
    task = nl.Task(texts, labels, template=tiny.TEMPLATE, max_text_tokens=max_text_tokens)
    tokens = task.tokens(model)[0]
    prompt = model.tokenizer.decode(tokens)
    assert most - 30 < len(tokens) <= most
    assert "Review: great plot" in prompt
    assert prompt.endswith(" plot\nAnswer:")
    assert nl.evaluate(model, task).n_cut == 1
    assert "Cut 1 of 2 texts" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["deep-noir", "relay"])
def test_5_000_examples_take_no_more_tensor_memory_than_500(model, method):
    # With texts of one length, both runs have batches of one size.
    texts = [" ".join(words) for words in islice(product(tiny.FILLER, repeat=4), 5_000)]
    many = nl.Task(texts, ["bad", "good"] * 2_500, template=tiny.TEMPLATE)
    found = nl.discover(model, TRAIN, method=method)
    peaks = [peak_tensor_bytes(partial(nl.evaluate, model, t, found)) for t in (many[:500], many)]
    assert 0 < peaks[1] < 1.1 * peaks[0]


def test_a_run_that_cannot_fit_is_refused_before_the_model_runs(monkeypatch):
    model, calls = tiny.model(), []
    model.blocks[0].hook_resid_pre.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(memory, "_free_in_container", lambda: 10_000)
    with pytest.raises(nl.NoirLensError, match=r"needs about .* fewer train examples"):
        nl.discover(model, TRAIN)
    assert not calls


@pytest.mark.parametrize(("limit", "fits"), [("max", True), ("5000", True), ("4999", False)])
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch, limit, fits):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 1500\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert (memory.free_bytes(torch.device("cpu")) >= 2000) == fits


def test_too_many_train_examples_are_refused(model):
    with pytest.raises(nl.NoirLensError, match=r"task\.split"):
        nl.discover(model, tiny.task(limits.MAX_TRAIN_EXAMPLES + 1))


def test_the_limits_count_the_users_examples_and_not_hardenings_copies(model, monkeypatch):
    monkeypatch.setattr("noir_lens.core.limits.MAX_TRAIN_EXAMPLES", 12)
    assert nl.discover(model, tiny.task(12), method="relay", harden=True).hardened
    with pytest.raises(nl.NoirLensError, match="Too few examples"):
        nl.discover(model, tiny.task(2), method="relay", harden=True)
