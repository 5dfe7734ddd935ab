name: Performance

# Never pull_request_target: this runs the pull request's code, so it gets no secret and cannot write.
on:
  pull_request:
    paths: ["benchmarks/**", "engine/**", "kernels/**", "src/**"]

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
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          torch-index: ${{ vars.TORCH_INDEX }}
      # HEAD is the trial merge, and its first parent the branch that it would go into.
      - name: Measure both sides in turn on this runner
        shell: bash
        env:
          LONGWATCH_PROFILE: smoke
        run: longwatch compare 'HEAD^1' HEAD --run --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
