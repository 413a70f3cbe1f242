"""The rank laws raise no false alarm, name the rank that failed, and leave no process behind."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from offload_control import replicate, replicated
from tensorlaws import OffloadSubject
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def on_last_rank(name, act, ranks=(2,)):
    """Data parallelism in which the last rank calls ``act`` as a forward pass ends."""

    def manage(module, device, budget):
        if dist.get_rank() == dist.get_world_size() - 1:
            module.register_forward_hook(lambda module, inputs, output: act(output))
        return replicate(module, device, budget)

    return OffloadSubject(name=name, manage=manage, ranks=ranks)


def fail(output):
    raise ValueError("planted")


def needs_two(module, device, budget):
    if dist.get_world_size() != 2:
        raise ValueError("two ranks are needed")
    return replicate(module, device, budget)


def shard_each_layer(module, device, budget):
    from torch.distributed.fsdp import fully_shard

    for layer in [*module.before[:-1], *module.after[:-1], module]:
        fully_shard(layer, mesh=dist.device_mesh.init_device_mesh(device.type, (2,)))
    return module


SUBJECTS = [
    on_last_rank("is_wrong", torch.neg, ranks=[3]),
    on_last_rank("raises", fail),
    on_last_rank("dies", lambda output: os.kill(os.getpid(), signal.SIGKILL)),
    on_last_rank("hangs", lambda output: threading.Event().wait()),
    OffloadSubject(name="pair_only", manage=needs_two, ranks=[2]),
    OffloadSubject(name="not_for_three", manage=needs_two, ranks=[3]),
    OffloadSubject(name="sharded", manage=shard_each_layer, ranks=[2]),
]


def run(name, law, **options):
    return supervisor.run(Job(f"{Path(__file__)}:{name}", name, law, "cpu", **options))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "law",
    [
        law.id
        for law in all_laws().values()
        if law.applies(replicated, "cpu") and law.promise not in replicated.waives
    ],
)
def test_plain_data_parallelism_passes_every_case(law, profile):
    results = run("replicated", law, profile=profile)
    assert [result for result in results if result.verdict != "pass"] == []


@pytest.mark.parametrize("seed", [1, 2])  # the second finds the ranks of the first still running
def test_ranks_get_the_same_inputs_as_the_plain_process_under_any_seed(seed):
    [result] = run("replicated", "ranks.single_process", ops=("Linear/2",), seed=seed)
    assert result.verdict == "pass"


def test_sharded_weights_pass_the_memory_law():
    assert run("sharded", "ranks.memory", ops=("gradients/2",))[0].verdict == "pass"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "op", "verdict", "words"),
    [
        ("is_wrong", "Linear/3", "wrong", "linear())); infer(model) on rank 2 of 3 gave"),
        ("raises", "Linear/2", "crash", "linear())); infer(model) on rank 1 of 2 raised ValueE"),
        ("dies", "Linear/2", "crash", " on rank 1 of 2 killed the process"),
    ],
)
def test_the_report_names_the_rank_and_the_line(name, op, verdict, words):
    [result] = run(name, "ranks.single_process", ops=(op,))
    assert result.verdict == verdict
    assert words in result.message


@pytest.mark.sweep
def test_a_hang_is_reported_with_the_place_of_each_rank():
    [result] = run("hangs", "ranks.agree", ops=("steps/2",), timeout=3)
    hang = "did not end within 3 s"
    first, second = result.message.splitlines()
    assert result.verdict == "crash"
    assert f"steps=3) on rank 0 of 2 {hang} (in all_reduce, " in first
    assert second.startswith(f"on rank 1 of 2 {hang} (in wait, at threading.py")


def test_an_adapter_that_fails_on_its_ranks_is_wrong_usage():
    with pytest.raises(UsageError, match=r"rank \d of 3: .*two ranks are needed"):
        run("not_for_three", "ranks.agree")


def test_a_subject_that_cannot_run_alone_is_not_blamed_for_it():
    [result] = run("pair_only", "ranks.checkpoint", ops=("2_to_1",))
    assert (result.verdict, result.fails) == ("not_exercised", False)


def living_members(group):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, its_group = stat.read_text().rpartition(") ")[2].split()[:3]
        except OSError:  # it has just ended
            continue
        if int(its_group) == group and state != "Z":
            found.append(int(stat.parent.name))
    return found


def group_with_ranks():
    """The process group of the template, from which the worker and its ranks are forked."""
    supervisor.stop()  # its worker for jobs would be in the group too
    run("replicated", "ranks.agree", ops=("own_seeds/2",))
    return os.getpgid(supervisor._worker.pid)


@on_linux
def test_ranks_are_kept_between_cases():
    group = group_with_ranks()
    before = living_members(group)
    run("replicated", "ranks.agree", ops=("steps/2",))
    assert set(living_members(group)) <= set(before)


@on_linux
def test_ranks_use_loopback_alone():
    files = (Path(f"/proc/{pid}/fd").iterdir() for pid in living_members(group_with_ranks()))
    sockets = {os.readlink(file) for listing in files for file in listing}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    hosts = {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets}
    assert hosts
    assert hosts <= {"0100007F", "00000000000000000000000001000000"}  # 127.0.0.1 and ::1


@on_linux
def test_ranks_end_when_their_worker_alone_is_killed():
    group = group_with_ranks()
    assert len(living_members(group)) >= 4
    os.kill(supervisor._worker.pid, signal.SIGKILL)
    try:
        give_up = time.monotonic() + 60
        while living_members(group) != [group] and time.monotonic() < give_up:
            time.sleep(0.05)
        assert living_members(group) == [group]  # the template itself
    finally:
        supervisor.stop()
