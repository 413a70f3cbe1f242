"""Memory that someone else holds: an op, a serializer or the caller."""

import copy
import ctypes
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engine_models import (
    ROOMY,
    TIGHT,
    WEIGHT,
    WIDTH,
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

from tensorlaws_impl import offload

pytestmark = [
    pytest.mark.lanes("cpu", "sim", "cuda"),
    pytest.mark.parametrize("budget", [TIGHT, ROOMY], ids=["evicting", "resident"]),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def alike(program, device, budget, model=None):
    """`program(model)` yields the same with and without the engine. Afterwards all is taken in."""
    model, plain, handle = pair(device, budget, stack(bias=True) if model is None else model)
    got, want = (
        [value.detach().cpu().clone() for value in program(each)] for each in (model, plain)
    )
    assert_same(got, want)
    assert_same_weights(model, plain)
    assert handle.stats.peak_resident_bytes <= budget
    return handle


def infer(model, device):
    with torch.no_grad():
        return model(rows(device))


# Ops that keep an operand.

kept = []
torch.library.define("held_memory::keep", "(Tensor x) -> ()")
torch.library.impl("held_memory::keep", "CompositeExplicitAutograd", kept.append)


def test_an_op_that_keeps_its_operands_shares_them(device, budget):
    def program(model):
        for param in model.parameters():
            torch.ops.held_memory.keep(param.data)
        yield infer(model, device)
        yield from kept
        kept[2].mul_(2)
        model[3].weight.data.add_(1)
        yield infer(model, device)
        yield from kept
        kept.clear()

    assert alike(program, device, budget).stats.outside_bytes == 0


@pytest.mark.lanes("cpu")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_packed_weights_keep_their_own_biases(device, budget):
    def program(model):
        quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        yield infer(model, device)
        yield from (layer.bias() for layer in quantized)
        yield quantized(rows(device))

    alike(program, device, budget)


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.lanes("cpu")
@pytest.mark.parametrize("is_async", [False, True])
def test_a_collective_writes_to_its_own_weight(device, budget, group, is_async):
    def program(model):
        works = [
            dist.scatter(p.data, [torch.full(p.shape, i / 99)], 0, async_op=is_async)
            for i, p in enumerate(model.parameters())
        ]
        for work in filter(None, works):
            work.wait()
        yield infer(model, device)

    alike(program, device, budget)


# Storages, pointers and serializers.


def test_a_held_storage_is_the_weight(device, budget):
    def program(model):
        infer(model, device)
        model[7].weight.untyped_storage().fill_(0)
        yield infer(model, device)
        storage = model[7].weight.untyped_storage()
        for _ in range(2):
            model[7].weight.data.add_(1)
            yield torch.empty(0, device=storage.device).set_(storage)
            yield infer(model, device)
            storage.copy_(torch.eye(WIDTH).untyped_storage())
            yield model[7](rows(device))
            yield model[7].weight[3] * 1

    alike(program, device, budget)


def test_the_fast_path_is_taken_again_once_a_storage_is_dropped(device, budget):
    model, _, handle = pair(device, budget, stack(2))
    model[0].weight.untyped_storage()
    infer(model, device)
    misses = handle.stats.misses
    infer(model, device)
    assert handle.stats.misses == misses


@pytest.mark.lanes("cpu")
def test_a_pointer_and_an_array_reach_the_weight(device, budget):
    def program(model):
        array = model[6].weight.detach().numpy()
        yield infer(model, device)
        array[0] = 3
        ctypes.memset(model[7].bias.data_ptr(), 0, 8)
        yield infer(model, device)
        model[6].weight.data.neg_()
        yield torch.tensor(array)

    alike(program, device, budget)


@pytest.mark.lanes("cpu")
def test_the_memory_of_an_old_gradient_is_not_reused(device, budget):
    def program(model):
        loss(model, device).backward()
        old = [p.grad.numpy() for p in model.parameters()]
        model.zero_grad()
        loss(model, device).mul(3).backward()
        yield from map(torch.tensor, old)
        yield from gradients(model)

    alike(program, device, budget)


def _through(save, load):
    def saved(model, device):
        file = io.BytesIO()
        save(model, rows(device), file)
        return load(io.BytesIO(file.getvalue()))(rows(device))

    return saved


def _frozen_function(model, x, file):
    model.requires_grad_(False)
    torch.jit.save(torch.jit.trace(lambda x: model(x), x), file)


SERIALIZERS = {
    "trace": _through(lambda m, x, f: torch.jit.save(torch.jit.trace(m, x), f), torch.jit.load),
    "script": _through(lambda m, x, f: torch.jit.save(torch.jit.script(m), f), torch.jit.load),
    "constants": _through(_frozen_function, torch.jit.load),
    "pickle": _through(lambda m, x, f: pickle.dump(m, f), pickle.load),
    "legacy": _through(
        lambda m, x, f: torch.save(m, f, _use_new_zipfile_serialization=False),
        lambda f: torch.load(f, weights_only=False),
    ),
}


@pytest.mark.lanes("cpu")
@pytest.mark.parametrize("name", SERIALIZERS)
def test_a_serializer_saves_the_current_values(device, budget, name):
    def program(model):
        model[7].weight.data.mul_(2)
        yield SERIALIZERS[name](model, device)
        yield infer(model, device)

    alike(program, device, budget)


def test_a_saved_file_takes_any_map_location(device, budget):
    model, plain, _ = pair(device, budget)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    for location, where in [(lambda storage, _: storage, "cpu"), (None, device.type)]:
        state = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert {value.device.type for value in state.values()} == {where}
        assert_same(state, plain.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_asynchronous_checkpoint(device, budget, tmp_path):
    model, plain, _ = pair(device, budget)
    saving = dcp.async_save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    model[0].weight.data.zero_()
    saving.result()
    state = {name: torch.empty(value.shape) for name, value in plain.state_dict().items()}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_same(state, plain.state_dict())


@pytest.mark.parametrize("dtype", [None, torch.complex64])
def test_a_tensor_of_elements(device, budget, dtype):
    def program(model):
        bias = model[0].bias.detach()
        yield torch.tensor([bias[0], bias[1]], dtype=dtype)

    alike(program, device, budget)


# Tensors that the caller gave.


@pytest.mark.parametrize(
    "give",
    [
        lambda layer, t: setattr(layer.weight, "data", t),
        lambda layer, t: layer.weight.set_(t),
        lambda layer, t: setattr(layer, "weight", nn.Parameter(t)),
        lambda layer, t: layer.load_state_dict({"weight": t}, strict=False, assign=True),
    ],
    ids=["data", "set_", "parameter", "assign"],
)
def test_given_data_stays_shared_while_it_is_held(device, budget, give):
    def program(model):
        given = torch.eye(WIDTH, device=device)
        with torch.no_grad():
            give(model[2], given)
        yield infer(model, device)
        row = given[3]
        del given
        row.add_(1)
        step(model, torch.optim.SGD(model.parameters(), lr=0.1), device)
        yield row
        yield infer(model, device)

    assert alike(program, device, budget).stats.outside_bytes == 0


def test_one_flat_vector_is_shared_and_counted_until_it_is_dropped(device, budget):
    model, plain, handle = pair(device, budget)
    flats = [nn.utils.parameters_to_vector(m.parameters()).detach() for m in (model, plain)]
    optimizers = handle.optimizer(torch.optim.SGD, lr=0.1), torch.optim.SGD(plain.parameters(), 0.1)
    for i, each in enumerate((model, plain)):
        nn.utils.vector_to_parameters(flats[i], each.parameters())
        step(each, optimizers[i], device)
        flats[i].mul_(0.9)
    assert_same(*flats)
    assert handle.stats.outside_bytes == 8 * WEIGHT
    flats.clear()
    assert handle.stats.outside_bytes == 0
    assert_same(infer(model, device), infer(plain, device))


@pytest.mark.lanes("cpu")
def test_the_memory_of_an_array_stays_shared(device, budget):
    def program(model):
        arrays = [torch.eye(WIDTH).numpy().copy() for _ in range(2)]
        model[0].weight.data = torch.from_numpy(arrays[0])
        model[1].weight = nn.Parameter(torch.from_numpy(arrays[1]))
        infer(model, device)
        for array in arrays:
            array *= 2
        yield infer(model, device)

    alike(program, device, budget)


def test_two_weights_that_were_given_one_tensor_stay_aliases(device, budget):
    def program(model):
        given = torch.eye(WIDTH, device=device).roll(1, 0)
        model[0].weight.data, model[5].weight.data = given, given.T
        del given
        infer(model, device)
        model[0].weight.data[0].add_(1)
        yield infer(model, device)

    assert alike(program, device, budget).stats.outside_bytes == 0


def test_memory_that_was_shared_before_offload_stays_so_through_remove(device, budget):
    model, flat = stack(2).to(device), torch.ones(2 * WIDTH * WIDTH, device=device)
    nn.utils.vector_to_parameters(flat, model.parameters())
    handle = offload(model, device, budget)
    flat.add_(1)
    assert model[1].weight.mean() == 2
    handle.remove()
    flat.add_(1)
    assert model[1].weight.mean() == 3


@pytest.mark.parametrize("on_host", [False, True])
def test_a_given_buffer_stays_the_callers(device, budget, on_host):
    model = stack()
    model.kv = nn.Buffer(torch.zeros(2, WIDTH))
    model, _, handle = pair(device, budget, model)
    kv = torch.zeros(2, WIDTH, device="cpu" if on_host else device)
    where, (k, v) = kv.device, kv.unbind()
    model.kv = kv
    infer(model, device)
    k.add_(1)
    assert (type(kv), kv.device) == (torch.Tensor, where) and model.kv is kv
    del kv
    infer(model, device)
    model.kv[1].add_(2)
    assert (model.kv.sum().item(), v.sum().item()) == (3 * WIDTH, 2 * WIDTH)
    del k, v
    assert handle.stats.outside_bytes == 0
    assert type(model.kv) is not torch.Tensor and model.kv.device == device


@pytest.mark.parametrize("as_views", [False, True])
def test_a_given_gradient_gets_every_pass(device, budget, as_views):
    def program(model):
        weights = [layer.weight for layer in model]
        bucket = torch.zeros(8, WIDTH, WIDTH, device=device)
        given = list(bucket) if as_views else [each.clone() for each in bucket]
        for weight, grad in zip(weights, given, strict=True):
            weight.grad = grad
        if as_views:
            given, grad = [bucket], None
        for _ in range(2):
            loss(model, device).backward()
        yield from given

    # Views of one bucket keep each other where they are, until `zero_grad`.
    outside = 8 * WEIGHT if as_views and budget == TIGHT else 0
    assert alike(program, device, budget).stats.outside_bytes == outside


@pytest.mark.parametrize("assign", [False, True])
def test_loading_by_swapping(device, budget, assign):
    def program(model):
        infer(model, device)
        state = {k: v.to(device) * 2 for k, v in stack(bias=True).state_dict().items()}
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            model.load_state_dict(state, assign=assign)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        step(model, torch.optim.SGD(model.parameters(), lr=0.01), device)
        yield from state.values()

    assert alike(program, device, budget).stats.outside_bytes == 0


def test_an_optimizer_knows_its_parameters_and_may_keep_their_gradients(device, budget):
    class Picky(torch.optim.Optimizer):
        def __init__(self, params, skip, model):
            super().__init__(params, {})
            self.skip, self.model = set(map(id, skip)), model

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                if id(p) not in self.skip:
                    p.sub_(self.state[p].get("last", p.grad), alpha=0.1)
                    self.state[p]["last"] = p.grad
            self.model[1].weight.mul_(0.5)

    model, plain, handle = pair(device, budget)
    ours = handle.optimizer(Picky, skip=[model[0].weight], model=model)
    theirs = Picky(plain.parameters(), [plain[0].weight], plain)
    for _ in range(3):
        step(model, ours, device), step(plain, theirs, device)
    assert_same_weights(model, plain)
    assert_same(infer(copy.deepcopy(model), device), infer(plain, device))
