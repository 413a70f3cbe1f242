"""The lane object. The tests for accelerators hold on a GPU as they do on sim."""

import contextlib

import pytest
import torch

from tensorlaws import sim
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import open_lane, take_free_memory
from tensorlaws.sim import _poison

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
