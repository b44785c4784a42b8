name: Compare

on: pull_request

permissions:
  contents: read

concurrency:
  group: compare-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      # This checks out the pull request as merged, so the first parent is its base.
      - uses: actions/checkout@v6
        with: { persist-credentials: false, fetch-depth: 2 }
      - uses: ./.github/setup
      - run: make compare BASE=HEAD~1 ARGS="--markdown $GITHUB_STEP_SUMMARY"
