"""Quantized weights give what they give without offloading, and count at their stored size."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from engine_models import DeviceMemory, assert_same, gradients
from torch import nn

from tensorlaws._kinds.tensor.controls import Wrapper
from tensorlaws_impl import InferenceParameter, offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")

WIDTH, DEPTH = 128, 12
INT8 = WIDTH * WIDTH
BUDGET = 4 * INT8


def torchao_int8(model, **options):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(**options))


def torchao_nf4(model):
    to_nf4 = pytest.importorskip("torchao.quantization").to_nf4
    for layer in model:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)


def quanto(model):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights="qint8")
    library.freeze(model)


class WithScale(nn.Module):
    def __init__(self, layer):
        super().__init__()
        scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        codes = (layer.weight.detach() / scale).round().to(torch.int8)
        self.weight = nn.Parameter(InferenceParameter.initialize(codes, scale=scale), False)

    def forward(self, x):
        return F.linear(x, self.weight.float() * self.weight.scale)


def inference_parameter(model):
    for i, layer in enumerate(model):
        model[i] = WithScale(layer)


QUANTIZERS = {
    "torchao_int8": torchao_int8,
    "torchao_nf4": torchao_nf4,
    "quanto_int8": quanto,
    "inference_parameter": inference_parameter,
}
each_kind = pytest.mark.parametrize("kind", QUANTIZERS)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = (
            nn.Parameter(torch.randn(WIDTH, 1) / 8),
            nn.Parameter(torch.randn(1, WIDTH) / 8),
        )

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def layers(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH)))
    for layer in model:
        nn.init.normal_(layer.weight, std=WIDTH**-0.5)
    return model


def quantized(kind, seed=0):
    QUANTIZERS[kind](model := layers(seed))
    return model.requires_grad_(False)


def inputs(device):
    return torch.linspace(-1, 1, WIDTH).view(1, WIDTH).to(device)


@pytest.mark.sampled(3)
@each_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_lora_training(device, kind, autocast):
    if autocast and kind == "quanto_int8":
        pytest.skip("quanto's CPU kernel fails under autocast without offloading too")

    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                value = model(inputs(device)).float().square().sum()
            held = memory and memory.held()
            value.backward()
            optimizer.step()
        return held, [value, gradients(model)]

    memory = None
    plain = nn.Sequential(*map(LoRA, quantized(kind))).to(device)
    _, want = train(plain, torch.optim.SGD(plain.parameters(), lr=1e-3))
    memory = DeviceMemory(device) if device.type != "cpu" else None
    model = nn.Sequential(*map(LoRA, quantized(kind)))
    handle = offload(model, device, BUDGET)
    assert handle.stats.host_bytes <= 1.2 * DEPTH * INT8
    held, got = train(model, handle.optimizer(torch.optim.SGD, lr=1e-3))
    assert_same(got, want)
    assert held is None or held <= BUDGET + 2 * INT8


@pytest.mark.sampled(3)
@each_kind
@pytest.mark.parametrize("budget", [BUDGET, 2**20])
def test_saving_loading_and_removing(device, kind, budget):
    model, x = quantized(kind), inputs(device)
    weight, classes = model[0].weight, type(model[0].weight)
    handle = offload(model, device, budget, example_inputs=x)
    assert model[0].weight is weight and isinstance(weight, classes) and weight.device == device
    del weight  # quanto replaces it on loading, and a reference would keep its chunk
    want = quantized(kind).to(device)(x)
    assert_same(model(x), want)
    if kind != "quanto_int8":  # which cannot be copied without offloading either
        assert_same(copy.deepcopy(model)(x), want)
        gc.collect()  # torchao's layers refer to themselves
    with pytest.raises(RuntimeError, match="already offloaded"):
        offload(model, device, budget)

    file, other = io.BytesIO(), quantized(kind, seed=1)
    torch.save(model.state_dict(), file)
    model.load_state_dict(other.state_dict())
    assert_same(model(x), other(x.cpu()))
    assert handle.stats.host_bytes <= 1.2 * DEPTH * INT8
    file.seek(0)
    model.load_state_dict(torch.load(file, weights_only=False))
    handle.remove()
    assert type(model[0].weight) is classes and handle.stats.host_bytes == 0
    assert_same(model(x.cpu()), want)


@pytest.mark.sampled(3)
@each_kind
@pytest.mark.parametrize("budget", [8 * INT8, 2**21])
def test_quantizing_after_offload(device, kind, budget):
    plain = layers().to(device)
    QUANTIZERS[kind](plain)
    memory = DeviceMemory(device) if device.type != "cpu" else None
    model = layers()
    handle = offload(model, device, budget)
    QUANTIZERS[kind](model)
    with torch.no_grad():
        assert_same(model(inputs(device)), plain(inputs(device)))
    assert 0.5 * DEPTH * INT8 <= handle.stats.host_bytes <= 1.2 * DEPTH * INT8
    assert memory is None or memory.held() <= budget


def test_the_cast_of_an_inference_parameter_keeps_its_aux_tensors(device):
    model, plain = quantized("inference_parameter"), quantized("inference_parameter")
    offload(model, device, BUDGET)
    cast = model[0].weight.float()
    assert isinstance(cast, InferenceParameter)
    assert_same([cast + 0, cast.scale], [plain[0].weight.float() + 0, plain[0].weight.scale])


@pytest.mark.parametrize("on_host", [False, True])
def test_a_wrapper_that_is_trained(device, on_host):
    from torch.testing._internal.two_tensor import TwoTensor

    def build():
        torch.manual_seed(0)
        return nn.ParameterList(
            nn.Parameter(TwoTensor(torch.randn(32, 32), torch.randn(32, 32))) for _ in range(8)
        )

    model, plain = build(), build().to(device)
    handle = offload(model, device, 6 * 32 * 32 * 4)
    ours = (
        handle.optimizer(torch.optim.SGD, lr=0.1)
        if on_host
        else torch.optim.SGD(model.parameters(), lr=0.1)
    )
    for each, optimizer in ((model, ours), (plain, torch.optim.SGD(plain.parameters(), lr=0.1))):
        for _ in range(2):
            sum(p.square().sum() for p in each).backward()
            optimizer.step()
    assert_same(*([(p.a.clone(), p.b.clone()) for p in each] for each in (model, plain)))


def test_a_wrapper_outside_the_engine_still_takes_data_from_the_device(device):
    offload(nn.Linear(2, 2), device, 1024)
    on_host, on_device = (Wrapper(torch.ones(2, device=each)) for each in ("cpu", device))
    on_host.data = on_device
    assert on_host.held.device == on_device.held.device
