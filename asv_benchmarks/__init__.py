"""The workloads that asv, pytest-benchmark and the figures of docs/benchmarks.md all run.

asv runs today's workloads against any commit, each case in a fork of one process. So importing a
module here must neither import the project nor touch CUDA: `build` does both, through `_lookup`.
"""
