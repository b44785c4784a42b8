# Times main, keeps the results on the branch asv-results, and publishes the dashboard on GitHub Pages.
# Each week it also checks the newest releases of other libraries, and publishes their table beside the dashboard.
name: History

on:
  push:
    branches: [main]
  schedule:
    - cron: "41 3 * * 0"
  workflow_dispatch:
    inputs:
      commits:
        description: Commits and ranges such as A..B, separated by spaces
        default: HEAD

permissions:
  contents: read

concurrency: history

jobs:
  measure:
    if: github.ref == 'refs/heads/main'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false, fetch-depth: 0 }
      - uses: ./.github/setup
      - run: make asv ARGS="--attribute rounds=2 --show-stderr"
        env:
          COMMITS: ${{ inputs.commits || 'HEAD' }}
          MACHINE: ${{ matrix.os }}
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: asv-${{ matrix.os }}
          path: .asv/results/*/*.json
          include-hidden-files: true
          overwrite: true

  table:
    if: github.ref == 'refs/heads/main' && github.event_name != 'push'
    strategy:
      matrix:
        shard: [1, 2, 3, 4]
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false }
      - uses: ./.github/setup
      - name: Unpin each library, and not what it imports
        run: |
          for file in conformance/peers/requirements/*.txt; do
            sed --in-place "/$(basename "$file" .txt)\(-python\)\?==/s/==.*//" "$file"
          done
      - run: make table ARGS="--shard $SHARD/4 --json $SHARD.json"
      - uses: actions/upload-artifact@v6
        with: { name: "table-${{ matrix.shard }}", path: "${{ matrix.shard }}.json", overwrite: true }

  # The only job that may write to the repository runs none of its code.
  keep:
    needs: [measure, table]
    if: ${{ !cancelled() && needs.measure.result != 'skipped' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - name: Open the history, or start it
        run: |
          if git fetch --depth=1 origin asv-results; then
            git switch --create asv-results FETCH_HEAD
          else
            git switch --orphan asv-results
          fi
      - uses: actions/download-artifact@v7
        with: { pattern: asv-*, merge-multiple: true }
      - if: needs.table.result == 'success'
        run: rm -rf table/old && if [ -d table/new ]; then mv table/new table/old; fi
      - if: needs.table.result == 'success'
        uses: actions/download-artifact@v7
        with: { pattern: table-*, path: table/new, merge-multiple: true }
      - name: Add the results
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          git add --all
          git diff --cached --quiet || git commit --message "Add the results of run $GITHUB_RUN_ID"
          git push origin asv-results

  dashboard:
    needs: keep
    if: ${{ !cancelled() && needs.keep.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with: { persist-credentials: false, fetch-depth: 0 }
      - uses: ./.github/setup
      - run: mkdir -p .asv/results && git archive origin/asv-results | tar --extract --directory .asv/results
      - run: if [ -d .asv/results/table ]; then mv .asv/results/table table; fi
      - run: make dashboard COMMITS=
      - name: Add the table, with what has changed since the one before
        run: |
          [ -d table/new ] || exit 0
          since=()
          if [ -d table/old ]; then
            .venv/bin/kernproof table table/old/*.json --json old.json
            since=(--since old.json)
          fi
          .venv/bin/kernproof table table/new/*.json "${since[@]}" --html .asv/html/conformance.html
      - uses: actions/upload-pages-artifact@v5
        with: { path: .asv/html }

  publish:
    needs: dashboard
    if: ${{ !cancelled() && needs.dashboard.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
