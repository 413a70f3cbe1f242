"""Weights that stay in their safetensors files."""

import json
import sys
from pathlib import Path

import pytest
import torch
from engine_models import ROOMY, TIGHT, WEIGHT, assert_same, assert_same_weights, rows, stack, step
from safetensors.torch import save_file
from torch import nn

from tensorlaws_impl import offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")
INDEX = "model.safetensors.index.json"


def on_meta(build=stack):
    with torch.device("meta"):
        return build()


@pytest.fixture
def folder(tmp_path):
    """Two shards and their index."""
    shards = {name: f"part-{int(name[0]) % 2}.safetensors" for name in stack().state_dict()}
    for shard in set(shards.values()):
        save_file(
            {k: v for k, v in stack().state_dict().items() if shards[k] == shard}, tmp_path / shard
        )
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shards}))
    return tmp_path


@pytest.mark.parametrize("budget", [TIGHT, ROOMY])
def test_only_a_weight_that_changes_moves_to_the_host(device, folder, budget):
    files = {file: file.read_bytes() for file in folder.iterdir()}
    model, plain = on_meta(), stack().to(device)
    for each in (model, plain):
        each[:6].requires_grad_(False)
    handle = offload(model, device, budget, WEIGHT, rows(device), weights=str(folder))
    optimizer = handle.optimizer(torch.optim.Adagrad, lr=0.1)
    assert_same(model(rows(device)), plain(rows(device)))
    assert_same_weights(model, plain)
    torch.save(model.state_dict(), folder / "copy.pt")
    assert handle.stats.host_bytes == 0

    (
        step(model, optimizer, device),
        step(plain, torch.optim.Adagrad(plain.parameters(), lr=0.1), device),
    )
    for each in (model, plain):
        each[0].weight.mul_(2), each[1].weight[3].zero_()
    assert_same(model(rows(device)), plain(rows(device)))
    assert handle.stats.host_bytes <= 6 * WEIGHT  # four weights and two gradients
    handle.remove()
    assert_same_weights(model, plain)
    assert all(file.read_bytes() == content for file, content in files.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_a_model_as_transformers_saves_it(device, tmp_path, dtype, shard_size, monkeypatch):
    transformers = pytest.importorskip("transformers")
    # Or saving would import every training framework that is installed.
    monkeypatch.setattr("transformers.modeling_utils.unwrap_model", lambda model: model)
    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    plain = transformers.GPT2LMHeadModel(config).to(dtype).eval()
    plain.save_pretrained(tmp_path, max_shard_size=shard_size)
    model = on_meta(lambda: transformers.GPT2LMHeadModel(config)).eval()
    handle = offload(model, device, "40KiB", weights=tmp_path)
    tokens = torch.tensor([[1, 5, 9]], device=device)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(model(tokens).logits, plain.to(device, torch.float32)(tokens).logits)
    assert handle.stats.host_bytes == 0


def test_buffers_layouts_and_tensors_that_have_values(device, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
            memory_format=torch.channels_last
        )

    plain, x = build(), torch.randn(2, 2, 3, 3)
    plain(x)
    save_file({k: v.contiguous() for k, v in plain.state_dict().items()}, tmp_path / "any name")
    model = on_meta(build)
    model[1].running_mean = torch.zeros(3)  # the file's values win
    for each in (model, plain):
        each.adapter = nn.Parameter(torch.ones(3))
    offload(model, device, TIGHT, weights=tmp_path / "any name")
    assert_same(model(x.to(device)), plain(x))
    assert_same_weights(model, plain)


def test_quantized_weights_under_their_inner_names(device, tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model, plain = on_meta(), stack()
    for each in (model, plain):
        quantization.quantize_(each, quantization.Int8WeightOnlyConfig())
    inner = {
        f"{n}.{k}": getattr(p, k)
        for n, p in plain.named_parameters()
        for k in p.__tensor_flatten__()[0]
    }
    save_file(inner, tmp_path / "model.safetensors")
    handle = offload(model, device, WEIGHT, weights=tmp_path)
    assert_same(model(rows(device)), plain(rows("cpu")))
    assert handle.stats.host_bytes == 0


def rewrite(folder, **changes):
    (folder / INDEX).unlink()
    state = {**stack().state_dict(), **{f"{k[1:]}.weight": v for k, v in changes.items()}}
    save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")


def cut(file, length):
    file.write_bytes(file.read_bytes()[:length])


FAULTS = {
    "part-1.safetensors is missing": lambda f: (f / "part-1.safetensors").unlink(),
    "part-0.safetensors is cut short": lambda f: cut(f / "part-0.safetensors", -1),
    "part-1.safetensors is cut short": lambda f: cut(f / "part-1.safetensors", 0),
    "index.json is not an index": lambda f: cut(f / INDEX, 20),
    "part-1.safetensors lacks 1.weight": lambda f: save_file({}, f / "part-1.safetensors"),
    "and no model.safetensors.index.json": lambda f: (f / INDEX).unlink(),
    "has no .safetensors file": lambda f: [file.unlink() for file in f.iterdir()],
    "no values for 3.weight": lambda f: rewrite(f, _3=None),
    "nothing named 8.weight": lambda f: rewrite(f, _8=torch.ones(1)),
    r"7.weight has the shape \(16, 2\)": lambda f: rewrite(f, _7=torch.ones(16, 2)),
    "7.weight is torch.int8": lambda f: rewrite(f, _7=torch.ones(16, 16, dtype=torch.int8)),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_and_the_model_left_alone(device, folder, words):
    model = on_meta()
    FAULTS[words](folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        offload(model, device, TIGHT, weights=folder)
    assert all(type(param) is nn.Parameter and param.is_meta for param in model.parameters())


@pytest.mark.lanes("cpu")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_process_grows_by_the_budget_and_little_more(tmp_path, dtype):
    def own_memory():
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("RssAnon")).split()[1])

    layer, depth = 1024 * 1024 * 4, 32
    eye = torch.eye(1024, dtype=dtype)
    save_file({f"{i}.weight": eye.clone() for i in range(depth)}, tmp_path / "model.safetensors")
    model = on_meta(
        lambda: nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(depth)))
    )
    before = own_memory()
    offload(model, "cpu", 4 * layer, weights=tmp_path)
    with torch.no_grad():
        assert all(model(torch.ones(1024)).eq(1).all() for _ in range(2))
    assert own_memory() - before <= (4 + depth / 10) * layer
