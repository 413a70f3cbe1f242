name: CPU

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

# A new commit in a pull request cancels its older run. Every other run has a group of its own,
# since GitHub drops a waiting run when a later one joins its group.
concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  session:
    name: nox -s ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [lint, sweep, field -- --fast]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox
      - run: nox -s ${{ matrix.session }}

  lanes:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.11.0" } # oldest
          - { python: "3.11", torch: "2.13.0", judges: true } # pinned
          - { python: "3.13", torch: "2.13.0" }
          - { python: "3.14", torch: "2.16.0" } # newest
    env:
      TORCH_VERSION: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - id: setup
        run: python -m pip install nox && mkdir -p reports
      - name: Test on cpu, meta and sim
        run: nox -s tests
      # `nox -s sweep` judges it on cpu.
      - name: Judge the reference on meta and sim
        if: ${{ matrix.judges && !cancelled() && steps.setup.outcome == 'success' }}
        run: >-
          nox -s check -- tensorlaws_impl.subjects --device meta --device sim -n 4
          --json reports/report.json --html reports/report.html --summary "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ matrix.judges && !cancelled() }}
        with:
          name: report
          overwrite: true
          path: |
            reports/
            tensorlaws-repro/
