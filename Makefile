# Each target builds the environment that it needs. Set PYTHON to choose the interpreter.
PYTHON ?= python3
# What the tests install beside fedq. `make test TORCH=torch==2.13.0` adds PyTorch's tests.
TORCH ?=

.PHONY: demo test test-slow lint

demo: .venv/installed
	.venv/bin/fedq demo

test: lint
	.venv-dev/bin/pytest -n auto --maxprocesses 4 --dist worksteal -rs

test-slow: .venv-dev/installed
	.venv-dev/bin/pytest -m slow -rs --timeout 3600

lint: .venv-dev/installed
	$(if $(TORCH),.venv-dev/bin/pip install --quiet '$(TORCH)' opacus)
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-dev/installed: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install --quiet --editable '.[dev]'
	touch $@
