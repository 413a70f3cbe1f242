"""A race shows through every way to reach the same memory."""

import numpy as np
import pytest
import torch

from tensorlaws.sim import RaceError

pytestmark = pytest.mark.lanes("sim")


@pytest.fixture(autouse=True)
def settled():
    torch.sim.synchronize()
    yield
    torch.sim.synchronize()


def storage_slice(tensor, start, stop):
    """A tensor over elements start to stop, with a storage of its own."""
    part = tensor.untyped_storage()[4 * start : 4 * stop]
    return torch.empty(0, device=tensor.device).set_(part)


def slice_of_a_slice(tensor, start, stop):
    return storage_slice(storage_slice(tensor, start, len(tensor)), 0, stop - start)


def from_numpy(tensor, start, stop):
    return torch.from_numpy(tensor.numpy()[start:stop])


@pytest.mark.parametrize("alias", [storage_slice, slice_of_a_slice])
@pytest.mark.parametrize("alias_first", [False, True])
def test_on_the_device(device, alias, alias_first):
    x = torch.zeros(8).to(device)
    first, second = x[3:5], alias(x, 4, 6)
    if alias_first:
        first, second = second, first
    first.fill_(1)
    with torch.sim.Stream():
        alias(x, 6, 8).fill_(2)
        with pytest.raises(RaceError, match=r"^sum on .* that fill_ on"):
            second.sum()


def test_freeing_memory_that_is_in_use_through_an_alias(device):
    x = torch.zeros(8).to(device)
    with torch.sim.Stream():
        storage_slice(x, 0, 2).sum()
    del x
    with pytest.raises(RaceError, match="record_stream"):
        torch.zeros(8, device=device)


ON_THE_HOST = pytest.mark.parametrize("alias", [storage_slice, from_numpy])


@ON_THE_HOST
def test_the_host_reads_a_download_through_an_alias(device, alias):
    host = torch.zeros(8, pin_memory=True)
    inside, beside = alias(host, 3, 5), alias(host, 4, 8)
    host[:4].copy_(torch.ones(4, device=device), non_blocking=True)
    assert beside.sum() == 0
    with pytest.raises(RaceError, match="device to host"):
        inside.sum()


@ON_THE_HOST
def test_a_download_into_an_alias_that_is_dropped(device, alias):
    host = torch.zeros(4, pin_memory=True)
    alias(host, 0, 2).copy_(torch.ones(2, device=device), non_blocking=True)
    with pytest.raises(RaceError, match="device to host"):
        host.sum()
    torch.sim.synchronize()
    assert host.tolist() == [1, 1, 0, 0]


@ON_THE_HOST
def test_the_host_writes_an_upload_through_an_alias(device, alias):
    host = torch.zeros(4, pin_memory=True)
    host.to(device, non_blocking=True)
    with pytest.raises(RaceError, match="host to device"):
        alias(host, 1, 2).fill_(1)


def test_freed_host_memory_is_forgotten(device):
    x = torch.ones(4, device=device)
    for _ in range(50):
        x.to("cpu", non_blocking=True)
        torch.ones(4, pin_memory=True).to(device, non_blocking=True)
        assert torch.zeros(4).sum() == 0


@pytest.mark.parametrize("when", ["before the upload", "after the upload"])
@pytest.mark.parametrize("part", [slice(None), slice(1, None, 2)])
def test_numpy_writes_the_source_of_an_upload(device, when, part):
    host = torch.zeros(4, pin_memory=True)
    if when == "before the upload":
        array = host.numpy()
    host[part].to(device, non_blocking=True)
    if when == "after the upload":
        array = host.numpy()
    array[1] = 5
    with pytest.raises(RaceError, match=r"such as numpy, wrote .* \(host to device\)"):
        torch.sim.synchronize()


def test_numpy_refills_a_buffer_between_uploads(device):
    array = np.zeros(4, np.float32)
    torch.from_numpy(array).to(device, non_blocking=True)
    array += 1
    with pytest.raises(RaceError, match="such as numpy"):
        torch.from_numpy(array).to(device, non_blocking=True)


def test_ordered_writes_to_a_numpy_source_are_no_race(device):
    array = np.ones(4, np.float32)
    x = torch.from_numpy(array)[::2].to(device, non_blocking=True)
    array[1] = 7  # in a gap
    torch.from_numpy(array)[::2].copy_(x * 2, non_blocking=True)
    torch.sim.synchronize()
    array += 1
    torch.sim.synchronize()
    assert array.tolist() == [3, 8, 3, 2]
