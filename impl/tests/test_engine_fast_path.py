"""The fast paths are taken, and left without harm. "It" is the one for a model that fits."""

import copy

import pytest
import torch
from engine_models import (
    ROOMY,
    WEIGHT,
    WIDTH,
    DeviceMemory,
    assert_same,
    assert_same_weights,
    fetched_by,
    gradients,
    loss,
    pair,
    rows,
    stack,
    step,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tensorlaws_impl import offload
from tensorlaws_impl._engine.tensors import dispatch

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")


@pytest.fixture
def general_ops(monkeypatch):
    """The ops that take the general path from now on."""
    ops, compute = [], dispatch.compute
    monkeypatch.setattr(dispatch, "compute", lambda f, *rest: ops.append(f) or compute(f, *rest))
    return ops


def test_training_stays_on_it(device, general_ops):
    model, plain, handle = pair(device, 16 * WEIGHT)
    optimizer = handle.optimizer(torch.optim.SGD, lr=0.1)
    for _ in range(2):
        step(model, optimizer, device)
        step(plain, torch.optim.SGD(plain.parameters(), lr=0.1), device)
    with torch.no_grad():
        assert_same(model(rows(device)), plain(rows(device)))
    assert general_ops == []
    assert handle.stats.peak_resident_bytes == 16 * WEIGHT  # the gradients count


def test_it_ends_when_the_gradients_do_not_fit(device, general_ops):
    model, plain, handle = pair(device, 10 * WEIGHT)
    with torch.no_grad():
        model(rows(device))
    assert general_ops == []
    step(model, handle.optimizer(torch.optim.SGD, lr=0.1), device)
    step(plain, torch.optim.SGD(plain.parameters(), lr=0.1), device)
    assert_same_weights(model, plain)
    assert handle.stats.peak_resident_bytes <= 10 * WEIGHT


@pytest.mark.lanes("sim", "cuda")
def test_the_gradients_that_it_leaves_still_count(device):
    memory, model = DeviceMemory(device), stack()
    offload(model, device, 16 * WEIGHT)
    loss(model, device).backward()
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin(model(rows(device)))
    assert memory.held() <= 16 * WEIGHT


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("is_on", [False, True])
def test_common_layers_skip_the_general_path_under_eviction(
    device, general_ops, monkeypatch, grad, is_on
):
    monkeypatch.setenv("TENSORLAWS_FAST_PATHS", str(int(is_on)))
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0) for _ in range(4)]
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(WIDTH).eval(), *layers)
    model, plain, handle = pair(device, 12 * WEIGHT, model)
    with torch.set_grad_enabled(grad):
        for _ in range(2):
            values = [loss(each, device) for each in (model, plain)]
            if grad:
                sum(values).backward()
    assert bool(general_ops) != is_on and handle.stats.misses > 0
    assert_same(*values)
    assert_same(gradients(model), gradients(plain))


def test_a_weight_that_backward_holds_is_not_overwritten(device):
    model, plain, _ = pair(device, 2 * WEIGHT)
    output = model[0](rows(device).requires_grad_())
    with torch.no_grad():
        held = output.grad_fn._saved_mat2
        model(rows(device))
    assert_same(held, plain[0].weight.T)


@pytest.mark.lanes("cpu")
def test_a_replayed_cycle_fetches_the_optimum_and_yields_to_another_order(device):
    model, plain, handle = pair(device, 4 * WEIGHT)
    x, schedule = rows(device), handle._residency.schedule
    with torch.no_grad():
        for order in (slice(None), slice(None, None, -1)):
            for _ in range(21):
                assert_same(model[order](x), plain[order](x))
            assert schedule._loop_end - schedule._loop_start == 8
            # N chunks with room for K take N (N - K) fetches in N - 1 passes.
            assert (
                fetched_by(handle, lambda o=order: [model[o](x) for _ in range(7)]) == 32 * WEIGHT
            )


def test_a_graph_outlives_it(device):
    model, plain, _ = pair(device, ROOMY)
    for each in (model, plain):
        value = loss(each, device)
        each[0].weight.data = each[0].weight.data * 0
        each(rows(device))
        value.backward()
    assert_same([p.grad.clone() for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.mul_(2),
        lambda p: p.data.mul_(2),
        lambda p: p.t_(),
        lambda p: setattr(p, "data", p.data.T),
        lambda p: torch.add(p, 1, out=p),
        lambda p: p.detach().resize_(2 * p.numel()).zero_(),
    ],
)
def test_it_sees_every_write(device, write):
    model, plain, handle = pair(device, ROOMY)
    with torch.no_grad():
        write(model[2].weight), write(plain[2].weight)
        assert_same(model(rows(device)), plain(rows(device)))
    handle.remove()
    assert_same_weights(model, plain)


def test_a_write_before_backward_is_still_caught(device):
    model, _, handle = pair(device, ROOMY)
    optimizer = handle.optimizer(torch.optim.SGD, lr=0.1)
    loss(model, device).backward()
    value = loss(model, device)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("grad", [False, True])
def test_a_dispatch_mode_sees_its_ops(device, grad):
    model, _, _ = pair(device, ROOMY)
    with torch.set_grad_enabled(grad), FlopCounterMode(display=False) as counter:
        model(rows(device))
    assert counter.get_total_flops() == 8 * 2 * 2 * 16 * 16
