PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt

# With an NVIDIA driver, `===` rules out a "+cpu" build. Without one, pip prefers a "+cpu" build wherever it
# sees one, such as at TORCH_INDEX.
TORCH_VERSION := 2.13.0
TORCH := torch$(if $(shell command -v nvidia-smi),===,==)$(TORCH_VERSION)
# A CUDA build of torch brings its own Triton; this one is for the CPU build.
TRITON := triton==3.9.0

.PHONY: install run test

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Longwatch needs Python 3.11 or newer: try make PYTHON=python3.12")'
	@echo "Installing into .venv; the first time takes a few minutes." >&2
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) '$(TORCH)'
	test "$$(uname)" != Linux || $(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) '$(TRITON)'
	$(PIP) --editable '.[dev]'
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest
