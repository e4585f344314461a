import logging
import re
import subprocess
import sys
from functools import partial
from inspect import signature
from pathlib import Path

import pytest
import stand_ins
from typer.main import get_command

import noir_lens as nl
from noir_lens.cli import app
from noir_lens.core.messages import log

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[bdfs]*/*.md"))]
VITAL = [ROOT / "README.md", ROOT / "docs/crystallization.md", ROOT / "docs/gradient.md"]

# The only command lines that are not run here.
NOT_RUN = (
    "make test",  # it is what runs these tests
    "python -m benchmarks DATA_FOLDER --only peers",  # it installs two more environments
    *("micromamba ", "hf download ", "python convert_hf_to_gguf.py ", "llama-server "),  # llama.cpp
)
# The tests' own environment stands in for the one that make would install.
PRELUDE = 'make() { command make -o .venv/.installed -o .venv/.installed-dev "$@"; }'


SNIPPET = re.compile(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def words(text, number=float):
    """Decimals become numbers, since their last digit can differ between processors."""
    parts = re.findall(r"\d+\.\d+|\w+|\S", text)
    return [number(float(part)) if re.fullmatch(r"\d+\.\d+", part) else part for part in parts]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def each_page(having=None):
    pages = [page for page in PAGES if not having or blocks(page, having)]
    cases = [
        pytest.param(x, id=str(x.relative_to(ROOT)), marks=[pytest.mark.vital] * (x in VITAL))
        for x in pages
    ]
    return pytest.mark.parametrize("page", cases)


@pytest.mark.slow
@each_page("python")
def test_the_snippets_of_a_page_run_and_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    handlers = [logging.StreamHandler(sys.stdout)] if page.name == "data.md" else []
    monkeypatch.setattr(log, "handlers", handlers)  # only that page shows its notices
    names = {"__name__": "__main__"}
    for snippet, shown in SNIPPET.findall(page.read_text()):
        exec(compile(snippet, page.name, "exec"), names)
        printed = capsys.readouterr().out
        if shown:
            assert words(printed) == words(shown, partial(pytest.approx, rel=0.02, abs=0.011))


@pytest.mark.slow
@each_page("sh")
def test_the_commands_of_a_page_run_from_top_to_bottom(page, tmp_path):
    lines = "".join(blocks(page, "sh")).splitlines()
    script = "\n".join([PRELUDE, *(line for line in lines if not line.startswith(NOT_RUN))])
    place = {"cwd": tmp_path, "env": stand_ins.workplace(tmp_path)}
    shell = ["bash", "-o", "pipefail", "-exc", script]
    done = subprocess.run(shell, **place, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@each_page()
def test_every_link_to_a_file_leads_to_one(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page()
def test_every_command_line_uses_a_real_command_and_its_options(page):
    commands = get_command(app).commands
    text = page.read_text().replace("\\\n", " ")
    for name, rest in re.findall(
        r"(?:^|`|bin/) *noir-lens ([a-z][a-z-]+)([^`\n#|]*)", text, re.MULTILINE
    ):
        if name in commands or "--" in rest:
            known = {flag for p in commands[name].params for flag in (*p.opts, *p.secondary_opts)}
            assert set(re.findall(r"(?<= )--[\w-]+", rest)) <= known | {"--help"}


def test_every_public_name_and_command_is_in_the_reference():
    reference = (ROOT / "docs/reference.md").read_text()
    commands = [command.callback.__name__.replace("_", "-") for command in app.registered_commands]
    assert all(getattr(nl, name) for name in nl.__all__)
    assert [name for name in (*nl.__all__, *commands) if f"`{name}" not in reference] == []


@pytest.mark.parametrize("name", sorted(set(nl.__all__) - {"NoirLensError", "Steering"}))
def test_every_parameter_of_a_public_name_is_documented(name):
    public = getattr(nl, name)
    documented = re.findall(r"^\s+\**(\w+): ", public.__doc__, re.MULTILINE)
    assert set(signature(public).parameters) <= set(documented)
