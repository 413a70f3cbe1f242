"""asv's timed cases under pytest-benchmark. pytest collects this file only when it is named."""

import itertools

import pytest
from asv_benchmarks._workload import Timed
from workloads import all_workloads, set_up_or_skip

CASES = [
    pytest.param(
        name, kind, case, id="-".join(map(str, [name, *case[1:]])), marks=pytest.mark.lanes(case[0])
    )
    for name, kind in all_workloads()
    if issubclass(kind, Timed)
    for case in itertools.product(*kind.params)
]


@pytest.mark.parametrize(("name", "kind", "case"), CASES)
def test_time(benchmark, name, kind, case):
    workload = kind()
    set_up_or_skip(workload, case)
    # The cases of one table differ in their last parameter, so its ratios are the ones to read.
    benchmark.group = " ".join(map(str, [name, *case[:-1]]))
    benchmark(workload.run)
