name: GPU

# No pull request starts this workflow: the runners may be self-hosted, and must not run a fork's
# code. To try a branch of this repository, start the workflow by hand.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# Runs take turns on the GPUs. Without `queue`, GitHub keeps only the latest of those that wait.
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  queue: max

jobs:
  shard:
    name: ${{ matrix.row.name }}, shard ${{ matrix.shard }}
    # Without a label the job lands on a runner with no GPU, and fails at once instead of queueing.
    runs-on: ${{ vars[matrix.row.runner] || 'ubuntu-latest' }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # `runner` names the repository variable that holds the runner's label.
        # GPU_RUNNER serves CUDA 12.6 and 13, so its GPU must be from Turing to Hopper.
        # `cuda` names a wheel index. Without it, torch comes from PyPI, with its default CUDA.
        row: &rows
          - { name: 2.11-cu126, torch: "2.11.0", cuda: cu126, gpus: 1, runner: GPU_RUNNER }
          - { name: 2.13-cu126, torch: "2.13.0", cuda: cu126, gpus: 1, runner: GPU_RUNNER }
          - { name: 2.13-cu130, torch: "2.13.0", cuda: cu130, gpus: 1, runner: GPU_RUNNER }
          - { name: 2.16-default, torch: "2.16.0", cuda: "", gpus: 1, runner: GPU_RUNNER }
          - { name: 2.13-nccl, torch: "2.13.0", cuda: cu130, gpus: 2, runner: MULTI_GPU_RUNNER }
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}/2
      PART: ${{ matrix.row.gpus > 1 && 'ranks' || 'reference' }}
      GPUS: ${{ matrix.row.gpus }}
      TORCH_VERSION: ${{ matrix.row.torch }}
      TORCH_INDEX_URL: ${{ matrix.row.cuda && format('https://download.pytorch.org/whl/{0}', matrix.row.cuda) }}
    steps:
      - name: Require the GPUs
        env:
          VARIABLE: ${{ matrix.row.runner }}
        run: |
          found=$(nvidia-smi --list-gpus | grep -c '^GPU' || true)
          if [ "$found" -lt "$GPUS" ]; then
            echo "::error::Found $found of $GPUS GPUs. Set the variable $VARIABLE to a runner's label."
            exit 1
          fi
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: setup
        run: python -m pip install nox && nox -s check --install-only
      # GitHub signals only a step's shell, so the shell makes way with `exec`.
      # conformance/tests/test_gpu_run.py runs the lines that call gpu_run.py, on sim.
      - name: Judge the reference on cuda
        run: exec .nox/check/bin/python scripts/gpu_run.py "$PART" --shard "$SHARD" --minutes 45 --out reports
      - name: Test on cuda
        if: ${{ !cancelled() && steps.setup.outcome == 'success' && matrix.shard == 1 }}
        run: exec .nox/check/bin/python scripts/gpu_run.py tests --minutes 30 --out reports
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && steps.setup.outcome == 'success' }}
        with:
          name: shard-${{ matrix.row.name }}-${{ matrix.shard }}
          overwrite: true
          path: reports/

  report:
    name: ${{ matrix.row.name }}, report
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        row: *rows
    env:
      TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-${{ matrix.row.name }}-*
          merge-multiple: true
          path: reports
      - run: python -m pip install nox && nox -s check --install-only
      - name: Join the shards
        run: exec .nox/check/bin/python scripts/gpu_run.py merge --out reports --summary "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.row.name }}
          overwrite: true
          path: |
            reports/report.*
            reports/tensorlaws-repro/
