"""Corners in which an offloaded model has to act as a plain one does."""

import copy
import warnings

import pytest
import torch
from engine_models import (
    ROOMY,
    TIGHT,
    WEIGHT,
    WIDTH,
    DeviceMemory,
    assert_same,
    assert_same_weights,
    gradients,
    loss,
    pair,
    rows,
    stack,
    step,
)
from torch import nn

from tensorlaws_impl import HookParam, offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")
both_paths = pytest.mark.parametrize("budget", [TIGHT, ROOMY], ids=["evicting", "resident"])


@both_paths
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}])
def test_a_step_spoils_the_old_graph(device, budget, on_host, options):
    model, _, handle = pair(device, budget)
    loss(model, device).backward()
    value = loss(model, device)
    make = handle.optimizer if on_host else lambda kind, **o: kind(model.parameters(), **o)
    make(torch.optim.SGD, lr=0.1, **options).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_one_element_is_formatted_as_a_number(device):
    model, plain, _ = pair(device)
    assert f"{model[0].weight[1, 2]:.3f}" == f"{plain[0].weight[1, 2]:.3f}"


def test_a_write_to_an_input_spoils_the_graph(device):
    model, _, _ = pair(device)
    x = rows(device)
    value = model(x).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def decay(p, state):
    p.data.mul_(0.5)


def assign(p, state):
    p.data = p.data * 0.5


def swap_with_state(p, state):
    p.data, state["other"] = state.get("other", p.data * 0.5), p.data


def by_attribute(p, state):
    p.steps = getattr(p, "steps", 0) + 1
    p.mul_(getattr(p, "factor", 1) / p.steps)


def use_up_the_gradient(p, state):
    if p.grad is not None:
        p.sub_(p.grad.mul_(0.1))
        p.grad = None if "seen" in state else p.grad
        state["seen"] = True


@both_paths
@pytest.mark.parametrize(
    "rule", [decay, assign, swap_with_state, by_attribute, use_up_the_gradient]
)
def test_a_step_sees_all_that_a_parameter_is(device, budget, rule):
    class Custom(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                rule(p, self.state[p])

    model, plain, handle = pair(device, budget)
    for each in (model, plain):
        each[2].weight.requires_grad_(False).factor = 3
    optimizers = handle.optimizer(Custom), Custom(plain.parameters())
    for _ in range(3):
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            step(each, optimizer, device)
        assert_same(model(rows(device)), plain(rows(device)))
        assert_same(gradients(model), gradients(plain))
    assert getattr(model[0].weight, "steps", None) == getattr(plain[0].weight, "steps", None)


@both_paths
@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_wider_gradient(device, budget, is_set_first):
    model = nn.ParameterList([torch.zeros(WIDTH * WIDTH, dtype=torch.bfloat16) for _ in range(10)])
    weight = model[3]
    if is_set_first:
        weight.grad_dtype = torch.float32
    handle = offload(model, device, budget)
    weight.grad_dtype = weight.grad_dtype if is_set_first else torch.float32
    for _ in range(300):  # bfloat16 stops at 256
        weight.sum().backward()
    assert weight.grad.dtype == torch.float32 and set(weight.grad.tolist()) == {300}
    handle.remove()
    assert weight.grad_dtype == torch.float32 and set(weight.grad.tolist()) == {300}


@both_paths
def test_a_buffer_keeps_its_identity(device, budget):
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), stack())
    mean = model[0].running_mean
    model, plain, handle = pair(device, budget, model)
    model(rows(device) + 1), plain(rows(device) + 1)
    assert mean is model[0].running_mean
    assert_same(mean.clone(), plain[0].running_mean)
    handle.remove()
    assert mean is model[0].running_mean and type(mean) is torch.Tensor


@pytest.mark.parametrize("budget", [TIGHT, 8 * WEIGHT, 10 * WEIGHT, ROOMY])
def test_offload_after_a_backward_pass(device, budget):
    model, plain = stack(), stack().to(device)
    loss(model, "cpu").backward(), loss(plain, device).backward()
    handle = offload(model, device, budget)
    loss(model, device).backward(), loss(plain, device).backward()
    assert_same(gradients(model), gradients(plain))
    assert handle.stats.peak_resident_bytes <= budget


def large(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(64, 64, bias=False) for _ in range(8)]
    for layer in layers:
        layer.unused = nn.Buffer(torch.randn(64, 64))
    return nn.Sequential(*layers)


