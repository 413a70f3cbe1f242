"""An offloaded model under torch.compile. The law offload.compile_whole covers the plain cases."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from engine_models import (
    ROOMY,
    TIGHT,
    WIDTH,
    DeviceMemory,
    assert_same,
    assert_same_weights,
    fetched_by,
    gradients,
    loss,
    pair,
    rows,
    stack,
)
from safetensors.torch import save_file
from test_engine_wrappers import QUANTIZERS, quantized
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorlaws._kinds.offload.models import Layer
from tensorlaws_impl import offload

pytestmark = [
    pytest.mark.lanes("cpu", "sim", "cuda"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def new_compiler():
    torch.compiler.reset()


def whole(model, backend="aot_eager", **options):
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def infer(model, device):
    with torch.no_grad():
        return model(rows(device))


def trains_alike(model, device, backend="aot_eager", budget=TIGHT, **options):
    model, plain, handle = pair(device, budget, model)
    for each in (whole(model, backend, **options), plain):
        for _ in range(2):
            torch.manual_seed(0)
            loss(each, device).backward()
    assert_same(gradients(model), gradients(plain))
    assert_same_weights(model, plain)
    assert handle.stats.peak_resident_bytes <= budget
    assert handle.stats.outside_bytes == 0


def using(function):
    return Layer(function, p=nn.Parameter(torch.randn(WIDTH, WIDTH) / 4))


def _clamps_its_weight(self, x):
    with torch.no_grad():
        self.p.clamp_(-0.2, 0.2)
    return x @ self.p


def _tokens(x):
    return torch.tensor([[0, 3], [3, 7]], device=x.device)


def _embedding(count, **options):
    table = nn.Embedding(count, WIDTH, **options)
    return Layer(lambda self, x: x + self.table(_tokens(x)).sum(1), table=table)


LAYERS = {
    "statistics": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH, eps=1.0), nn.LayerNorm(WIDTH)),
    "several_results": lambda: nn.Sequential(
        nn.Unflatten(1, (4, 4)), nn.Conv1d(4, 4, 3, padding=1), nn.Flatten()
    ),
    "parts": lambda: using(lambda self, x: x * self.p[2] + x @ self.p.chunk(2)[0].repeat(2, 1)),
    "cast": lambda: using(lambda self, x: (x.float() @ (self.p.float() / 2)).to(x.dtype)),
    "written": lambda: using(_clamps_its_weight),
    "renormed": lambda: _embedding(8, max_norm=1.0),
    "larger_than_the_budget": lambda: _embedding(256, padding_idx=0),
    "checkpoint": lambda: Layer(
        lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=stack(2)
    ),
}


def all_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(make() for make in LAYERS.values())).double()


def test_layers_of_each_kind_train_alike(device):
    trains_alike(all_layers(), device, budget=2 * TIGHT)


@pytest.mark.sweep
@pytest.mark.lanes("cpu", "cuda")
@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_of_each_kind_train_alike_with_inductor(device, dynamic):
    trains_alike(all_layers(), device, "inductor", 2 * TIGHT, dynamic=dynamic)


@pytest.mark.parametrize(("backend", "budget"), [("eager", TIGHT), ("aot_eager", ROOMY)])
def test_another_backend_or_a_model_that_fits(device, backend, budget):
    trains_alike(stack(6), device, backend, budget)


def test_two_draws_from_one_weight_differ(device):
    layer = using(lambda self, x: x @ (F.dropout(self.p) - F.dropout(self.p)))
    trains_alike(layer, device)


def test_results_that_are_made_of_weights_alone(device):
    def program(model):
        weight = model[0].weight.detach()
        doubled = weight * 2
        return weight.T[1], doubled, doubled[0], weight.double()

    model, plain, _ = pair(device)
    with torch.no_grad():
        got, want = whole(program)(model), program(plain)
        for view, _, row, _ in (got, want):
            view.zero_(), row.add_(1)
    assert_same([each.clone() for each in got], list(want))
    assert_same_weights(model, plain)


def test_a_new_batch_size_compiles_once_more_and_no_more(device):
    model, plain, _ = pair(device, model=stack(5))
    compiled = whole(model)
    for size in (2, 3, 4, 5):
        x = torch.randn(size, WIDTH).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if size > 3 else "default"):
            assert_same(compiled(x), plain(x))


def test_one_compiled_model_is_offloaded_and_given_back(device):
    model = stack(5).to(device)
    plain, compiled = copy.deepcopy(model), whole(model)
    for _ in range(2):
        assert_same(infer(compiled, device), infer(plain, device))
        handle = offload(model, device, TIGHT)
        assert_same(infer(compiled, device), infer(plain, device))
        handle.remove()


def test_gradients_reach_hooks_and_autograd_grad(device):
    def program(model, call):
        model[1].weight.register_hook(lambda grad: grad * 3)
        model[2].weight.grad = given = torch.ones(WIDTH, WIDTH, device=device)
        apart = torch.autograd.grad(loss(call, device), list(model.parameters()))
        (loss(call, device) + 2 * loss(call, device)).backward()
        return [each.cpu().clone() for each in (*apart, given)], gradients(model)

    model, plain, _ = pair(device, model=stack(5))
    assert_same(program(model, whole(model)), program(plain, plain))


def test_a_weight_that_changes_before_backward_raises(device):
    model, _, _ = pair(device, model=stack(3))
    result = loss(whole(model), device)
    model[2].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_compiled_step_of_an_ordinary_optimizer(device):
    model, plain, _ = pair(device, model=stack(5))
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9, foreach=True)
        step = torch.compile(optimizer.step, backend="aot_eager", disable=each is plain)
        for _ in range(2):
            loss(each, device).backward()
            step()
    assert_same_weights(model, plain)


def test_an_op_that_stays_in_the_graph_gets_copies_but_no_more_than_the_budget(device):
    model, plain, _ = pair(device)
    either = whole(lambda x: torch.cond(x.sum() > 9, model[0], model[1], (x,)))
    assert_same(infer(either, device), infer(plain[1], device))
    with pytest.raises(RuntimeError, match=r"cond needs 8192 bytes .* the budget is 4096"):
        infer(whole(lambda x: torch.cond(x.sum() > 0, model, torch.sin, (x,))), device)


def test_weights_stay_in_their_file(device, tmp_path):
    plain = stack(5, bias=True)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    model = stack(5, bias=True).to("meta")
    handle = offload(model, device, TIGHT, weights=tmp_path / "model.safetensors")
    assert_same(infer(whole(model), device), infer(plain.to(device), device))
    assert handle.stats.host_bytes == 0


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.sampled(2)
def test_quantized_weights(device, name):
    model, plain = quantized(name)[:3], quantized(name)[:3].to(device)
    handle = offload(model, device, 2 * 128 * 128)
    x = torch.randn(2, 128).to(device)
    with torch.no_grad():
        assert_same(whole(model)(x), plain(x))
    assert handle.stats.peak_resident_bytes <= 2 * 128 * 128


def test_a_compiled_pass_fetches_no_more_than_an_eager_one(device):
    def traffic(call):
        model, _, handle = pair(device, model=stack(12))
        called = call(model)
        return [fetched_by(handle, lambda: infer(called, device)) for _ in range(12)]

    assert traffic(whole) == traffic(lambda model: model)


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_autocast_and_wider_gradients_keep_the_budget(device, dtype):
    weight, memory = 128 * 128 * 4, DeviceMemory(device)
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(16)))
    for param in model.parameters() if dtype else ():
        param.grad_dtype = dtype
    offload(model, device, 5 * weight)
    compiled = whole(model)
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype is None):
            result = compiled(torch.ones(1, 128, device=device))
        result.float().sum().backward()
    assert memory.peak() <= 10 * weight


@pytest.mark.lanes("cpu")
@pytest.mark.sweep
def test_the_compiler_is_imported_only_by_its_user_and_may_come_later():
    program = """if True:
        import sys, torch, tensorlaws_impl
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        tensorlaws_impl.offload(model, "cpu", 512)
        want = model(torch.ones(8))
        assert "torch._dynamo" not in sys.modules
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(8)).allclose(want)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
