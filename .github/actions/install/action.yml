name: Install Longwatch
description: Installs the checkout with its pinned libraries, and puts `longwatch` on the path.
inputs:
  torch-index:
    description: A package index to take torch from. By default a runner without a GPU gets PyTorch's own CPU build.
    required: false
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        # Exact, since the prompts are CPython's help text and another text starts new series.
        python-version: "3.11.9"
        cache: pip
        cache-dependency-path: constraints.txt
    - shell: bash
      env:
        TORCH_INDEX: ${{ inputs.torch-index }}
      run: |
        # A fork's pull request sees no variables, so the default must be the small download.
        if [ -z "$TORCH_INDEX" ] && ! command -v nvidia-smi > /dev/null; then
          python -m venv .venv
          .venv/bin/pip install --quiet --constraint constraints.txt uv
          .venv/bin/uv pip install --quiet --python .venv --constraints constraints.txt --torch-backend cpu torch
        fi
        make install PYTHON=python
        echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