def load_by_assigning(model, device):
    model.load_state_dict({k: v.to(device) for k, v in large(1).state_dict().items()}, assign=True)


def load_own_state(model, device):
    model.load_state_dict(model.state_dict(), assign=True)


def replace_parameters(model, device):
    for layer in model:
        layer.weight = nn.Parameter(layer.weight.detach() * 2)


def add_layers(model, device):
    model.append(large(1).to(device))


def cast_and_back(model, device):
    model.double().float()


def leave_and_return(model, device):
    model.cpu().to(device)


@pytest.mark.parametrize(
    "change",
    [
        load_by_assigning,
        load_own_state,
        replace_parameters,
        add_layers,
        cast_and_back,
        leave_and_return,
    ],
)
def test_new_tensors_are_taken_in(device, change):
    budget, x = 5 * 64 * 64 * 4, torch.ones(1, 64, device=device)
    plain = large().to(device)
    change(plain, device)
    plain(x).sum().backward()
    memory = DeviceMemory(device) if device.type != "cpu" else None
    model = large()
    handle = offload(model, device, budget)
    change(model, device)
    model(x).sum().backward()
    assert {type(param) for param in model.parameters()} == {HookParam}
    assert memory is None or memory.held() <= budget
    assert_same(gradients(model), gradients(plain))
    everything = sum(t.nbytes for t in [*model.parameters(), *model.parameters(), *model.buffers()])
    assert 0.8 * everything < handle.stats.host_bytes <= everything
    handle.remove()
    assert {type(t) for t in model.state_dict(keep_vars=True).values()} == {
        nn.Parameter,
        torch.Tensor,
    }
    assert_same_weights(model, plain)


def test_assigned_weights_that_were_tied_stay_aliases(device):
    model, plain, _ = pair(device)
    for each in (model, plain):
        source = stack().to(device)
        source[7].weight = source[0].weight
        each.load_state_dict(source.state_dict(), assign=True)
        each[0].weight.data.mul_(2)
    assert_same_weights(model, plain)


def test_the_user_is_told_of_what_cannot_be_taken_in(device):
    model, _, _ = pair(device)
    with pytest.warns(UserWarning, match="Linear.weight is not offloaded.*budget is"):
        model[0].weight = nn.Parameter(torch.ones(8 * WIDTH, WIDTH, device=device))


def test_other_models_are_left_alone(device):
    model, plain, handle = pair(device)
    twin = copy.deepcopy(plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twin[0].weight = nn.Parameter(torch.eye(WIDTH))
        handle.remove()
        model[0].weight = nn.Parameter(torch.eye(WIDTH))
    assert type(twin[0].weight) is type(model[0].weight) is nn.Parameter


def test_a_recurrent_layer_keeps_away_from_cudnn(device):
    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.name():
                seen.add(torch.backends.cudnn.enabled)
            return func(*args, **(kwargs or {}))

    seen = set()
    model, plain, _ = pair(device, 8 * WEIGHT, nn.GRU(WIDTH, WIDTH, 4))
    with Watch():
        got = model(rows(device))
    assert_same(got, plain(rows(device)))
    assert seen == {False} and torch.backends.cudnn.enabled


@both_paths
def test_addbmm_in_place_grows_a_parameter(device, budget):
    model, plain, _ = pair(device, budget, nn.ParameterList([torch.ones(1), torch.zeros(WIDTH)]))
    batches = rows(device).view(2, 4, 4)
    with torch.no_grad():
        for each in (model, plain):
            each[0].addbmm_(batches, batches)
    assert model[0].shape == (4, 4)
    assert_same_weights(model, plain)


@both_paths
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fused_observer_sizes_its_buffers_in_its_first_pass(device, budget):
    observed = stack()
    observed.insert(3, torch.ao.quantization.default_fused_per_channel_wt_fake_quant())
    model, plain, _ = pair(device, budget, observed)
    for _ in range(2):
        loss(model, device).backward(), loss(plain, device).backward()
    assert model[3].scale.shape == (2,)
    assert_same_weights(model, plain)
    assert_same(gradients(model), gradients(plain))


def test_backward_in_inference_mode(device):
    model, plain, _ = pair(device)
    for each in (model, plain):
        value = loss(each, device)
        with torch.inference_mode():
            value.backward()
    assert_same(gradients(model), gradients(plain))
