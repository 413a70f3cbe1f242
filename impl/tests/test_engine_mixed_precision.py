"""Autocast, master weights, GradScaler and clipping."""

import copy

import pytest
import torch
from engine_models import (
    ROOMY,
    TIGHT,
    WEIGHT,
    DeviceMemory,
    assert_same,
    gradients,
    loss,
    pair,
    rows,
    stack,
    step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorlaws_impl import offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")
both_paths = pytest.mark.parametrize("budget", [TIGHT, ROOMY], ids=["evicting", "resident"])


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


class Transposed(nn.Linear):
    def forward(self, x):
        return torch.einsum("bi,oi->bo", x, self.weight)


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize("layer", [nn.Linear, Transposed])
@pytest.mark.parametrize("layers_in_budget", [4, 32])
def test_autocast_keeps_no_copies_of_weights(device, layer, layers_in_budget):
    weight = 128 * 128 * 4
    memory, budget = DeviceMemory(device), layers_in_budget * weight
    model = nn.Sequential(*(layer(128, 128, bias=False) for _ in range(32)))
    offload(model, device, budget)
    with torch.autocast(device.type, torch.bfloat16):
        value = model(torch.ones(1, 128, device=device)).sum()
        assert memory.held() <= budget + weight // 2
    value.backward()
    assert memory.peak() <= budget + 2.5 * weight


@both_paths
@pytest.mark.parametrize(
    "call", [lambda m, x: m(x), lambda m, x: checkpoint(m, x, use_reentrant=False)]
)
def test_autocast_gives_the_plain_gradients(device, budget, call):
    model, plain, _ = pair(device, budget, stack(bias=True))
    for each in (model, plain):
        with torch.autocast(device.type, torch.bfloat16):
            value = call(each, rows(device)).float().square().sum()
        value.backward()
    assert_equal(gradients(model), gradients(plain))


@both_paths
@pytest.mark.parametrize("write", ["weight", "cast", "step"])
def test_a_cast_is_still_a_copy(device, budget, write):
    model, plain, handle = pair(device, budget)
    seen = []
    for each in (model, plain):
        loss(each, device).backward()
        with torch.autocast(device.type, torch.bfloat16):
            cast = each[0].weight.detach().to(torch.bfloat16)
        row = cast[1]
        if write == "step":
            (
                handle.optimizer(torch.optim.SGD, lr=1)
                if each is model
                else torch.optim.SGD(each.parameters(), lr=1)
            ).step()
        else:
            (cast if write == "cast" else each[0].weight.data).mul_(2)
        seen.append([cast.clone(), row.clone(), each[0].weight.clone()])
    assert_same(*seen)


class ByHand:
    """What `master_dtype` stands for, in plain torch."""

    def __init__(self, model, kind, **options):
        self.params = list(model.parameters())
        self.masters = [nn.Parameter(p.detach().cpu().float()) for p in self.params]
        self.optimizer = kind(self.masters, **options)
        self.zero_grad = model.zero_grad

    @torch.no_grad()
    def step(self, scale=1):
        for master, param in zip(self.masters, self.params, strict=True):
            master.grad = param.grad.cpu().float() / scale
        self.optimizer.step()
        for master, param in zip(self.masters, self.params, strict=True):
            param.copy_(master)


def with_masters(device, budget, dtype=torch.bfloat16, kind=torch.optim.AdamW, **options):
    model, plain, handle = pair(device, budget, stack().to(dtype))
    ours = handle.optimizer(kind, master_dtype=torch.float32, **options)
    return model, ours, plain, ByHand(plain, kind, **options)


def weights(model):
    return [p.detach().cpu().clone() for p in model.parameters()]


@both_paths
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_masters_give_the_numbers_of_doing_it_by_hand(device, budget, kind):
    model, ours, plain, theirs = with_masters(device, budget, kind=kind, lr=1e-4)
    for _ in range(5):
        step(model, ours, device), step(plain, theirs, device)
    assert_equal(weights(model), weights(plain))
    assert_equal([s["master"] for s in ours.state_dict()["state"].values()], theirs.masters)


@pytest.mark.parametrize("model_first", [True, False])
def test_masters_are_saved_and_restored(device, model_first):
    model, ours, plain, theirs = with_masters(device, TIGHT, lr=1e-4)
    for _ in range(3):
        step(model, ours, device), step(plain, theirs, device)
    saved = copy.deepcopy((model.state_dict(), ours.state_dict()))
    model, ours, _, _ = with_masters(device, TIGHT, lr=1e-4)
    loads = list(zip((model, ours), saved, strict=True))
    for target, state in loads if model_first else reversed(loads):
        target.load_state_dict(state)
    for _ in range(3):
        step(model, ours, device), step(plain, theirs, device)
    assert_equal(weights(model), weights(plain))
    with pytest.raises(ValueError, match=r"master_dtype=torch\.float32"):
        pair(device, model=stack().bfloat16())[2].optimizer(torch.optim.AdamW).load_state_dict(
            saved[1]
        )


def test_a_write_to_a_weight_reaches_its_master(device):
    model, ours, _, _ = with_masters(device, TIGHT, kind=torch.optim.SGD, lr=1e-6)
    step(model, ours, device)
    model[0].weight.data.fill_(0.25)
    step(model, ours, device)
    assert model[0].weight.eq(0.25).all()


@pytest.mark.parametrize(("bad", "error"), [("float32", TypeError), (torch.int32, ValueError)])
def test_a_bad_master_dtype(device, bad, error):
    with pytest.raises(error, match="master_dtype must be"):
        pair(device)[2].optimizer(torch.optim.SGD, master_dtype=bad)


@both_paths
@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_grad_scaler_with_float16_weights(device, budget, options):
    model, ours, plain, theirs = with_masters(device, budget, torch.float16, lr=1e-3, **options)
    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    for factor in (1, float("inf"), 1):
        ours.zero_grad(), theirs.zero_grad()
        scale = scaler.get_scale()
        scaler.scale(loss(model, device).float() * factor).backward()
        scaler.step(ours)
        scaler.update()
        if factor == 1:
            (loss(plain, device).float() * scale).backward()
            theirs.step(scale)
    assert scaler.get_scale() == 32
    assert_equal(weights(model), weights(plain))


@pytest.mark.parametrize(
    "clip",
    [
        lambda params, scaler: nn.utils.clip_grad_norm_(params, 0.01),
        lambda params, scaler: nn.utils.clip_grad_norm_(params, 0.01, float("inf"), foreach=True),
        lambda params, scaler: nn.utils.clip_grad_value_(params, 0.001),
        lambda params, scaler: scaler.unscale_(torch.optim.SGD(params)),
    ],
)
def test_clipping_moves_no_gradient_that_rests_on_the_host(device, clip):
    model, plain, handle = pair(device, model=stack(16))
    results = []
    for each in (plain, model):
        scaler = torch.amp.GradScaler(device.type, init_scale=4)
        scaler.scale(loss(each, device)).backward()
        fetched = handle.stats.bytes_fetched
        results.append(clip(list(each.parameters()), scaler))
    assert handle.stats.bytes_fetched == fetched
    assert_same(*results)
    assert_same(gradients(model), gradients(plain))
    assert handle.stats.bytes_written_back <= 16 * WEIGHT
