import time

import numpy as np
import pytest
import tiny

import noir_lens as nl
from noir_lens.core import stats

TRAIN, HELD_OUT = tiny.task(70).split(40)


@pytest.fixture(scope="module")
def model():
    return tiny.model(tiny.SOME_MODELS[-1])


@pytest.fixture(scope="module")
def found(model):
    return nl.discover(model, TRAIN, top_layers=2)


@pytest.mark.parametrize(
    "options", [{"method": "relay"}, {"rounds": 3}, {"mask": "none"}, {"positions": "all"}]
)
def test_the_sliders_start_on_the_steering_that_was_found(model, options):
    found = nl.discover(model, TRAIN, **options)
    assert found.helps
    expected = nl.evaluate(model, HELD_OUT, found).logits
    np.testing.assert_allclose(found.explore(model, HELD_OUT).logits, expected, atol=1e-3)


@pytest.mark.parametrize("mask", ["heads", "slices"])
def test_a_layer_that_was_not_searched_scores_as_a_search_of_it_would(model, mask):
    found = nl.discover(model, TRAIN, layers=[2], mask=mask)
    explorer, way = found.explore(model, TRAIN), [*found.chosen["sign"], 1][0]
    trials = nl.discover(model, TRAIN, layers=[0], magnitude=6.0, mask=mask).trials[1:]
    for trial in trials.itertuples():
        for name, value in {
            "layer": 0,
            "heads": trial.n_heads,
            "magnitude": 6 * trial.sign * way,
        }.items():
            explorer.sliders[name].value = value
        loss = stats.log_loss(explorer.logits, TRAIN.targets)
        assert loss == pytest.approx(trial.log_loss, abs=1e-4)


def test_the_table_and_figure_show_what_was_fixed_and_broken(model, found):
    explorer = found.explore(model, HELD_OUT)
    before, after = nl.evaluate(model, HELD_OUT), nl.evaluate(model, HELD_OUT, found)
    expected = {
        row: "fixed" if after.correct[row] else "broken"
        for row in np.flatnonzero(before.correct != after.correct)
    }
    assert expected
    assert explorer.changes["change"].to_dict() == expected
    assert all(HELD_OUT.texts[row] in explorer.table.value for row in expected)
    assert sum(y > 0 for trace in explorer.figure.data for y in trace.y) == after.correct.sum()

    explorer.sliders["magnitude"].value = 0
    assert explorer.changes.empty
    assert explorer.table.value == ""
    for trace in explorer.figure.data:
        np.testing.assert_allclose(trace.y, trace.x, atol=1e-4)


def test_the_caption_says_whose_examples_these_are(model, found):
    assert "40 are train examples" in found.explore(model, TRAIN).status.value
    assert "30 are held-out examples" in found.explore(model, HELD_OUT).status.value
    assert "include 40 train examples" in found.explore(model, tiny.task(70)).status.value


def test_no_direction_is_fitted_on_held_out_labels(model, found):
    flipped = HELD_OUT.replace(labels=[{"bad": "good", "good": "bad"}[x] for x in HELD_OUT.labels])
    explorers = [found.explore(model, task) for task in (HELD_OUT, flipped)]
    for layer in explorers[0].sliders["layer"].options:
        for explorer in explorers:
            explorer.sliders["layer"].value = layer
        np.testing.assert_allclose(explorers[0].logits, explorers[1].logits, atol=1e-5)


def test_a_steering_that_changes_nothing_can_be_explored(model):
    found = nl.discover(model, TRAIN, magnitude=1e-9)
    assert not found.helps
    explorer = found.explore(model, TRAIN)
    assert explorer.changes.empty
    explorer.sliders["magnitude"].value = 20
    assert not explorer.changes.empty


def test_a_notebook_is_shown_the_widget_with_texts_as_text(model, found):
    hostile = HELD_OUT.replace(texts=[f"<b>$x$</script> {text}" for text in HELD_OUT.texts])
    explorer = found.explore(model, hostile)
    explorer.sliders["magnitude"].value = -20
    shown = explorer.table.value
    explorer.sliders["magnitude"].value = 20
    shown += explorer.table.value
    assert "&lt;b&gt;$x$&lt;/script&gt;" in shown
    assert "<b>" not in shown
    assert "mathjax_ignore" in shown
    assert "application/vnd.jupyter.widget-view+json" in explorer._repr_mimebundle_()


def test_another_model_is_refused(found):
    with pytest.raises(nl.NoirLensError, match="other weights"):
        found.explore(tiny.model(tiny.SOME_MODELS[-1], seed=1), TRAIN)


@pytest.mark.slow
def test_a_move_at_the_first_layer_of_gpt2_costs_a_fraction_of_a_pass(gpt2):
    model, (train, _) = gpt2, nl.load_task("sentiment").split(50)
    found = nl.discover(model, train, layers=[0], magnitude=1.0)
    explorer = found.explore(model, train)
    explorer.sliders["layer"].value = 0
    start = time.process_time()
    nl.record(model, train)
    middle = time.process_time()
    explorer.sliders["magnitude"].value = 3
    assert time.process_time() - middle < (middle - start) / 5


def test_of_a_task_too_large_to_train_on_a_sample_is_shown_under_its_own_row_numbers(model, found):
    task = tiny.task(5100, seed=1)
    explorer = found.explore(model, task)
    assert "128 (of 5100)" in repr(explorer) and len(explorer.changes)
    assert all(task.texts[row] == text for row, text in explorer.changes["text"].items())


def test_an_empty_task_is_refused(model, found):
    with pytest.raises(nl.NoirLensError, match="no examples"):
        found.explore(model, TRAIN[:0])


def test_the_magnitude_starts_as_the_summary_gives_it_whatever_the_sign(model):
    signs = set()
    for layer in range(3):
        for train in (TRAIN, TRAIN.replace(labels=TRAIN.labels[::-1])):
            found = nl.discover(model, train, layers=[layer])
            explorer = found.explore(model, train)
            signs |= set(found.chosen["sign"])
            assert explorer.sliders["magnitude"].value == pytest.approx(found.magnitude or 0)
    assert -1 in signs
