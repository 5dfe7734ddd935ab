# docs/nightly.md explains this file, and tests/asv_runs/test_five_nights.py plays it.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

# A night starts from the history that the one before has pushed.
concurrency:
  group: nightly
  cancel-in-progress: false

defaults:
  run:
    shell: bash

jobs:
  measure:
    if: github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch
    runs-on: ${{ vars.LONGWATCH_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 290
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        # Slices of the profile's context lengths. For more runners, split each by cost too: ["1/2", "2/2"].
        jobs: ["0-3", "3-999"]
        shard: ["1/1"]
    env:
      LONGWATCH_PROFILE: ${{ vars.LONGWATCH_PROFILE || 'nightly' }}
      LONGWATCH_JOBS: ${{ matrix.jobs }}
      LONGWATCH_SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v7
      # `fetch-depth: 0` would fetch every branch, and with them each old version of the history.
      - name: Fetch this branch's commits
        run: git fetch --quiet --no-tags --unshallow origin "$GITHUB_REF"
      - uses: ./.github/actions/install
        with:
          torch-index: ${{ vars.TORCH_INDEX }}
      - name: Keep the models between nights
        uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface
          key: models-${{ strategy.job-index }}-${{ hashFiles('benchmarks/profiles/*.toml') }}
      - name: Fetch the history
        id: pull
        run: longwatch pull
      - name: Measure the new commits
        id: measure
        # Shorter than the job's, so that the cells that finished are still uploaded.
        timeout-minutes: 200
        run: longwatch run NEW --pool --time-budget 3h
      # Here and not in `publish`, since only the hardware that raised an alert can measure it again.
      - name: Prove or refute the alerts
        id: confirm
        if: ${{ !cancelled() && steps.pull.outcome == 'success' }}
        timeout-minutes: 55
        run: longwatch regressions --confirm --time-budget 45m || [ $? = 1 ] # the verdict is for `publish` to give
      - name: Hand over the database
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: shard-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: longwatch.db* # a killed run's last cells are in longwatch.db-wal
          if-no-files-found: ignore
          retention-days: 14

  # Each step runs although an earlier one failed: a lost shard must not cost the others' results, or the verdict.
  publish:
    needs: measure
    if: ${{ !cancelled() && needs.measure.result != 'skipped' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write # for the branch longwatch-history
    steps:
      - uses: actions/checkout@v7 # one commit is enough: the database knows how the others are related
      - uses: ./.github/actions/install
        with:
          torch-index: ${{ vars.TORCH_INDEX }}
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: shards
      - name: Fetch the history
        id: pull
        if: ${{ !cancelled() }}
        run: longwatch pull
      - name: Merge the shards, and list the missing cells
        if: ${{ !cancelled() }}
        run: longwatch import shards 2>&1 | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Store the history
        if: ${{ !cancelled() }}
        run: longwatch push
      # Only with the whole history at hand, which says what was sent before.
      - name: Send the new alerts, and store that they were sent
        if: ${{ !cancelled() && steps.pull.outcome == 'success' }}
        env:
          LONGWATCH_WEBHOOK_URL: ${{ secrets.LONGWATCH_WEBHOOK_URL }}
          LONGWATCH_WEBHOOK_SERVICE: ${{ vars.LONGWATCH_WEBHOOK_SERVICE }}
        run: |
          status=0
          longwatch notify || status=$?
          longwatch push
          exit "$status"
      - name: Write the report
        if: ${{ !cancelled() }}
        run: longwatch report --output report.html
      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: report-${{ github.run_attempt }}
          path: report.html
      - name: Give the verdict
        id: verdict
        if: ${{ !cancelled() }}
        run: |
          longwatch regressions --format markdown >> "$GITHUB_STEP_SUMMARY" || true
          longwatch regressions # for the log, which it ends with the verdict, and for the exit code
