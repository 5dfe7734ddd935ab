PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint .venv/constraints.txt
pinned = $(shell sed -n 's/^$(1)==//p' constraints.txt)

# With an NVIDIA driver, `===` rules out a "+cpu" build. Without one, pip prefers a "+cpu" build wherever it
# sees one, such as at TORCH_INDEX.
TORCH := torch$(if $(shell command -v nvidia-smi),===,==)$(call pinned,torch)

.PHONY: demo gpu-check install peers run test test-all

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt Makefile
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Longwatch needs Python 3.11 or newer: try make PYTHON=python3.12")'
	@echo "Installing into .venv; the first time takes a few minutes." >&2
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	grep -v '^triton==' constraints.txt > .venv/constraints.txt
	$(PIP) $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) '$(TORCH)'
	test "$$(uname)" != Linux || $(BIN)/pip show torch | grep -q '^Requires:.*triton' || $(PIP) 'triton==$(call pinned,triton)'
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/longwatch demo

# `longwatch run` is `asv run`, a table, and what it shows. A failed cell (exit 1) is shown in the dashboard too.
run: install
	$(BIN)/longwatch run || test $$? = 1
	@if test -t 0 && test -t 1; then $(BIN)/longwatch dashboard; else echo "To see the results: $(BIN)/longwatch dashboard"; fi

# llama.cpp is compiled here, for this CPU: a ready-made build would be no fair peer. Flags go in PEERS_FLAGS.
peers: install
	@$(BIN)/python -c 'import gguf, importlib.metadata as m, llama_cpp; m.version("openvino-genai")' 2>/dev/null || { \
		echo "Compiling llama.cpp, once; it needs a C++ compiler and takes 10 to 20 minutes on 2 cores." >&2; \
		CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(PIP) --no-binary llama-cpp-python --editable '.[peers]'; }
	$(BIN)/longwatch peers $(PEERS_FLAGS)

# CI has 20 minutes on 2 slow cores, so it leaves out the tests marked `slow`.
test: SELECT := -m 'not slow'
test test-all: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(SELECT)

# Installs nothing, as GPU hosts often cannot: it takes the first Python whose torch sees a GPU. With TRITON_INTERPRET=1
# it needs none. Flags go in GPU_CHECK_FLAGS.
gpu-check:
	@for python in $(if $(filter file,$(origin PYTHON)),$(BIN)/python) $(PYTHON); do \
		$$python -c 'import os, torch, triton; assert os.getenv("TRITON_INTERPRET") == "1" or torch.cuda.is_available()' \
			2>/dev/null && PYTHONPATH=src exec $$python scripts/gpu_check.py $(GPU_CHECK_FLAGS); \
	done; \
	echo "No Python here has Triton and a torch that sees a GPU: name one with PYTHON=, or rehearse with TRITON_INTERPRET=1." >&2; exit 2
