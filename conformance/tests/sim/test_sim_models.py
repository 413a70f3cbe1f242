"""Unmodified models, autograd and optimizers give the CPU's numbers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from tensorlaws._private import torch_name
from tensorlaws.sim import RaceError

pytestmark = pytest.mark.lanes("sim")


class Calling(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2))


def first(layer, x):
    return layer(x)[0]


def packed(layer, x):
    return layer(pack_padded_sequence(x, [2, 3, 1, 3], enforce_sorted=False))[0].data


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def convolutions():
    return nn.Sequential(
        nn.Unflatten(2, (2, 4)),
        nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2),
    )


class Experts(nn.Module):
    """Routes as transformers' mixtures of experts do, with integer counts off the CPU."""

    def __init__(self):
        super().__init__()
        self.router, self.weights = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores, experts = self.router(tokens).max(1)
        experts, order = experts.sort(stable=True)
        counts = torch.histc(experts.float() if x.is_cpu else experts.int(), 4, 0, 3)
        ends = counts.cumsum(0, dtype=torch.int32)
        return (
            nn.functional.grouped_mm(tokens[order], self.weights, offs=ends) * scores[order, None]
        )


MODELS = {
    "experts": Experts,
    "mlp": mlp,
    "conv1d": lambda: nn.Conv1d(4, 2, 3),
    "conv2d": convolutions,
    "channels_last": lambda: convolutions().to(memory_format=torch.channels_last),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(2, (2, 2, 2)), nn.Conv3d(4, 2, 2)),
    "rnn": lambda: Calling(nn.RNN(8, 4, 2), first),
    "lstm": lambda: Calling(nn.LSTM(8, 4, 2, bidirectional=True, proj_size=2), first),
    "gru": lambda: Calling(nn.GRU(8, 4, 2, bias=False), first),
    "packed_gru": lambda: Calling(nn.GRU(8, 4), packed),
    "lstm_cell": lambda: Calling(nn.LSTMCell(8, 4), lambda cell, x: cell(x[0])[1]),
    "attention": lambda: Calling(nn.MultiheadAttention(8, 2), lambda m, x: m(x, x, x)[0]),
    "encoder": encoder,
    "embedding": lambda: Calling(nn.Embedding(8, 2), lambda m, x: m(x.argmax(2))),
    "bag": lambda: Calling(nn.EmbeddingBag(8, 2), lambda m, x: m(x.argmax(2))),
}

OPTIMIZERS = {
    "sgd": lambda ps: torch.optim.SGD(ps, 0.01, momentum=0.9),
    "adamw": torch.optim.AdamW,
    "adamw_loop": lambda ps: torch.optim.AdamW(ps, foreach=False),
    "adamw_fused": lambda ps: torch.optim.AdamW(ps, fused=True),
    "adafactor": torch.optim.Adafactor,
    "rmsprop": torch.optim.RMSprop,
}


def train(model, device, make_optimizer=OPTIMIZERS["sgd"]):
    model = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(model.parameters())
    x = torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(0)).to(device)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    with torch.inference_mode():
        return model.eval()(x), model.state_dict()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", MODELS)
