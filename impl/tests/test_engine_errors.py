"""Bad input gets a clear error, and no failure loses a weight."""

import copy
import itertools

import pytest
import torch
from engine_models import (
    ROOMY,
    TIGHT,
    WEIGHT,
    assert_same,
    assert_same_weights,
    pair,
    rows,
    stack,
    step,
)
from torch import nn

from tensorlaws_impl import BufferStore, HookParam, MetaTensor, offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GiB", 8 << 30), (" 1.5 kib ", 1536), ("2MB", 2_000_000), ("64", 64), ("64B", 64)],
)
def test_sizes(text, nbytes):
    assert BufferStore("cpu", text).budget == nbytes


@pytest.mark.parametrize(
    "size", ["", "GiB", "8 gigs", "8G", "-1MiB", "1e3", 0, -5, 2.5, True, None]
)
def test_a_bad_size_names_its_argument(device, size):
    with pytest.raises((ValueError, TypeError), match="budget must be"):
        offload(stack(1), device, size)
    if size is not None:
        with pytest.raises((ValueError, TypeError), match="chunk_size must be"):
            offload(stack(1), device, ROOMY, chunk_size=size)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "1.weight is on the meta device"),
        (lambda: nn.LazyLinear(2), "1.weight is uninitialized"),
        (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), "not a dense tensor"),
        (lambda: nn.ParameterList([MetaTensor(torch.eye(2))]), "MetaTensor|meta device"),
    ],
)
def test_a_model_that_cannot_be_packed_is_left_alone(device, odd, words):
    model = nn.Sequential(nn.Linear(2, 2), odd())
    with pytest.raises(ValueError, match=words):
        offload(model, device, ROOMY)
    assert type(model[0].weight) is nn.Parameter


def test_other_bad_arguments(device):
    model = stack()
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        offload([model], device, ROOMY)
    with pytest.raises(ValueError, match="meta device"):
        offload(model, "meta", ROOMY)
    with pytest.raises(TypeError, match="process group"):
        offload(model, device, ROOMY, group=2)
    with pytest.raises(ValueError, match="failed on example_inputs"):
        offload(model, device, ROOMY, example_inputs=torch.ones(2, 5))
    with pytest.raises(torch.OutOfMemoryError, match=f"needs {WEIGHT} bytes"):
        offload(model, device, WEIGHT - 1)
    with pytest.raises(TypeError, match="optimizer class"):
        offload(model, device, ROOMY).optimizer("adam")


def test_offloading_twice(device):
    model, plain, handle = pair(device)
    for again in (model, model[2], nn.Sequential(nn.Linear(2, 2), model)):
        with pytest.raises(RuntimeError, match="already offloaded"):
            offload(again, device, TIGHT)
    handle.remove()
    second = offload(model, device, TIGHT)
    handle.remove()
    assert isinstance(model[0].weight, HookParam)
    assert_same(model(rows(device)), plain(rows(device)))
    assert second.stats.misses > 0
    with pytest.raises(RuntimeError, match="was removed"):
        handle.optimizer(torch.optim.SGD)


def test_an_op_too_large_says_what_it_needs(device):
    model, plain, _ = pair(device, 2 * WEIGHT)
    with torch.no_grad():
        model[0].weight.mul_(2), plain[0].weight.mul_(2)
    with pytest.raises(torch.OutOfMemoryError, match=f"needs {3 * WEIGHT} bytes"):
        torch.addmm(model[0].weight, model[1].weight, model[2].weight)
    for each in (model, plain):
        step(each, torch.optim.SGD(each.parameters(), lr=0.1), device)
    assert_same_weights(model, plain)


def test_no_plain_tensor_can_be_left_without_memory(device):
    model, _, _ = pair(device)
    param, plain = model[0].weight.detach(), torch.ones(2, device=device)
    with pytest.raises(NotImplementedError, match="clone"):
        plain.data = param
    with pytest.raises(NotImplementedError, match="clone"):
        plain.set_(param)
    with pytest.raises(BufferError, match="clone"):
        param.__dlpack__()
    assert plain.tolist() == [1, 1]


@pytest.mark.lanes("sim")
@pytest.mark.parametrize("after", [0, 2])
def test_running_out_of_memory_in_offload_leaves_a_plain_model(device, after):
    from tensorlaws import sim

    model = stack()
    with sim.fail_allocation(after), pytest.raises(torch.OutOfMemoryError):
        offload(model, device, ROOMY, chunk_size=WEIGHT)
    assert {(type(p), p.device.type) for p in model.parameters()} == {(nn.Parameter, "cpu")}
    assert_same_weights(model, stack())


@pytest.mark.lanes("sim")
def test_a_failure_to_pin_memory_leaves_a_plain_model(device, monkeypatch):
    runtime, model = torch.get_device_module(device).cudart(), stack()
    register, calls = runtime.cudaHostRegister, itertools.count()
    monkeypatch.setattr(
        runtime, "cudaHostRegister", lambda *a: register(*a) if next(calls) < 2 else 2
    )
    with pytest.raises(torch.OutOfMemoryError, match="could not pin"):
        offload(model, device, TIGHT)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert_same_weights(model, stack())


def test_a_tensor_of_no_bytes_needs_no_pinning(device):
    model, _, _ = pair(device)
    model[0].weight.data = model[0].weight.data[:0].clone()
    assert copy.deepcopy(model)[0].weight.shape == (0, 16)
