"""The lane object. The tests for accelerators hold on a GPU as they do on sim."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from tensorlaws import sim
from tensorlaws._core import group
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import open_lane, script_lines, take_free_memory, warm_up
from tensorlaws._kinds.offload.memory import budget_check
from tensorlaws.sim import _poison, _workspaces

on_accelerators = pytest.mark.lanes("sim", "cuda")


@pytest.fixture
def lane(request):
    return open_lane(request.config.getoption("--device"))


def test_an_unknown_lane_is_refused():
    with pytest.raises(UsageError, match="unknown lane 'gpu': choose from cpu, meta, sim, cuda"):
        open_lane("gpu")


def test_an_absent_lane_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="lane cuda is absent"):
        open_lane("cuda")


@pytest.mark.lanes("cpu", "meta", "sim", "cuda")
def test_a_fresh_lane_is_usable(lane):
    assert torch.ones(1, device=lane.device).device == lane.device
    assert not lane.is_poisoned()


@on_accelerators
def test_set_up_works_while_backend_flags_are_frozen(lane, monkeypatch):
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", True)
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.disable_global_flags()
    open_lane(lane.name)
    assert not torch.backends.cudnn.allow_tf32


def by_the_lane(device):
    open_lane(device.type)
    warm_up(device)


def by_a_script(device):
    names = {"torch": torch, "os": os, "device": device}
    exec("\n".join(script_lines(device.type, counts_memory=True)), names)


@pytest.mark.lanes("sim")
@pytest.mark.parametrize("set_up", [by_the_lane, by_a_script])
def test_no_workspace_of_cublas_is_charged_to_a_subject(device, monkeypatch, set_up):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "0")
    with _workspaces.modelled():
        set_up(device)
        check = budget_check(device, budget=0)
        x = torch.ones(4, 4, device=device, requires_grad=True)
        (x @ x).sum().backward()
        check()
        assert torch.sim.memory_allocated() >= 2 * _workspaces.NBYTES


@on_accelerators
def test_a_script_gets_the_flags_of_its_lane(device, monkeypatch):
    backends = torch.backends
    monkeypatch.setattr(backends.m, "__allow_nonbracketed_mutation_flag", True)
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = True
    backends.cudnn.deterministic = False
    backends.disable_global_flags()
    exec("\n".join(script_lines(device.type, counts_memory=False)), {"torch": torch})
    assert not (backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32)
    assert backends.cudnn.deterministic
    assert script_lines("cpu", counts_memory=True) == []


def test_a_group_keeps_the_watchdog_of_nccl(monkeypatch):
    """Nothing else ends a synchronous collective whose peer never comes."""
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_BLOCKING_WAIT": "1"})
    monkeypatch.setattr(group, "dist", mock.Mock())
    monkeypatch.setattr(group, "set_group_timeout", mock.Mock())
    group.join_alone(torch.device("cpu"))
    assert os.environ["TORCH_NCCL_BLOCKING_WAIT"] == "0"
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
    assert 4 * int(os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) <= 1000


@on_accelerators
def test_allocated_counts_live_tensors_and_no_workspace(lane):
    before = lane.allocated()
    x = torch.ones(32, 32, device=lane.device)
    x @ x
    assert lane.allocated() - before == 4096


@on_accelerators
def test_an_allocation_fails_though_the_cache_has_room_for_it(lane):
    kept = [torch.empty(1024, device=lane.device) for _ in range(8)][::2]
    with lane.failing_allocation() as shortage, contextlib.suppress(torch.OutOfMemoryError):
        kept.append(torch.empty(1024, device=lane.device))
    assert (shortage.failed, len(kept)) == (True, 4)
    assert torch.ones(1024, device=lane.device).sum() == 1024


@on_accelerators
@pytest.mark.parametrize(("requests", "failed"), [(0, False), (3, False), (4, True)])
def test_a_shortage_tells_whether_it_was_met(lane, requests, failed):
    kept = []
    with contextlib.suppress(torch.OutOfMemoryError), lane.failing_allocation(3) as shortage:
        kept.extend(torch.empty(1024, device=lane.device) for _ in range(requests))
    assert (shortage.failed, len(kept)) == (failed, min(requests, 3))


@pytest.mark.lanes("sim")
def test_filling_takes_all_that_is_free(lane):
    free = 1001 * 512
    with sim.capacity(lane.allocated() + free):
        assert sum(part.nbytes() for part in take_free_memory(lane.device, free)) == free


@on_accelerators
def test_the_host_runs_ahead_of_a_delay_until_it_waits(lane):
    assert not lane.delay().query()
    end = lane.delay()
    lane.synchronize()
    assert end.query()


@pytest.mark.lanes("sim")
def test_a_poisoned_device_stays_so(lane, request):
    request.addfinalizer(_poison.cure)
    _poison.poison()
    assert lane.is_poisoned()
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        torch.ones(1, device=lane.device)
    assert lane.is_poisoned()
