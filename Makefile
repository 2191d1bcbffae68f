# `make demo` and `make test` install into .venv. TORCH is the PyTorch version that the tests run with.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-slow lint gpu-check

demo: .venv/installed
	$(BIN)/wikikg-scale train --data demo --out runs/demo
	$(BIN)/wikikg-scale evaluate runs/demo
	$(BIN)/wikikg-scale predict runs/demo --head weeping_starfern --relation pollinated_by --keep-known -k 3
	$(BIN)/wikikg-scale predict runs/demo --nearest silver_moonfern -k 3

test: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, because a GPU node may be offline. Uses .venv if it exists, otherwise python3.
PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
gpu-check:
	$(PYTHON) -m benchmarks.gpu

.venv/installed: setup.cfg
	python3 -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
