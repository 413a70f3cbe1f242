"""The workloads run, at small sizes, and their counters count what they claim to."""

import itertools
import math

import pytest
import torch
from asv_benchmarks import _models, chunks, hooks, ranks
from asv_benchmarks._counters import allocations, peak_host_bytes, python_calls
from asv_benchmarks._lookup import need
from asv_benchmarks._workload import MIB, Timed
from workloads import all_workloads, set_up_or_skip

import tensorlaws_impl

SMALL = {
    "chunks.Moves": {"total": 2 * MIB},
    "chunks.Overlap": {"width": 16, "batch": 2},
    "components.Recording": {"size": 1024},
    "growth.Time": {"size": 12},
    "growth.Counts": {"size": 12},
}
# Larger than the small sizes, or another case over again.
LEFT_OUT = {4, 10, 16, 64, 128, "1/2"}
# The first takes a minute. Ranks take seconds to start, so they have one test of their own.
NOT_SMALL = ("training.DistilGPT2", "ranks.")


def cases():
    for name, kind in all_workloads():
        if name.startswith(NOT_SMALL):
            continue
        # sim stands in for the GPU, to run the lines that only an accelerator reaches.
        lanes = {*kind.params[0], *(["sim"] if "cuda" in kind.params[0] else [])}
        for case in itertools.product(*kind.params[1:]):
            if not LEFT_OUT.intersection(case):
                label = "-".join(map(str, [name, *case]))
                yield pytest.param(name, kind, case, id=label, marks=pytest.mark.lanes(*lanes))


@pytest.mark.parametrize(("name", "kind", "case"), list(cases()))
def test_a_case_runs(name, kind, case, device):
    if "accelerate" in case and device.type == "sim":
        pytest.skip("accelerate does not know sim")
    workload = kind()
    vars(workload).update(SMALL.get(name, {}), warm_up=1)
    case = (device.type, *case)
    set_up_or_skip(workload, case)
    counters = [getattr(workload, each) for each in dir(kind) if each.startswith("track_")]
    assert issubclass(kind, Timed) != bool(counters)
    if counters:
        assert all(counter.unit and 0 <= counter(*case) < math.inf for counter in counters)
    else:
        workload.time_step(*case)
        assert device.type == "cpu" or torch.get_device_module(device).current_stream().query()


def test_a_sharded_step_is_counted_and_its_ranks_end():
    team = ranks.Team("kept", "offload", 16)
    processes = list(team._ranks)
    first, second = team.ask("count")
    weights = _models.weight_bytes(_models.transformer(6, 16))
    # Each rank sends its half of the weights once, and the other half of the gradients.
    assert first == second
    assert weights <= first["bytes_sent"] <= 1.25 * weights
    del team
    assert all(process.poll() is not None for process in processes)


def test_a_commit_without_the_api_is_skipped(monkeypatch):
    monkeypatch.delattr(tensorlaws_impl, "offload")
    with pytest.raises(NotImplementedError, match="has no offload"):
        hooks.Overhead().setup("cpu", "no_grad", "resident")
    with pytest.raises(NotImplementedError, match="not installed"):
        need("tensorlaws_impl.absent.too", "anything")


def test_a_broken_commit_is_not_skipped(tmp_path, monkeypatch):
    (tmp_path / "broken_package.py").write_text("import absent_package")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError):
        need("broken_package", "anything")


def test_an_absent_lane_is_skipped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(NotImplementedError, match="no GPU"):
        chunks.Overlap().setup("cuda", "compute")


def test_no_time_is_taken_on_sim():
    timed = [kind for _, kind in all_workloads() if issubclass(kind, Timed)]
    assert {lane for kind in timed for lane in kind.params[0]} == {"cpu", "cuda"}


def test_calls_are_counted_exactly():
    def inner():
        return len("")

    assert python_calls(lambda: None) == 0
    assert python_calls(lambda: (inner(), inner())) == 4


@pytest.mark.lanes("cpu", "sim", "cuda")
def test_allocations_are_counted_exactly(device):
    x = torch.ones(8, device=device)
    assert allocations(lambda: x.add_(x)[1:], device) == 0
    assert allocations(lambda: (x + x) * x, device) == 2


def test_peak_memory_covers_tensors_and_objects():
    def job():
        for _ in range(3):
            torch.empty(MIB, dtype=torch.uint8)
            bytearray(2 * MIB)

    assert peak_host_bytes(job) == pytest.approx(3 * MIB, rel=0.01)
