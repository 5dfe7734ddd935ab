name: Performance

# Never pull_request_target: this runs the pull request's code, so it gets no secret and cannot write.
# comment.yml posts the report.
on:
  pull_request:
    paths: ["benchmarks/**", "engine/**", "kernels/**", "src/**", "constraints.txt", "pyproject.toml"]

permissions:
  contents: read

concurrency:
  group: performance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          torch-index: ${{ vars.TORCH_INDEX }}
      # HEAD is the trial merge, and its first parent the branch that it would go into.
      - name: Measure both sides in turn on this runner
        shell: bash
        env:
          LONGWATCH_PROFILE: gate
        run: longwatch compare 'HEAD^1' HEAD --run --format markdown | tee -a "$GITHUB_STEP_SUMMARY" "$RUNNER_TEMP/report.md"
      - name: Hand over the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: ${{ runner.temp }}/report.md
          if-no-files-found: ignore
          overwrite: true
          retention-days: 3
