"""The device's own counters, for work that could leave a whole model on the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from engine_models import DeviceMemory, assert_same, assert_same_weights
from torch import nn

from tensorlaws_impl import offload

pytestmark = pytest.mark.lanes("sim", "cuda")

WIDTH = 64
WEIGHT = WIDTH * WIDTH * 4
BUDGET = 4 * WEIGHT
MOST = BUDGET + 3.5 * WEIGHT  # a gradient or a cast on its way, and what an optimizer computes


class Casting(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype))


def layers(count=16, kind=nn.Linear):
    torch.manual_seed(0)
    return nn.Sequential(*(kind(WIDTH, WIDTH, bias=False) for _ in range(count)))


def backward(model, device, dtype=torch.float32):
    model(torch.ones(1, WIDTH, device=device, dtype=dtype)).sum().backward()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_cast_in_forward(device, is_frozen):
    memory, model = DeviceMemory(device), layers(kind=Casting)
    model[1:].requires_grad_(not is_frozen)
    offload(model, device, BUDGET)
    backward(model, device, torch.bfloat16)
    assert memory.peak() <= MOST


def test_a_cast_can_become_the_data_of_a_plain_tensor(device):
    model, plain = layers(), torch.ones(1, device=device)
    offload(model, device, BUDGET)
    plain.data = model[0].weight.double()
    assert_same(plain, layers()[0].weight.double())


def insert(model, device):
    for layer in layers():
        model.insert(1, layer)


def write_to_the_table(model, device):
    for i in range(16):
        model._modules[f"new{i}"] = nn.Linear(WIDTH, WIDTH, bias=False, device=device)


def insert_into_a_copy(model, device):
    model.append(copy.deepcopy(model[0]))
    model[-1].inner = layers()
    backward(model[-1].inner, device)


def leave_and_come_back_empty(model, device):
    model.to("meta").to_empty(device=device)


def come_back_empty_by_the_host(model, device):
    model.to("meta").to_empty(device="cpu").to(device)


def cast_by_swapping(model, device):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.bfloat16().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "change",
    [
        insert,
        write_to_the_table,
        insert_into_a_copy,
        leave_and_come_back_empty,
        come_back_empty_by_the_host,
        cast_by_swapping,
    ],
)
def test_a_changed_model(device, change):
    memory, model = DeviceMemory(device), layers()
    handle = offload(model, device, BUDGET)
    change(model, device)
    backward(model, device)
    assert memory.peak() <= MOST
    assert handle.stats.outside_bytes == 0
    handle.remove()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    assert {type(vars(module)["_modules"]) for module in model.modules()} == {dict}


@pytest.mark.parametrize(
    ("kind", "options", "budget"),
    [
        (torch.optim.AdamW, {}, BUDGET),
        (torch.optim.SGD, {"momentum": 0.9}, BUDGET),
        (torch.optim.AdamW, {}, WEIGHT),
    ],
)
def test_the_state_of_an_ordinary_optimizer(device, kind, options, budget):
    def train(model):
        optimizer = kind(model.parameters(), lr=0.01, foreach=False, **options)
        for _ in range(2):
            backward(model, device)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    memory, model = DeviceMemory(device), layers()
    handle = offload(model, device, budget)
    ours = train(model)
    assert memory.peak() <= MOST and handle.stats.outside_bytes == 0
    theirs = train(plain := layers().to(device))
    assert_same_weights(model, plain)
    handle.remove()
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert {type(v) for state in ours.state.values() for v in state.values()} == {torch.Tensor}


def test_stats_show_what_has_to_lie_outside(device):
    model = layers()
    handle = offload(model, device, BUDGET)
    held = [torch.zeros(WIDTH, WIDTH, device=device) for _ in range(3)]
    model[0].weight.data, model[1].weight.grad = held[:2]
    model.register_buffer("extra", held[2])
    backward(model, device)
    assert handle.stats.outside_bytes == 3 * WEIGHT
    held.clear()
    assert handle.stats.outside_bytes == 0
