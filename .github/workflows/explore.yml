name: Explore

on:
  schedule:
    - cron: "37 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Runs take turns: each starts from the failures that the last one kept.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  queue: max

env:
  TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  explore:
    name: Search the reference for faults
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox && nox -s check --install-only && mkdir -p reports
      # A cache cannot be changed, so each run saves a new one and the next takes the latest.
      - id: database
        uses: actions/cache/restore@v5
        with:
          path: .hypothesis
          key: explore-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: explore-
      # GitHub signals only a step's shell. With `exec`, a cancelled search still writes its report.
      - name: Explore with a new seed
        run: >-
          exec .nox/check/bin/tensorlaws explore tensorlaws_impl.subjects -n 4
          --max-time 1800 --seed "$GITHUB_RUN_NUMBER"
          --json reports/report.json --html reports/report.html --summary "$GITHUB_STEP_SUMMARY"
      # actions/cache alone saves only after a success, when there is no new failure to keep.
      - uses: actions/cache/save@v5
        if: ${{ always() && steps.database.outcome == 'success' }}
        with:
          path: .hypothesis
          key: ${{ steps.database.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v7
        if: ${{ always() }}
        with:
          name: explore-report
          overwrite: true
          path: |
            reports/
            tensorlaws-repro/
