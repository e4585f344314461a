# Each target sets up what it needs. `make test VENV=.venv-bridge EXTRAS=` uses TransformerLens 4.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= hooked
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4
comma = ,

.PHONY: demo test test-slow lint figures

demo: $(VENV)/.installed
	$(BIN)/noir-lens discover spam --model gpt2 --out out/demo --overwrite

test: $(VENV)/.installed-dev
	$(PYTEST) --dist loadfile

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: $(VENV)/.installed-dev
	$(BIN)/python figures/draw.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@ $(VENV)/.installed
