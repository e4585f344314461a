import inspect
import json
import re

import browser
import numpy as np
import plotly.graph_objects as go
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import noir_lens as nl
from noir_lens.plots import save_figure, sized, theme
from noir_lens.plots.text import width_of, wrapped
from noir_lens.report import write_figures

LONG = "the film was great 語 and the plot was very dull " * 4
FONTS = """() => [...document.querySelectorAll('.js-plotly-plot:has(.scatter) svg text')]
  .map(text => [text.style.fontFamily, parseFloat(text.style.fontSize)])"""


@pytest.fixture(scope="module")
def figures():
    """One for each way in which panels are arranged."""
    model, other = (tiny.model(tiny.SOME_MODELS[-1], seed) for seed in (0, 1))
    task, prompts = tiny.task(20), tiny.completions()
    small = {"seeds": 1, "train_size": 10, "templates": [], "corrections": False}
    curve, prints = nl.chronometry(model, task), nl.fingerprint(model, task, **small)
    both = nl.compare_fingerprints([prints, nl.fingerprint(other, task, **small)])
    return {
        "curve": curve.plot(),
        "curves": curve.plot(nl.chronometry(other, task), panels="all"),
        "prompt": nl.chronometry(model, LONG, labels=["good", "bad"]).plot(slice(14)),
        "patching": nl.patch(model, prompts).plot(),
        "diff": nl.diff(model, other, task).plot(),
        "fingerprints": both.plot(),
        "tree": both.plot_tree(),
    }


def at(size, figure):
    return sized(lambda: figure)(size=size)


def test_a_plot_keeps_its_own_parameters_and_gains_a_size():
    @sized
    def plot(title, *others, height=300):
        """A figure."""
        return theme.figure(title, height=height)

    assert list(inspect.signature(plot).parameters) == ["title", "others", "height", "size"]
    assert plot.__doc__.startswith("A figure.") and "column" in plot.__doc__
    assert plot("a").layout.width is None
    assert [plot("a", size=size).layout.width / 96 for size in ("column", "page")] == [3.25, 6.75]
    with pytest.raises(nl.NoirLensError, match="column"):
        plot("a", size="poster")


def test_a_size_changes_no_number_and_leaves_the_original_alone(figures):
    for figure in figures.values():
        before = json.loads(figure.to_json())
        for old, new in zip(figure.data, at("column", figure).data, strict=True):
            for values in {"x", "y", "z"} & set(old):
                np.testing.assert_array_equal(old[values], new[values])
        assert json.loads(figure.to_json()) == before


def test_a_panel_keeps_its_own_axis_and_a_stacked_one_gets_the_shared_one(figures):
    titles = {
        size: [axis.title.text for axis in at(size, figures["patching"]).select_yaxes()]
        for size in ("column", "page")
    }
    assert titles["column"] == ["Layer", "Layer", "Attribution"]
    assert titles["page"] == ["Layer", None, "Attribution"]


def test_every_hover_names_its_values(figures):
    for trace in (trace for figure in figures.values() for trace in figure.data):
        if trace.hoverinfo != "skip" and not np.array_equal(trace.x, [None]):
            assert re.search("[a-z]{3}", re.sub("%{.*?}|</?extra>", "", trace.hovertemplate))


@given(st.text("ab -/<&$", max_size=40), st.integers(20, 200))
def test_wrapping_loses_no_character_and_splits_no_entity(text, room):
    lines = wrapped(theme.escaped(text), room, 10).split("<br>")
    assert "".join(lines).replace(" ", "") == theme.escaped(text).replace(" ", "")
    assert all(line.count("&") == line.count(";") for line in lines)


@pytest.mark.slow
@pytest.mark.vital
def test_no_text_is_cut_or_overlaps_in_a_column_or_a_narrow_window(figures, tmp_path):
    shown = [at("column", figure) for figure in figures.values()]
    # Without its `meta`, a page shows a figure as a notebook does, and not in its form for phones.
    shown += [go.Figure(figure).update_layout(meta=None) for figure in figures.values()]
    mine = go.Figure(figures["fingerprints"]).update_layout(font={"family": "serif", "size": 7})
    with browser.page_of(495) as page:
        page.goto(write_figures(tmp_path / "all.html", "All", shown).as_uri())
        faults = page.evaluate(browser.FAULTS)
        assert faults == [[]] * len(shown)
        page.goto(save_figure(mine.update_layout(width=460), tmp_path / "mine.html").as_uri())
        families, sizes = zip(*page.evaluate(FONTS), strict=True)
    assert set(families) == {"serif"} and max(sizes) == 10  # the title's is 1.4 times the font's


def test_wrapping_twice_changes_no_text_and_wide_letters_get_more_room():
    for text in ("loss is 5 - 3 here", "my_finetuned_checkpoint_v2"):
        for room in range(80, 160, 6):
            assert wrapped(wrapped(text, room, 12), 2000, 12) == text
    assert width_of("日本語の文", 12) == pytest.approx(5 * 12)


def test_a_figure_whose_axes_the_user_has_changed_is_still_written(tmp_path):
    figure = theme.figure("A title").add_scatter(y=[1, 2]).update_xaxes(tickvals=[0], ticktext=[7])
    assert "A title" in save_figure(figure, tmp_path / "figure.html").read_text("utf-8")
