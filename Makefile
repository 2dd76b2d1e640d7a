PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

# Trains a small MoE language model on Python's standard library, then samples from it.
demo: .venv/installed
	out=runs/demo-$$(date +%Y%m%d-%H%M%S) && $(BIN)/sparsegate train --out $$out && $(BIN)/sparsegate generate $$out "def "

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/installed
