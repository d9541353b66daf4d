PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo lint test test-browser test-compiler test-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt requirements-console.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements-console.txt
	touch $@

demo: install
	$(BIN)/python -m lorapod.demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-browser: install
	$(BIN)/pytest -m browser tests/showing tests/console

test-compiler: install
	$(BIN)/pytest -m compiler

test-gpu: install
	PYTORCH_ALLOC_CONF=expandable_segments:True $(BIN)/pytest -m gpu
