# Each target sets up what it needs. `make test VENV=.venv-bridge EXTRAS=` uses TransformerLens 4.
# `make test DEVICE=cuda` runs the engine, method and apply tests with their models on that device.
PYTHON ?= python3
DEVICE ?= cpu
VENV ?= .venv
EXTRAS ?= hooked
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST = NOIR_LENS_TEST_DEVICE=$(DEVICE) OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4
TESTS = $(if $(filter cpu,$(DEVICE)),,tests/engine tests/methods tests/steering tests/instruments)
comma = ,

.PHONY: demo test test-slow lint figures

demo: $(VENV)/.installed
	$(BIN)/noir-lens discover spam --model gpt2 --out out/demo --overwrite

test: $(VENV)/.installed-dev
	$(PYTEST) --dist loadfile $(TESTS)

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
