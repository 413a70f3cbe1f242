name: Benchmarks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions: {}

# On main, runs take turns: each adds to the history that the last one left. Without `queue`, GitHub
# keeps only the latest of those that wait. A queue cannot cancel, so `compare` has its own group.
concurrency:
  group: ${{ github.workflow }}-${{ github.event_name == 'pull_request' && github.run_id || github.ref }}
  queue: max

env:
  TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu
  # Every hosted runner has a new host name, and asv draws one line for each name.
  BENCH_MACHINE: github
  HISTORY_BRANCH: bench-results

jobs:
  compare:
    name: Compare with the base
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    concurrency:
      group: compare-${{ github.ref }}
      cancel-in-progress: true
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      # HEAD is the pull request merged into its base, so its first parent is that base.
      - name: Fail on a count that rose, or a large slowdown
        run: nox -s asv-continuous -- 'HEAD^1' HEAD

  measure:
    name: Measure main
    if: github.event_name != 'pull_request' && github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - name: Restore the history
        shell: bash
        run: |
          mkdir -p .asv/results
          if git rev-parse --quiet --verify "origin/$HISTORY_BRANCH"; then
            git archive "origin/$HISTORY_BRANCH" | tar -x -C .asv/results
          fi
      - run: nox -s asv-run
      - run: nox -s asv-publish
      - uses: actions/upload-artifact@v7
        with:
          name: bench-results
          path: .asv/results
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
      - uses: actions/upload-pages-artifact@v4
        with:
          path: .asv/html

  # The two jobs that can write run none of the project's code, and install nothing.
  keep:
    name: Keep the history
    needs: measure
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: actions/download-artifact@v8
        with:
          name: bench-results
          path: ${{ runner.temp }}/results
      - name: Commit the results
        shell: bash
        run: |
          if git rev-parse --quiet --verify "origin/$HISTORY_BRANCH"; then
            git switch "$HISTORY_BRANCH"
          else
            git switch --orphan "$HISTORY_BRANCH"
          fi
          # Only JSON: a file in .git, written by the job before, could run code with this token.
          (cd "$RUNNER_TEMP/results" && cp --parents -t "$GITHUB_WORKSPACE" ./*.json ./*/*.json)
          git add --all
          git diff --cached --quiet && exit
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Add the results for $GITHUB_SHA"
          git push origin "$HISTORY_BRANCH"

  page:
    name: Publish the page
    needs: measure
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v4
