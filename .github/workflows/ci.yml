name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: make lint

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        torch: ["2.9.1", "2.13.0"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      TORCH: ${{ matrix.torch }}
      NAME: ${{ matrix.os }}-torch-${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: make check ARGS="--json results/$NAME.json"
      - run: make test
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with: { name: "results-${{ env.NAME }}", path: results, overwrite: true }

  platforms:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: arm, os: ubuntu-24.04 }
          - { target: baseline, os: ubuntu-24.04 }
          - { target: emulate, os: ubuntu-24.04 }
          - { target: sanitize, os: ubuntu-24.04 }
          - { target: sanitize, os: ubuntu-24.04-arm }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
      NAME: ${{ matrix.target }}-on-${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: make "$TARGET" ARGS="--json results/$NAME.json"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with: { name: "results-${{ env.NAME }}", path: results, overwrite: true }

  # Never for a pull request, whose code a stranger may have written: the machine is your own.
  gpu:
    if: vars.GPU_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - run: make gpu ARGS="--results results"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with: { name: results-gpu, path: results, overwrite: true }

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: make wheel installed
      - uses: actions/upload-artifact@v6
        with: { name: "wheel-${{ matrix.os }}", path: dist/*.whl, if-no-files-found: error, overwrite: true }

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - run: pip install --requirement constraints.txt
      - uses: ./
        with: { op: quant_int8, impl: "examples/triton_quantizer.py:quantize" }

  report:
    needs: [test, platforms, gpu]
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/report.yml
