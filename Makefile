# Each target sets up what it needs.
# `make test DEVICE=cuda` runs the engine, method and apply tests with their models on that device.
PYTHON ?= python$(shell cat .python-version)
DEVICE ?= cpu
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet
PYTEST = NOIR_LENS_TEST_DEVICE=$(DEVICE) OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4
ON_MODELS = tests/engine tests/methods tests/steering tests/instruments
LENS_4 = .venv/lens-4

.PHONY: demo test test-slow test-long test-bridge lint figures

demo: .venv/.installed
	$(BIN)/noir-lens discover spam --model gpt2 --out out/demo --overwrite

test: .venv/.installed-dev
	$(PYTEST) --dist loadfile $(if $(filter cpu,$(DEVICE)),,$(ON_MODELS))

test-slow: .venv/.installed-dev
	$(PYTEST) -m "slow and not long"

test-long: .venv/.installed-dev
	$(PYTEST) -m long

# TransformerLens 4 has no HookedTransformer. It is laid over the 3.9 of the other targets.
test-bridge: .venv/.installed-dev
	$(INSTALL) --no-deps --upgrade --target $(LENS_4) "transformer-lens>=4,<5"
	PYTHONPATH=$(CURDIR)/$(LENS_4) $(PYTEST) --dist loadfile $(ON_MODELS) tests/model

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: .venv/.installed-dev
	$(BIN)/python figures/draw.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[hooked]"
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[dev,hooked]"
	touch $@ .venv/.installed
