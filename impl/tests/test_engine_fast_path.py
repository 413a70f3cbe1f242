"""A model that fits takes the fast path, and leaves it without harm."""

import pytest
import torch
from engine_models import ROOMY, WEIGHT, assert_same, assert_same_weights, loss, pair, rows, step
from torch.utils.flop_counter import FlopCounterMode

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
