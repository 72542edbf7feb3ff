# Every target sets up its own environment: only python3 and make are needed.
PYTHON ?= python3
VENV ?= .venv
PINS ?= --constraint constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TORCH := .venv-torch/.ready
MINIO := .venv-minio/bin/minio
LIBTPU := $(VENV)/libtpu/.ready
FAULT_TESTS := $(wildcard tests/end_to_end/test_*_faults.py) tests/end_to_end/test_elastic.py
MODEL_TESTS := tests/unit/lm tests/unit/embedding

.PHONY: install run drill ui test test-long test-faults test-runs test-model test-all lint pins

install: $(READY)

# Without bytecode, importing JAX takes several times as long in every process.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(PINS) --editable '.[dev]'
	@touch $@

# Only for the test that transformers loads our exports.
$(TORCH):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile torch==2.13.0 transformers==5.27.1
	@touch $@

# Only for the test that compiles for TPUs. Off the path, or every JAX program would look for one.
$(LIBTPU): $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps "$$($(BIN)/python -c \
		"import importlib.metadata as m; print(min(r for r in m.requires('jax') if 'libtpu' in r).split(';')[0])")"
	@touch $@

# Only for the tests of buckets.
$(MINIO):
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-minio --channel conda-forge minio-server

run: $(READY)
	@$(BIN)/shoal run configs/quickstart.yaml $(ARGS)

drill: $(READY)
	@$(BIN)/shoal drill configs/elastic.yaml --fresh $(ARGS)

ui: $(READY)
	@$(BIN)/shoal ui

test: $(READY)
	$(BIN)/pytest -m 'not long and not extended' --numprocesses=2 --dist=loadfile $(ARGS)

# All at once: a fault test spends much of its time waiting, and the model's tests fill that in.
test-long: $(READY)
	$(MAKE) --jobs=3 --no-print-directory test-runs test-faults test-model

test-faults: $(READY)
	$(BIN)/pytest -m long $(FAULT_TESTS) $(ARGS)

test-runs: $(READY) $(MINIO)
	$(BIN)/pytest -m long $(addprefix --ignore=,$(FAULT_TESTS) $(MODEL_TESTS)) $(ARGS)

# libtpu is built for Linux on x86-64 alone, and not every package mirror serves it.
test-model: $(READY) $(TORCH)
	@$(MAKE) --no-print-directory $(LIBTPU) || echo 'warning: no libtpu, so NOTHING IS COMPILED FOR TPUS'
	$(BIN)/pytest -m long $(MODEL_TESTS) $(ARGS)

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
