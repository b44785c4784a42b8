# Puts the artifacts named results-* of the calling run on one page.
name: Report

on: workflow_call

permissions:
  contents: read

jobs:
  report:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - uses: actions/download-artifact@v7
        with: { pattern: results-*, path: results, merge-multiple: true }
      - run: make report
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with: { name: report, path: results/report.html, overwrite: true }
