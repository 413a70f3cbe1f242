"""The handle: its optimizer, its removal, and what a model keeps through both."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_models import (
    ROOMY,
    TIGHT,
    WEIGHT,
    WIDTH,
    assert_same,
    assert_same_weights,
    loss,
    pair,
    rows,
    stack,
    step,
)
from torch import nn

from tensorlaws_impl import HookParam, InferenceParameter, offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")
both_paths = pytest.mark.parametrize("budget", [TIGHT, ROOMY], ids=["general", "fast"])


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@both_paths
def test_remove_gives_back_the_same_objects(device, budget):
    model = nn.Sequential(stack(bias=True), nn.BatchNorm1d(WIDTH))
    params, first = list(model.parameters()), model[0][0].weight
    first.note = "kept"
    model, plain, handle = pair(device, budget, model)
    assert all(type(param) is HookParam for param in params)
    step(model, handle.optimizer(torch.optim.SGD, lr=0.1), device)
    step(plain, torch.optim.SGD(plain.parameters(), lr=0.1), device)
    view = first.detach()[1]
    handle.remove()

    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert {type(param) for param in params} == {nn.Parameter} and vars(first) == {"note": "kept"}
    others = [*model.buffers(), *(param.grad for param in params)]
    assert {(type(each), each.device.type) for each in others} == {(torch.Tensor, "cpu")}
    assert_same_weights(model, plain)
    assert_same(first.grad, plain[0][0].weight.grad)
    assert_same(view.clone(), first[1])
    loss(model, "cpu").backward()


@both_paths
def test_remove_frees_everything(device, budget):
    model, _, handle = pair(device, budget)
    step(model, handle.optimizer(torch.optim.SGD, lr=0.1), device)
    handle.remove()
    assert handle.stats.host_bytes == handle._residency.store.allocated_bytes == 0


def test_hooks_and_gradients_outlast_offload_and_remove(device):
    model, seen = stack(), []
    first = model[0].weight
    first.register_hook(lambda grad: grad * 2)
    late = first.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))
    loss(model, "cpu").backward()
    handle = offload(model, device, TIGHT)
    loss(model, device).backward()
    handle.remove()
    loss(model, "cpu").backward()
    late.remove()
    loss(model, "cpu").backward()
    assert seen == pytest.approx([seen[0], 2 * seen[0], 3 * seen[0]], rel=1e-4)


@both_paths
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_new_hook_runs_after_an_earlier_one_was_removed(device, budget, register):
    model, seen = stack(), []
    add_hook = getattr(model[0].weight, register)
    add_hook(print).remove()
    handle = offload(model, device, budget)
    with add_hook(lambda _: seen.append("offloaded")):
        loss(model, device).backward()
    handle.remove()
    with add_hook(lambda _: seen.append("plain again")):
        loss(model, "cpu").backward()
    assert seen == ["offloaded", "plain again"]


def test_a_graph_from_before_is_refused(device):
    model = stack()
    old = loss(model, "cpu")
    offload(model, device, TIGHT)
    with pytest.raises(RuntimeError, match="built before offload"):
        old.backward()


@both_paths
def test_the_optimizer_is_of_its_class_and_keeps_its_state_on_the_host(device, budget):
    model, plain, handle = pair(device, budget)
    calls = []

    def groups(m):
        return [{"params": m[0].weight, "lr": 0.1}, {"params": m[1:4].parameters()}]

    theirs = torch.optim.AdamW(groups(plain), lr=0.01, eps=1e-3)
    ours = handle.optimizer(torch.optim.AdamW, groups(model), lr=0.01, eps=1e-3)
    ours.register_step_post_hook(lambda *_: calls.append(ours.param_groups[0]["params"][0]))
    for each, optimizer in ((model, ours), (plain, theirs)):
        step(each, optimizer, device)
        optimizer.add_param_group({"params": each[5].parameters()})
        step(each, optimizer, device)
    assert isinstance(ours, torch.optim.AdamW)
    assert [param is model[0].weight for param in calls] == [True, True]
    state = ours.state[model[0].weight]["exp_avg"]
    assert type(state) is torch.Tensor and state.is_cpu
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert_same_weights(model, plain)


@both_paths
def test_an_optimizer_that_evaluates_many_times(device, budget):
    model, plain, handle = pair(device, budget)
    options = {"lr": 0.1, "max_iter": 3}
    ours = handle.optimizer(torch.optim.LBFGS, **options)
    for each, optimizer in (
        (model, ours),
        (plain, torch.optim.LBFGS(plain.parameters(), **options)),
    ):

        def evaluate(each=each):
            each.zero_grad()
            value = loss(each, device)
            value.backward()
            return value

        optimizer.step(evaluate)
    assert_same_weights(model, plain)


def test_the_optimizer_goes_on_after_remove(device):
    model, _, handle = pair(device)
    plain = stack()
    ours = handle.optimizer(torch.optim.SGD, lr=0.1, momentum=0.9)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    step(model, ours, device)
    handle.remove()
    step(model, ours, "cpu")
    step(plain, theirs, "cpu"), step(plain, theirs, "cpu")
    assert_same_weights(model, plain)


def test_list_ops_need_no_more_room_than_one_position(device):
    model, plain, _ = pair(device)
    for each in (model, plain):
        step(each, torch.optim.AdamW(each.parameters(), eps=1e-3, foreach=True), device)
    assert_same(*(nn.utils.parameters_to_vector(each.parameters()) for each in (model, plain)))


@both_paths
def test_files_hold_plain_tensors(device, budget):
    model = stack()
    model[7].weight = model[0].weight
    model, plain, handle = pair(device, budget, model)
    state = reloaded(model.state_dict(), map_location="cpu")
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert state["0.weight"].data_ptr() == state["7.weight"].data_ptr()
    assert handle.stats.misses == (0 if budget == TIGHT else 1)  # saving fetched nothing
    whole = reloaded(model, weights_only=False)
    assert type(whole[0].weight) is nn.Parameter and whole[0].weight is whole[7].weight
    assert_same(whole(rows(device)), plain(rows(device)))


@both_paths
def test_a_write_to_the_state_dict_reaches_the_model(device, budget):
    model, plain, _ = pair(device, budget)
    for each in (model, plain):
        for value in each.state_dict().values():
            value.mul_(0.5)
    assert_same(model(rows(device)), plain(rows(device)))


def test_a_deep_copy_shares_the_budget_and_can_get_its_own(device):
    model, plain, handle = pair(device)
    twin = copy.deepcopy(model)
    loss(twin, device).backward()
    assert handle.stats.peak_resident_bytes <= TIGHT
    handle.remove()
    offload(twin, device, TIGHT).remove()
    assert {type(param) for param in twin.parameters()} == {nn.Parameter}
    assert_same_weights(twin, plain)


def test_threads_share_one_model(device):
    model, plain, _ = pair(device, 2 * WEIGHT)
    x = rows(device)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda _: model(x), range(9)))
    assert_same(outputs, [plain(x)] * 9)


class Scaled(InferenceParameter):
    def dequantize_rows(self):
        return self.float() * self.scale


class Quantized(nn.Module):
    def __init__(self, seed, as_buffer):
        super().__init__()
        torch.manual_seed(seed)
        core = torch.randint(-8, 8, (WIDTH, WIDTH), dtype=torch.int8)
        weight = Scaled.initialize(core, scale=torch.rand(WIDTH, 1) / 8)
        self.weight = nn.Buffer(weight) if as_buffer else nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return x @ self.weight.dequantize_rows()


@pytest.mark.parametrize("as_buffer", [False, True])
@pytest.mark.parametrize("budget", [WEIGHT // 2, ROOMY], ids=["general", "fast"])
def test_aux_tensors_travel_with_their_core(device, budget, as_buffer):
    def build(seed):
        return nn.Sequential(*(Quantized(seed + i, as_buffer) for i in range(4)))

    x = rows(device)
    model, plain, handle = pair(device, budget, build(0), chunk_size=16)
    weight = model[0].weight
    assert isinstance(weight, Scaled) and weight.aux_attrs["scale"].device == device
    assert_same(model(x), plain(x))
    assert handle.stats.misses == 4  # one chunk holds a core and its scale

    assert type(weight.clone()) is Scaled
    assert_same(weight.clone().scale, plain[0].weight.scale)
    assert_same(copy.deepcopy(model)(x), plain(x))
    other = build(10)
    with torch.serialization.safe_globals([Scaled]):
        other.load_state_dict(reloaded(model.state_dict()))
    assert_same(other(x.cpu()), plain(x))

    model.load_state_dict(build(20).state_dict())
    assert_same(model(x), build(20)(x.cpu()))
    handle.remove()
    assert type(model[0].weight) is Scaled and type(model[0].weight.scale) is torch.Tensor
    assert_same(model(x.cpu()), build(20)(x.cpu()))
