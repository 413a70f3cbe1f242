"""Small models for the engine's tests, each beside a plain copy."""

import copy
import gc

import torch
from torch import nn

from tensorlaws._core.lane import warm_up
from tensorlaws_impl import offload

WIDTH = 16
WEIGHT = WIDTH * WIDTH * 4
TIGHT, ROOMY = 4 * WEIGHT, 2**20


def stack(depth=8, bias=False):
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, bias=bias) for _ in range(depth)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*layers)


def rows(device):
    return torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH).to(device)


def pair(device, budget=TIGHT, model=None, **options):
    """An offloaded model, a plain copy and the handle."""
    model = stack() if model is None else model
    plain = copy.deepcopy(model).to(device)
    return model, plain, offload(model, device, budget, **options)


def loss(model, device):
    dtype = next(model.parameters()).dtype
    return (model(rows(device).to(dtype)) - 1).square().mean()


def step(model, optimizer, device):
    optimizer.zero_grad()
    loss(model, device).backward()
    optimizer.step()


def assert_same(got, want):
    torch.testing.assert_close(got, want, check_device=False)


def assert_same_weights(model, plain):
    got, want = ({k: v.cpu().clone() for k, v in m.state_dict().items()} for m in (model, plain))
    assert_same(got, want)


def fetched_by(handle, work):
    before = handle.stats.bytes_fetched
    work()
    return handle.stats.bytes_fetched - before


def gradients(model):
    return [None if p.grad is None else p.grad.cpu().clone() for p in model.parameters()]


class DeviceMemory:
    """What the device's own counters show beyond what it held when this was made."""

    def __init__(self, device):
        warm_up(device)
        gc.collect()
        self._counters = torch.get_device_module(device)
        self._start = self._counters.memory_allocated()
        self._counters.reset_peak_memory_stats()

    def held(self):
        return self._counters.memory_allocated() - self._start

    def peak(self):
        return self._counters.max_memory_allocated() - self._start


def small_model():
    """The model of the files in saved/, which hold it after two steps of AdamW at 0.01."""
    model = nn.Sequential(nn.Linear(WIDTH, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight, model[0].bias = model[2].weight, None
    for i, param in enumerate(model.parameters()):
        param.data = torch.arange(i, i + param.numel()).sin().view_as(param)
    return model
