"""The workloads run, at small sizes, and their counters count what they claim to."""

import itertools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from asv_benchmarks import _cpu_time, chunks, growth, hooks, modelled, ranks, ratios
from asv_benchmarks._lookup import need
from asv_benchmarks._workload import MIB, Timed, Workload
from scripts import bench_figures

import tensorlaws_impl
from tensorlaws._bench import timing
from tensorlaws._bench.workloads import models

SMALL = {
    "chunks.Moves": {"total": 2 * MIB},
    "chunks.Overlap": {"width": 16, "batch": 2},
    "components.Recording": {"size": 1024},
    "growth.Time": {"size": 12},
    "growth.Counts": {"size": 12},
}
# Larger than the small sizes, or another case over again.
LEFT_OUT = {4, 10, 16, 64, 128, "1/2"}
# The first two take a minute. Ranks take seconds to start, so they have one test of their own.
NOT_SMALL = ("training.DistilGPT2", "hooks.CompiledToken", "ranks.")
# Their cases are slow or import a library. One of each runs always, and the others in the sweep.
SAMPLED = (
    "growth.Counts",
    "hooks.Overhead",
    "hooks.LlamaToken",
    "components.Dataless",
    "training.Traffic",
)


WORKLOADS = {n: kind for n, kind in bench_figures.all_benchmarks() if issubclass(kind, Workload)}


def cases():
    for name, kind in WORKLOADS.items():
        if name.startswith(NOT_SMALL):
            continue
        # sim stands in for the GPU, to run the lines that only an accelerator reaches.
        lanes = {*kind.params[0], *(["sim"] if "cuda" in kind.params[0] else [])}
        kept = [c for c in itertools.product(*kind.params[1:]) if not LEFT_OUT.intersection(c)]
        for case in kept:
            marks = [pytest.mark.lanes(*lanes)]
            if name in SAMPLED and case != kept[1]:
                marks.append(pytest.mark.sweep)
            yield pytest.param(name, kind, case, id="-".join(map(str, [name, *case])), marks=marks)


@pytest.mark.parametrize(("name", "kind", "case"), list(cases()))
def test_a_case_runs(name, kind, case, device):
    workload = kind()
    vars(workload).update(SMALL.get(name, {}), warm_up=1)
    case = (device.type, *case)
    try:
        workload.setup(*case)
    except NotImplementedError as error:
        pytest.skip(str(error))
    counters = [getattr(workload, each) for each in bench_figures.trackers(kind)]
    assert issubclass(kind, Timed) != bool(counters)
    if counters:
        assert all(counter.unit and 0 <= counter(*case) < math.inf for counter in counters)
    else:
        workload.time_step(*case)
        assert device.type == "cpu" or torch.get_device_module(device).current_stream().query()


def test_a_sharded_step_is_counted_and_its_ranks_end():
    traffic, case = ranks.Traffic(), ("cpu", "kept", "offload")
    vars(traffic).update(width=16, warm_up=1)
    traffic.setup(*case)
    weights, team = models.weight_bytes(models.encoder(6, 16)), traffic._team
    # Each rank sends its half of the weights once, and the other half of the gradients.
    assert weights <= traffic.track_bytes_sent(*case) <= 1.25 * weights
    assert traffic.track_collectives(*case) >= 2
    del traffic
    assert team.is_stopped


def test_the_page_is_rewritten_with_what_was_measured(tmp_path, monkeypatch):
    page = bench_figures.PAGE.read_text(encoding="utf-8")
    shown = set(re.findall(r"<!-- figures: (\S+) -->", page))
    assert shown - {name for name, _ in bench_figures.all_benchmarks()} == {"machine"}
    monkeypatch.setattr(bench_figures, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(bench_figures, "SECONDS", 0)
    monkeypatch.setattr(bench_figures, "in_new_process", lambda call, *args: call(*args))
    names = ("machine", "components.Inference", "components.InferenceCalls")
    places = (f"before\n<!-- figures: {name} -->\nstale\n<!-- end -->\n" for name in names)
    bench_figures.PAGE.write_text("".join(places))
    bench_figures.main(["--write"])
    page = bench_figures.PAGE.read_text()
    assert (page.count("before"), page.count("stale")) == (3, 0)
    assert re.search(r"\| plain \| InferenceParameter \|\n.*\n\|  \| \S+ .s \| \S+ \(\S+ to", page)
    assert re.search(r"\| calls an op \| \d", page)


def test_a_ratio_is_taken_of_two_cases_that_exist(monkeypatch):
    monkeypatch.setattr(timing, "MOST_ROUNDS", timing.FEWEST_ROUNDS)
    for kind, shared, *lasts in ratios.COMPARISONS.values():
        cases = set(itertools.product(*kind.params))
        assert {("cpu", *shared, last) for last in lasts} <= cases
    engine = ratios.Engine()
    engine.setup("stack, resident, no_grad")
    assert 0 < engine.track_ratio("stack, resident, no_grad") < math.inf


@pytest.mark.lanes("sim")
def test_the_reference_fetches_only_the_experts_that_it_uses():
    features = modelled.LargeModels()
    features.setup("experts.token")
    assert 0 < features.track_bytes_moved("experts.token") <= 0.2 * 8 * 33 * 32 * 32 * 4


@pytest.mark.skipif(sys.platform != "linux", reason="it adopts orphans as only Linux can")
def test_the_cpu_time_of_an_orphan_counts():
    spin = "import os, time\nif not os.fork():\n while time.process_time() < 0.15: pass"
    command = [sys.executable, _cpu_time.__file__, sys.executable, "-c", spin]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) >= 0.13


def test_every_benchmark_of_the_first_release_keeps_its_name_and_cases():
    """asv keeps a history for each name and combination of parameters."""
    released = json.loads(Path(__file__).with_name("released.json").read_bytes())
    kinds = dict(bench_figures.all_benchmarks())
    for name, params in released.items():
        kind, _, method = name.rpartition(".")
        assert hasattr(kinds[kind], method)
        assert kinds[kind].version == "1"
        assert set(itertools.product(*params)) <= set(itertools.product(*kinds[kind].params))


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
    timed = [kind for kind in WORKLOADS.values() if issubclass(kind, Timed)]
    assert {lane for kind in timed for lane in kind.params[0]} == {"cpu", "cuda"}


def test_peak_memory_covers_tensors_and_objects():
    def job():
        for _ in range(3):
            torch.empty(MIB, dtype=torch.uint8)
            bytearray(2 * MIB)

    assert growth.peak_host_bytes(job) == pytest.approx(3 * MIB, rel=0.01)
