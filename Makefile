# Everything is installed into .venv, on first use.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo wheel test lint test-libraries test-versions test-sanitizers

demo: .venv/installed
	$(BIN)/opscope demo

# For the environment's Python and torch, or those of .venv where it has none.
# For several: make wheel PYTHONS="/envs/a/bin/python /envs/b/bin/python"
wheel:
	@if [ -n "$(PYTHONS)" ] || $(PYTHON) -c "import torch" 2>/dev/null; \
	then $(PYTHON) tools/build_wheel.py $(PYTHONS); \
	else $(MAKE) .venv/installed && $(BIN)/python tools/build_wheel.py; fi

test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/opscope doctor
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile -q

lint: .venv/installed-dev web/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd web && npm run --silent check

test-libraries: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 -q -m libraries

test-versions:
	$(PYTHON) tools/test_versions.py

test-sanitizers: .venv/installed-dev
	tools/test_sanitizers.sh $(BIN)/python

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	tools/install_system_packages.sh
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

web/node_modules: web/package-lock.json | .venv/installed-dev
	cd web && npm ci --silent --no-audit --no-fund
	touch $@
