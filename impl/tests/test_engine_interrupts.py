"""Ctrl-C at each line of the engine in turn loses nothing, and work goes on afterwards."""

import copy
import itertools
import linecache
import sys

import pytest
import torch
from engine_models import (
    ROOMY,
    WEIGHT,
    WIDTH,
    assert_same_weights,
    gradients,
    loss,
    pair,
    stack,
    step,
)
from torch import nn

from tensorlaws_impl import offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")
both_paths = pytest.mark.parametrize("budget", [2 * WEIGHT, ROOMY], ids=["evicting", "resident"])


class Interrupter:
    """Each call of `run` is interrupted at the next line that no earlier call was."""

    def __init__(self, profile, device):
        # The full profile takes every line, and the quick one takes some.
        self._stride = 1 if profile == "full" else 7 if device.type == "cpu" else 31
        self._hit = set()
        self.where = None

    def run(self, work):
        """Tell whether the interrupt came."""

        def trace(frame, event, _):
            if "tensorlaws_impl" not in frame.f_code.co_filename or in_finalizer(frame):
                return None
            if event == "line" and not is_seam(frame):
                line = frame.f_code.co_filename, frame.f_lineno
                if line not in self._hit:
                    self._hit.add(line)
                    if len(self._hit) % self._stride == 0:
                        self.where = line
                        raise KeyboardInterrupt  # which also ends the tracing
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                work()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        assert len(self._hit) > 20
        return False


def in_finalizer(frame):
    """Python drops an exception that is raised in one."""
    while frame is not None:
        if frame.f_code.co_name in ("__del__", "_unpin"):
            return True
        frame = frame.f_back
    return False


def is_seam(frame):
    """Python looks for no interrupt on the way into or out of a `with` or a `try`."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.lstrip().startswith(("with ", "try:"))


@pytest.fixture
def ctrl_c(profile, device):
    interrupter = Interrupter(profile, device)
    yield interrupter
    print("the last interrupt was at", interrupter.where)
    assert torch.is_grad_enabled()


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def trained(device, budget, kind=torch.optim.SGD, dtype=torch.float32, **options):
    """A model with gradients, an optimizer with state, and a plain copy of the model."""
    model, plain, handle = pair(device, budget, stack(3).to(dtype))
    optimizer = handle.optimizer(kind, lr=0.1, momentum=0.5, **options)
    step(model, optimizer, device)
    plain.load_state_dict(model.state_dict())
    return model, plain, handle, optimizer


@both_paths
@pytest.mark.parametrize("accumulates", [False, True])
def test_forward_and_backward(device, budget, ctrl_c, accumulates):
    model, plain, handle = pair(device, budget, stack(3))
    for turn in itertools.count():
        with torch.no_grad():  # leaves a chunk that must be written back
            model[turn % 3].weight.neg_(), plain[turn % 3].weight.neg_()
        model.zero_grad(set_to_none=not accumulates)
        if not ctrl_c.run(lambda: loss(model, device).backward()):
            break
        arrived = gradients(model)
        for each in (model, plain):
            each.zero_grad()
            loss(each, device).backward()
        assert_equal(gradients(model), gradients(plain))
        assert_same_weights(model, plain)
        for got, want in zip(arrived, gradients(plain), strict=True):
            assert got is None or not got.any() or got.equal(want)
    assert handle.stats.peak_resident_bytes <= budget


class Custom(torch.optim.SGD):
    """Not one of torch's own, so the engine assumes nothing of it."""


@both_paths
@pytest.mark.parametrize(
    "options",
    [{}, {"kind": Custom}, {"dtype": torch.bfloat16, "master_dtype": torch.float32}],
    ids=["SGD", "custom", "master"],
)
def test_step(device, budget, ctrl_c, options):
    model, plain, _, optimizer = trained(device, budget, **options)
    start, grads = copy.deepcopy(optimizer.state_dict()), gradients(model)

    def outcome():
        return [p.detach().cpu().clone() for p in model.parameters()], copy.deepcopy(
            optimizer.state_dict()["state"]
        )

    before = outcome()
    optimizer.step()
    after = outcome()
    while True:
        model.load_state_dict(plain.state_dict())
        optimizer.load_state_dict(copy.deepcopy(start))
        if not ctrl_c.run(optimizer.step):
            break
        assert_equal(gradients(model), grads)
        if outcome()[0][0].equal(before[0][0]):  # the step happened whole, or not at all
            assert_equal(outcome(), before)
            optimizer.step()
        assert_equal(outcome(), after)
        stepped = copy.deepcopy(plain)
        stepped.load_state_dict(model.state_dict())
        assert_equal(loss(model, device), loss(stepped, device))


@pytest.mark.sampled(1)
@both_paths
def test_the_other_methods_of_the_handle_and_its_optimizer(device, budget, ctrl_c):
    model, plain, handle, optimizer = trained(device, budget)
    state, grads = copy.deepcopy(optimizer.state_dict()), gradients(model)

    def work():
        optimizer.load_state_dict(optimizer.state_dict())
        handle.optimizer(torch.optim.Adagrad)
        model.load_state_dict(copy.deepcopy(model).state_dict())
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        return handle.stats, repr(model[0].weight), model[1].weight[2].tolist()

    while ctrl_c.run(work):
        assert_equal(optimizer.state_dict()["state"], state["state"])
        assert optimizer.param_groups[0]["params"][0] is model[0].weight
        assert_equal(gradients(model), grads)
        assert_equal(loss(model, device), loss(plain, device))


@pytest.mark.sampled(1)
@both_paths
def test_offload_and_remove(device, budget, ctrl_c):
    def build():
        model = nn.Sequential(stack(2), nn.BatchNorm1d(WIDTH))
        loss(model, "cpu").backward()
        return model

    plain, handles = build(), []
    while True:
        model = build()
        handles.clear()

        def work(model=model):
            handles.append(offload(model, device, budget))
            handles[0].remove()

        if not ctrl_c.run(work):
            break
        for handle in handles:
            handle.remove()
        assert {type(each) for each in model.state_dict(keep_vars=True).values()} == {
            nn.Parameter,
            torch.Tensor,
        }
        assert_equal(model.state_dict(), plain.state_dict())
        assert_equal(gradients(model), gradients(plain))
        loss(model, "cpu").backward()


@pytest.mark.sampled(1)
@both_paths
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(stack(3).state_dict(), assign=True),
        lambda model: setattr(model[1].weight, "data", model[1].weight.data.clone()),
    ],
    ids=["assign", "data"],
)
def test_new_data(device, budget, ctrl_c, change):
    while True:
        model, plain, _ = pair(device, budget, stack(3))
        if not ctrl_c.run(lambda model=model: change(model)):
            break
        for each in (model, plain):
            loss(each, device).backward()
        assert_equal(gradients(model), gradients(plain))
