name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        shard: [1, 2, 3, 4, 5]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 300
    env:
      NAME: ${{ matrix.os }}-shard-${{ matrix.shard }}
      SHARD: ${{ matrix.shard }}/5
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      # Each night has other cases.
      - run: make check ARGS="--profile nightly --seed $GITHUB_RUN_NUMBER --shard $SHARD --json results/$NAME.json"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with: { name: "results-${{ env.NAME }}", path: results, overwrite: true }

  mutants:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: make mutants
      - run: make test ARGS="conformance/test_gpu_targets.py --kernproof-profile nightly"

  # Nightly, since it is other projects' releases that break these.
  dependencies:
    strategy:
      fail-fast: false
      matrix:
        versions: [newest, oldest]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      VERSIONS: ${{ matrix.versions }}
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: make "$VERSIONS"

  report:
    needs: check
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/report.yml
