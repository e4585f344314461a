import logging
import sys

import pytest
import tiny

from noir_lens.cli import main
from noir_lens.core.messages import log


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.huggingface().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command beside reviews.csv. Returns its exit message, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    tiny.task(120).to_frame().to_csv("reviews.csv", index=False)

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["noir-lens", *map(str, words)])
        log.handlers.clear()
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    yield command
    log.setLevel(logging.NOTSET)
