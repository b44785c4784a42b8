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

  report:
    needs: check
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/report.yml
