name: Install Longwatch
description: Installs the checkout with its pinned libraries, and puts `longwatch` on the path.
inputs:
  torch-index:
    description: A package index with a CPU build of torch, which is a much smaller download.
    required: false
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        # Exact, since the prompts are CPython's help text and another text starts new series.
        python-version: "3.11.9"
        cache: pip
        cache-dependency-path: constraints.txt
    - shell: bash
      env:
        TORCH_INDEX: ${{ inputs.torch-index }}
      run: |
        make install PYTHON=python
        echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
