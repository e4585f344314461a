# Each target sets up what it needs.
# `make test DEVICE=cuda` runs the engine, method and apply tests with their models on that device.
PYTHON ?= python$(shell cat .python-version)
DEVICE ?= cpu
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet
PYTEST = NOIR_LENS_TEST_DEVICE=$(DEVICE) OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4
ON_MODELS = tests/engine tests/methods tests/steering tests/instruments
ON_BRIDGE = tests/engine tests/model tests/instruments tests/steering/test_calls.py
LENS_4 = .venv/lens-4
# The tests call the hub's client directly too, and it overflows on very long timeouts.
test test-slow test-vital test-bridge: export HF_HUB_ETAG_TIMEOUT = 600

.PHONY: demo test test-slow test-vital test-bridge lint figures

demo: .venv/.installed
	$(BIN)/noir-lens discover spam --model gpt2 --out out/demo --overwrite

test: .venv/.installed-dev
	$(PYTEST) --dist loadfile $(if $(filter cpu,$(DEVICE)),,$(ON_MODELS))

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-vital: .venv/.installed-dev
	$(PYTEST) -m "slow and vital"

# TransformerLens 4 has no HookedTransformer. It is laid over the 3.9 of the other targets.
test-bridge: .venv/.installed-dev
	$(INSTALL) --no-deps --upgrade --target $(LENS_4) "transformer-lens>=4,<5"
	PYTHONPATH=$(CURDIR)/$(LENS_4) $(PYTEST) --dist loadfile $(ON_BRIDGE)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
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
