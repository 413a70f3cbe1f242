"""How chunks are packed, and how many bytes move."""

import dataclasses
import gc

import pytest
import torch
from engine_models import ROOMY, TIGHT, WEIGHT, assert_same, loss, pair, rows, stack, step
from torch import nn

from tensorlaws_impl import StatefulTensor, TensorState, offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")


def moved(handle, work):
    """What `work` adds to each counter, with bytes in weights."""
    before = dataclasses.asdict(handle.stats)
    with torch.no_grad():
        work()
    change = {name: value - before[name] for name, value in vars(handle.stats).items()}
    return change["bytes_fetched"] / WEIGHT, change["bytes_written_back"] / WEIGHT, change["misses"]


def buffers(handle):
    return {chunk.cache.data_ptr() for chunk in handle._residency._chunks} - {None}


@pytest.mark.parametrize("planned", [False, True])
def test_a_cycle_of_24_with_room_for_12(device, planned):
    x = rows(device)
    inputs = x if planned else None
    model, _, handle = pair(device, 12 * WEIGHT, stack(24).eval(), example_inputs=inputs)
    moved(handle, lambda: model(x))
    pool = buffers(handle)
    for _ in range(14):
        fetched, written, _ = moved(handle, lambda: model(x))
        assert fetched <= 14 and written == 0
        assert buffers(handle) == pool
    assert handle.stats.peak_resident_bytes == 12 * WEIGHT


def test_a_new_order_is_learned(device):
    model, plain, handle = pair(device, 12 * WEIGHT, stack(24))
    x = rows(device)
    for order in (slice(None), slice(None, None, -1), slice(None, None, 2)):
        counts = [moved(handle, lambda o=order: model[o](x))[0] for _ in range(5)]
        assert counts[-1] <= (14 if len(model[order]) == 24 else 0)
        assert_same(model[order](x), plain[order](x))


def test_only_a_changed_chunk_is_written_back(device):
    model, _, handle = pair(device)
    x = rows(device)
    assert moved(handle, lambda: [model[3].weight.mul_(2), model(x), model.state_dict()])[1] <= 1
    moved(handle, lambda: [p.tolist() for p in model.parameters()])
    assert handle.stats.bytes_written_back == WEIGHT


class Interleaved(nn.Module):
    """Uses its layers in an order far from that in which it registers them."""

    def __init__(self):
        super().__init__()
        self.layers = stack(16)

    def forward(self, x, scale=1):
        self.last = x
        for i in range(16):
            x = self.layers[i % 4 * 4 + i // 4](x)
        return x * scale


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, 2), lambda x: {"x": x, "scale": 2}])
def test_example_inputs_plan_the_first_pass(device, form):
    inputs = form(rows("cpu"))
    options = {"chunk_size": 4 * WEIGHT, "example_inputs": inputs}
    model, plain, handle = pair(device, 8 * WEIGHT, Interleaved().eval(), **options)
    assert not hasattr(model, "last")
    fetched, _, misses = moved(handle, lambda: model(rows(device)))
    # In the order of registration it would be 64. With streams, one more is on its way.
    assert (fetched, misses) == ((16, 4) if device.type == "cpu" else (20, 1))
    assert_same(model(rows(device)), plain(rows(device)))


def test_example_inputs_plan_the_first_backward_pass(device):
    model, _, handle = pair(device, 12 * WEIGHT, stack(24), example_inputs=rows(device))
    loss(model, device).backward()
    assert handle.stats.bytes_fetched <= 38 * WEIGHT  # about 46 with no plan


def test_a_model_that_needs_values_is_planned_in_part(device):
    model = stack()
    model[4].register_forward_pre_hook(lambda _, args: args[0] * args[0].max().item())
    with pytest.warns(UserWarning, match="needs real values"):
        model, plain, _ = pair(device, model=model, example_inputs=rows(device))
    assert_same(model(rows(device)), plain(rows(device)))


def test_small_tensors_of_mixed_dtypes_are_aligned_and_barely_padded(device):
    dtypes = (torch.float64, torch.int8, torch.bfloat16, torch.complex64)
    values = [torch.arange(n).to(dtypes[n % 4]) for n in range(1, 200, 3)]
    model = nn.ParameterList([nn.Parameter(v.clone(), requires_grad=False) for v in values])
    handle = offload(model, device, "8KiB")
    assert handle.stats.host_bytes <= 1.25 * sum(value.nbytes for value in values)
    for param, value in zip(model, values, strict=True):
        assert param.data_ptr() % (16 if value.nbytes >= 128 else value.element_size()) == 0
        assert torch.equal(param.cpu(), value)


def test_a_slice_does_not_bring_its_base(device):
    base = torch.randn(512, 512)
    model = nn.ParameterList([base[:, :8], torch.randn(2**18)[5:69], torch.randn(6, 8)[1:, ::2]])
    want = [param.detach().clone() for param in model]
    handle = offload(model, device, "32KiB")
    assert handle.stats.host_bytes <= 1.25 * sum(each.nbytes for each in want)
    assert_same([param.clone() for param in model], want)
    assert (model[2].stride(), model[2].storage_offset()) == ((8, 2), 8)  # small gaps are kept


@pytest.mark.parametrize("budget", [6 * WEIGHT, ROOMY])
def test_overlapping_parameters_stay_aliases(device, budget):
    model = stack()
    model[7].weight = nn.Parameter(model[0].weight.detach().T)
    plain = stack().to(device)
    plain[7].weight = nn.Parameter(plain[0].weight.detach().T)
    handle = offload(model, device, budget)
    step(model, handle.optimizer(torch.optim.SGD, lr=0.5), device)
    step(plain, torch.optim.SGD(plain.parameters(), lr=0.5, foreach=False), device)
    assert_same(model(rows(device)), plain(rows(device)))
    handle.remove()
    assert model[0].weight.data_ptr() == model[7].weight.data_ptr()


def test_replaced_data_is_freed_and_stays_in_the_budget(device):
    model, plain, handle = pair(device, 2 * TIGHT)
    for each in (model, plain):
        kept = each[0].weight.data
        for _ in range(5):
            each[0].weight.data = each[0].weight.data * 2
        each[0].weight.data = kept
        del kept
        each.double()
    x = rows(device).double()
    assert_same(model(x), plain(x))
    assert handle.stats.host_bytes == 16 * WEIGHT
    assert handle.stats.peak_resident_bytes <= 2 * TIGHT


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
def test_dropping_a_model_frees_its_buffers_at_once(device, budget):
    gc.collect()
    before = StatefulTensor.live_bytes(device)
    model = stack()
    offload(model, device, budget)
    loss(model, device).backward()
    assert StatefulTensor.live_bytes(device) > before
    assert StatefulTensor.live_bytes(device, TensorState.COMPUTE) == 0
    gc.disable()
    try:
        del model
        assert StatefulTensor.live_bytes(device) == before
    finally:
        gc.enable()


def test_autocast_inference_caches_no_weights(device):
    model, plain, _ = pair(device)
    x = rows(device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_same(model(x), plain(x))
        model[0].weight.zero_()
        assert not model(x).any()
