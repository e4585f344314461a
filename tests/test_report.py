import html
import re
from dataclasses import replace

import browser
import numpy as np
import pytest
import tiny
from plotly.offline import get_plotlyjs

import noir_lens as nl
from noir_lens.methods.interface import METHODS
from noir_lens.report import write_page, write_report

LABELS = ("</script><b>", "=1+1 $x$ {0} %{y}")
NAME = "</title><b>{0} $x$ =1+1</script>"


@pytest.fixture(scope="module")
def results():
    """One result of every kind, with markup wherever a user's words can go."""
    model, plain = tiny.model(tiny.SOME_MODELS[-1]), tiny.task(60)
    labels = [LABELS[target] for target in plain.targets]
    train, held_out = nl.Task(plain.texts, labels, template=tiny.TEMPLATE, name=NAME).split(30)
    comparison, curve = nl.compare(model, train, held_out), nl.chronometry(model, train)
    found, relay = (comparison.discoveries[method][0] for method in ("deep-noir", "relay"))
    lens = nl.chronometry(model, "".join(LABELS), labels=LABELS)
    return {
        "comparison": comparison,
        "curve": curve,
        "found": found,
        "lens": replace(lens, model=NAME, vocabulary=dict.fromkeys(lens.vocabulary, "<b>$x$")),
        "evaluation": comparison.evaluations["relay"][0],
        "relay": relay,
        "reads": relay.steering,
        "steering": found.steering,
        "ranking": found.ranking,
        "heads": found.head_scores,
    }


@pytest.fixture(scope="module")
def report(results, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    return write_report(path, results["comparison"], results["curve"])


def test_the_verdict_comes_first_and_plotly_is_embedded_once(report, results):
    _, page = report.read_text("utf-8").split(get_plotlyjs())
    parts = [html.escape(results["comparison"].verdict), "Recommended", "<table", "<figure>"]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert f"{results['comparison'].accuracy('relay'):.1%}</td>" in page
    assert "http" not in page


def test_the_report_explains_every_row_and_figure_and_shows_the_prompt(
    results, tmp_path, monkeypatch
):
    monkeypatch.setattr(METHODS["deep-noir"], "__doc__", "Finds <heads>.\n\nArgs:\n    none")
    monkeypatch.setattr(METHODS["relay"], "__doc__", "Relay()")
    comparison = results["comparison"]
    rows = comparison.evaluations | {"<mine>": comparison.evaluations["relay"]}
    path = write_report(
        tmp_path / "r.html", replace(comparison, evaluations=rows), results["curve"]
    )
    page = path.read_text("utf-8").split(get_plotlyjs())[1]
    terms = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    assert terms["Deep Noir"] == "Finds &lt;heads&gt;." and terms["The relay"].startswith(
        "A method"
    )
    assert [term for term, text in terms.items() if "elsewhere" in text] == ["&lt;mine&gt;"]
    names = re.findall(r"<tr>\s*<td>(.*?)</td>", page) + re.findall("<th>(.*?)</th>", page)[1:]
    assert sorted(map(html.unescape, names)) == sorted(map(html.unescape, terms))
    assert page.count("<figcaption") == page.count("<figure>") == 6
    assert tiny.TEMPLATE in page


def test_the_reports_lines_of_code_run(report, results, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nl, "load_model", lambda _: tiny.model(tiny.SOME_MODELS[-1]))
    method = results["comparison"].recommended
    results["comparison"].discoveries[method][0].save(f"{method}.safetensors")
    exec(html.unescape(re.search("<pre>(import .*?)</pre>", report.read_text("utf-8"), re.S)[1]))
    assert "label" in capsys.readouterr().out


def test_the_chosen_heads_are_outlined(report, results):
    found = results["found"]
    page = report.read_text("utf-8").split(get_plotlyjs())[1]
    assert found.heads
    for head in found.heads:
        box = f'"x0":{head - 0.5},"x1":{head + 0.5},"xref":"x","y0":{found.layer - 0.5}'
        assert box in page


def test_the_figures_show_every_trial_score_and_read(results):
    found, comparison = results["found"], results["comparison"]
    tried = [y for trace in found.plot().data if "lines" in trace.mode for y in trace.y]
    assert sorted(tried) == pytest.approx(sorted(100 * found.trials["balanced_accuracy"][1:]))
    scores = [trace.x[0] / 100 for trace in comparison.plot().data]
    assert scores == pytest.approx([comparison.accuracy(row) for row in comparison.evaluations])
    assert sum(np.sum(trace.z) for trace in results["relay"].plot().data) == pytest.approx(100)
    assert not replace(found, trials=found.trials[:1]).plot().data


def test_a_notebook_summary_is_short_and_keeps_markup_as_text(results):
    for result in results.values():
        markup = result._repr_html_()
        assert html.escape(result.summary()) in markup
        assert markup.count("<tr") <= 16
        assert markup.count("<b>") == 1
        assert "</script>" not in markup
    assert html.escape(LABELS[0]) in results["evaluation"]._repr_html_()


def test_a_page_takes_its_headings_from_keys_or_kinds(results, tmp_path):
    named = write_page(tmp_path / "a.html", "A", {NAME: results["ranking"]})
    assert f"<h2>{html.escape(NAME)}</h2>" in named.read_text("utf-8")
    unnamed = write_page(tmp_path / "b.html", "B", [results["ranking"]])
    assert "<h2>Layer Ranking</h2>" in unnamed.read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["report", "page"])
@pytest.mark.vital
def test_a_browser_draws_every_figure_offline_with_users_words_as_typed(
    kind, report, results, tmp_path
):
    path = report if kind == "report" else write_page(tmp_path / "page.html", NAME, results)
    requests, errors = [], []
    on_a_phone = kind == "report"
    with browser.page_of(390 if on_a_phone else 900, offline=True, has_touch=on_a_phone) as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("requestfailed", errors.append)
        page.on("pageerror", errors.append)
        page.on("console", lambda note: errors.append(note.text) if note.type == "error" else None)
        page.goto(path.as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('figure')].every(f => f.querySelector('.modebar'))"
        )
        drawn = page.locator("svg text").all_text_contents()
        buttons = {b.get_attribute("data-title") for b in page.locator(".modebar-btn").all()}
        assert page.locator("figure").count() == (6 if kind == "report" else len(results))
        assert page.title().endswith(NAME)
        assert page.locator("h1").inner_text().endswith(NAME)
        assert page.locator("b").count() == 0
        assert not any(page.evaluate(browser.FAULTS)), page.evaluate(browser.FAULTS)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        spare = page.locator(".table").first.evaluate("x => x.clientWidth - x.scrollWidth")
        assert spare >= 0
        zooms = page.locator(".js-plotly-plot").evaluate_all(
            "x => x.map(y => y._fullLayout.dragmode)"
        )
        assert set(zooms) == {not on_a_phone and "zoom"}
    assert (requests, errors) == ([path.as_uri()], [])
    assert {title.split()[0] for title in buttons} == {"Download", "Zoom", "Pan", "Reset"}
    assert kind == "report" or {f"Label: {label}" for label in LABELS} <= set(drawn)
    assert any(NAME.replace(" ", "") in text.replace(" ", "") for text in drawn)
    assert kind == "report" or {*LABELS, "<b>$x$"} <= set(drawn)
