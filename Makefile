PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint stress test-install bench bench-all test-gpu bench-gpu

demo: $(VENV)/demo.installed
	$(BIN)/python -m monai_inv demo $(if $(SCAN),"$(SCAN)")

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest --numprocesses 2

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

# Kernels with bounds checking get a cache of their own.
stress: $(VENV)/dev.installed
	MONAI_INV_STRESS=1 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(VENV)/checked-kernels $(BIN)/python -m pytest tests/test_stress.py

test-install:
	PYTHON=$(PYTHON) .ci/install

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ONLY)

bench-all: bench
	$(BIN)/python -m benchmarks growth breadth
	$(BIN)/python -m benchmarks breadth --threads 1

# These two install nothing: they use the torch of $(PYTHON), which must be a CUDA build.
# Only the modules with CUDA cases are collected, since others import the test extra.
GPU_TESTS = $(shell grep -lE '"cuda"|DEVICES' tests/test_*.py)

test-gpu:
	REQUIRE_GPU=1 $(PYTHON) -m pytest $(GPU_TESTS) -k "cuda or test_gpu.py"

bench-gpu:
	$(PYTHON) -m benchmarks gpu

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
