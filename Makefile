PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest

# Trains a small MoE language model on Python's standard library, then samples from it.
demo: .venv/installed
	out=runs/demo-$$(date +%Y%m%d-%H%M%S) && $(BIN)/sparsegate train --out $$out && $(BIN)/sparsegate generate $$out "def "

test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests again, on the lowest versions that pyproject.toml allows. On Linux, torch's download is several GB.
test-lowest: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct --only-binary :all: \
		--editable ".[hf,tensorboard,triton]"
	$(BIN)/uv pip install --python .venv-lowest hypothesis pytest pytest-xdist
	OMP_WAIT_POLICY=PASSIVE .venv-lowest/bin/pytest --numprocesses 2 --dist loadfile

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/installed
