# Every target sets up its own environment: only python3 and make are needed.
PYTHON ?= python3
VENV ?= .venv
PINS ?= --constraint constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: install run drill ui test test-long test-all lint pins

install: $(READY)

# Without bytecode, importing JAX takes several times as long in every process.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(PINS) --editable '.[dev]'
	@touch $@

run: $(READY)
	@$(BIN)/shoal run configs/quickstart.yaml $(ARGS)

drill: $(READY)
	@$(BIN)/shoal drill configs/elastic.yaml --fresh $(ARGS)

ui: $(READY)
	@$(BIN)/shoal ui

test: $(READY)
	$(BIN)/pytest -m 'not long' $(ARGS)

test-long: $(READY)
	$(BIN)/pytest -m long $(ARGS)

test-all: test test-long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Moves constraints.txt to the newest versions that Python 3.11 can have.
pins: $(READY)
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --extra dev \
		--no-header --no-annotate --output-file constraints.txt pyproject.toml