def test_model(device, name):
    model = MODELS[name]()
    actual = train(model, device)
    assert actual[0].device == device
    torch.testing.assert_close(actual, train(model, "cpu"), check_device=False)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(device, name):
    model = mlp()
    actual, expected = (train(model, place, OPTIMIZERS[name]) for place in (device, "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False)


def test_encoder_with_padding_in_inference(device):
    model, x = encoder().eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = model.to(device)(x.to(device), src_key_padding_mask=padding.to(device))
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_transformers_model_trains_and_generates(device, family):
    transformers = pytest.importorskip("transformers")

    config = getattr(transformers, f"{family}Config")(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    original = getattr(transformers, f"{family}ForCausalLM")(config)
    tokens = torch.randint(3, 32, (2, 5))

    def run(place):
        model, ids = copy.deepcopy(original).to(place), tokens.to(place)
        model(ids, labels=ids).loss.backward()
        text = model.generate(ids, max_new_tokens=4, do_sample=False)
        return text, [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(run(device), run("cpu"), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_cudas_policies(device, dtype):
    layer, x = nn.Linear(8, 8, device=device), torch.randn(2, 8, device=device)
    with torch.autocast("sim", dtype):
        y = layer(x)
        assert (y.dtype, y.relu().dtype, y.sum(dtype=dtype).dtype) == (dtype,) * 3
        assert {y.softmax(1).dtype, y.exp().dtype, torch.addcmul(y, x, y).dtype} == {torch.float32}
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32
        assert (x.double() @ x.double().T).dtype == torch.float64
    expected = nn.functional.linear(*(t.to("cpu", dtype) for t in (x, layer.weight, layer.bias)))
    torch.testing.assert_close(y.cpu(), expected)
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("name", ["conv2d", "lstm", "gru", "encoder"])
def test_models_run_under_autocast(device, name):
    model, x = MODELS[name]().to(device), torch.randn(3, 4, 8, device=device)
    with torch.autocast("sim"):
        actual = model(x)
    actual.sum().backward()
    torch.testing.assert_close(actual.float(), model(x), atol=0.01, rtol=0.01)


def test_grad_scaler_skips_a_step_that_overflows(device):
    weight = nn.Parameter(torch.ones(1, device=device))
    optimizer, scaler = torch.optim.SGD([weight], 1), torch.amp.GradScaler("sim", init_scale=4)
    for factor in (float("inf"), 0.25):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.75, 2)


def offloading_activations(model, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="sim"):
        return model(x)


@pytest.mark.parametrize(
    "saving",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        offloading_activations,
    ],
    ids=["reentrant", "non_reentrant", "save_on_cpu"],
)
def test_saving_memory_keeps_dropout_and_autocast(device, saving):
    model = nn.Sequential(nn.Dropout(), mlp()).to(device)
    x = torch.randn(4, 8, device=device, requires_grad=True)
    gradients = []
    for forward in (saving, lambda model, x: model(x)):
        torch.manual_seed(1)
        with torch.autocast("sim"):
            y = forward(model, x)
        y.sum().backward()
        gradients.append([tensor.grad for tensor in (x, *model.parameters())])
        x.grad = model.zero_grad()
    torch.testing.assert_close(*gradients)


def test_higher_order_and_functional_transforms(device):
    x = torch.randn(3)
    hessian = torch.func.hessian(lambda t: t.sin().prod())
    torch.testing.assert_close(hessian(x.to(device)).cpu(), hessian(x))
    assert torch.autograd.gradgradcheck(torch.sin, x.to(device, torch.float64).requires_grad_())


def test_an_error_in_backward_reaches_the_caller(device):
    x = torch.ones(2, device=device, requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        y.sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_compile(device):
    model, x = mlp().to(device), torch.randn(2, 8, device=device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    results = [torch.autograd.grad(m(x).sum(), list(model.parameters())) for m in (compiled, model)]
    torch.testing.assert_close(*results)


@pytest.fixture
def train_with_fsdp2(device):
    """Torch's own engine orders five streams. Its collectives here are fakes that move nothing."""
    from torch import distributed as dist
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    store = torch_name("torch.testing._internal.distributed.fake_pg:FakeStore")()
    dist.init_process_group("cpu:fake,sim:fake", rank=0, world_size=2, store=store)

    def steps():
        model, mesh = mlp(), dist.device_mesh.init_device_mesh("sim", (2,))
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh, offload_policy=CPUOffloadPolicy())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(torch.ones(2, 8, device=device)).sum().backward()
            optimizer.step()
        return [state["step"].item() for state in optimizer.state.values()]

    yield steps
    torch.sim.synchronize()
    dist.destroy_process_group()


def test_fsdp2_raises_no_false_alarm(train_with_fsdp2):
    assert train_with_fsdp2() == [2] * 6


def test_fsdp2_without_its_waits_races(train_with_fsdp2, monkeypatch):
    monkeypatch.setattr(torch.sim.Stream, "wait_event", lambda stream, event: None)
    with pytest.raises(RaceError):
        train_with_fsdp2()
