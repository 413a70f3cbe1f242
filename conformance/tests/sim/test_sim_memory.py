"""The counters, the capacity and failures on demand."""

import gc

import pytest
import torch
from torch import nn

from tensorlaws import sim
from tensorlaws.sim import _workspaces

pytestmark = pytest.mark.lanes("sim")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """torch holds a million objects, which each collection would walk."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def used():
    """Bytes allocated since the test began. Nothing may rely on the cycle collector."""
    gc.collect()
    gc.disable()
    start = torch.sim.memory_allocated()
    yield lambda: torch.sim.memory_allocated() - start
    gc.enable()


def test_a_storage_counts_once_until_its_last_view_dies(device, used):
    x = torch.empty(100, device=device)
    view = x[90:].view(2, 5).t()
    del x
    assert used() == 400
    del view
    assert used() == 0


def test_results_count_and_writes_in_place_do_not(device, used):
    x = torch.ones(100, device=device)
    values, indices = x.add_(1).sort()
    assert used() == x.nbytes + values.nbytes + indices.nbytes


def test_peak(device, used):
    start = torch.sim.memory_allocated()
    torch.sim.reset_peak_memory_stats()
    torch.ones(100, device=device) * 2
    assert torch.sim.max_memory_allocated() == start + 800
    assert torch.accelerator.max_memory_allocated() == start + 800
    torch.sim.reset_peak_memory_stats()
    assert torch.sim.max_memory_allocated() == torch.accelerator.memory_allocated() == start


@pytest.mark.parametrize(
    ("copy", "nbytes"),
    [
        ("on_device.copy_(floats, non_blocking=True)", 0),
        ("on_device.copy_(halves)", 0),
        ("on_device.copy_(halves, non_blocking=True)", 128),
        ("on_device.copy_(floats.t())", 0),
        ("on_device.t().copy_(floats.t())", 0),
        ("on_device.t().copy_(floats)", 256),
        ("on_device[:, ::2].copy_(floats[:, ::2])", 128),
        ("halves.to('sim', torch.float32, non_blocking=True)", 256 + 128),
        ("halves.copy_(on_device)", 0),
        ("halves.copy_(on_device, non_blocking=True)", 128),
        ("halves.copy_(on_device.t(), non_blocking=True)", 128 + 128),
        ("floats.copy_(on_device[0])", 256),
    ],
)
def test_a_copy_takes_the_temporaries_that_it_takes_on_cuda(device, copy, nbytes):
    tensors = {"floats": torch.ones(8, 8), "halves": torch.ones(8, 8).half()}
    tensors["on_device"] = torch.ones(8, 8, device=device)
    torch.sim.reset_peak_memory_stats()
    before = torch.sim.memory_allocated()
    eval(copy, {"torch": torch, **tensors})
    torch.sim.synchronize()
    assert torch.sim.max_memory_allocated() - before == nbytes


def test_a_modelled_workspace_is_kept_only_if_asked_before_the_first_product(
    device, used, monkeypatch
):
    x = torch.ones(4, 4, device=device)
    monkeypatch.delenv("TORCH_CUBLAS_WORKSPACE_CACHE")
    with _workspaces.modelled():
        x @ x
        monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
        torch.sim.reset_peak_memory_stats()
        x @ x
        assert used() == 64
        assert torch.sim.max_memory_allocated() >= _workspaces.NBYTES
    with _workspaces.modelled():
        x @ x @ x
        assert used() == 64 + _workspaces.NBYTES
    assert used() == 64


def test_backward_leaves_only_the_gradients(device, used):
    layer = nn.Linear(10, 10, device=device)
    for _ in range(20):
        layer(torch.ones(3, 10, device=device)).sin().sum().backward()
        assert used() == 2 * 440


def test_resizing_a_storage_frees_it_under_its_views(device, used):
    x = torch.ones(100, device=device)
    view = x[98:]
    x.untyped_storage().resize_(0)
    assert used() == 0
    with pytest.raises(RuntimeError, match="out of bounds"):
        view.sum()
    x.untyped_storage().resize_(400)
    x.fill_(2)
    assert (used(), view.tolist()) == (400, [2, 2])


def test_growing_keeps_the_values(device, used):
    x = torch.arange(2.0, device=device).resize_(100)
    assert (used(), x[:2].tolist()) == (400, [0, 1])


def test_out_argument_grows(device, used):
    out = torch.empty(0, device=device)
    torch.add(torch.ones(3, device=device), 1, out=out)
    assert (used(), out.tolist()) == (12, [2, 2, 2])


def test_capacity_is_exact_and_ends_with_its_block(device, used):
    with sim.capacity(torch.sim.memory_allocated() + 400):
        x = torch.empty(100, device=device)
        with pytest.raises(torch.OutOfMemoryError, match=r"allocate 1 bytes.*the capacity is"):
            torch.empty(1, dtype=torch.uint8, device=device)
        del x
        x = torch.empty(100, device=device)
    assert (x + x).shape == (100,)


def test_the_smallest_capacity_holds(device):
    with sim.capacity(0), sim.capacity(1 << 40), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device=device)


@pytest.mark.parametrize(
    "source",
    [
        "x + x",
        "x.clone()",
        "x.double()",
        "x.sort()",
        "torch.ones(2).to(x.device)",
        "x.resize_(100)",
        "x.untyped_storage().resize_(400)",
        "torch.UntypedStorage(8, device=x.device)",
        "torch.add(x, x, out=out)",
    ],
)
def test_a_failed_allocation_changes_nothing(device, used, source):
    x, out = torch.arange(2.0, device=device), torch.empty(0, device=device)
    with sim.fail_allocation(), pytest.raises(torch.OutOfMemoryError, match="fail_allocation"):
        eval(source, {"torch": torch, "x": x, "out": out})
    assert (used(), x.tolist(), out.shape) == (8, [0, 1], (0,))


def test_exactly_one_allocation_fails(device):
    with sim.fail_allocation(after=2):
        torch.empty(0, device=device)  # no bytes, so no allocation
        x = torch.ones(2, device=device) + 1
        with pytest.raises(torch.OutOfMemoryError):
            x + 1
        assert (x + 1).tolist() == [3, 3]


def test_an_unspent_failure_ends_with_its_block(device):
    with sim.fail_allocation():
        pass
    assert torch.ones(1, device=device).item() == 1


def test_out_of_memory_in_backward(device):
    x = torch.ones(2, device=device, requires_grad=True)
    loss = x.sin().sum()
    with sim.fail_allocation(after=1), pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    (x * 2).sum().backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize(
    "source", ["torch.empty(1 << 60, device=x.device)", "x.expand(1 << 60) + 1", "x.resize_(1<<60)"]
)
def test_more_than_the_host_has(device, source):
    with pytest.raises(torch.OutOfMemoryError):
        eval(source, {"torch": torch, "x": torch.ones(1, device=device)})


@pytest.mark.parametrize("limit", [sim.capacity, sim.fail_allocation])
@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (1.5, TypeError), ("1GiB", TypeError), (True, TypeError)]
)
def test_bad_limits(limit, value, error):
    with pytest.raises(error, match="must"), limit(value):
        pass
