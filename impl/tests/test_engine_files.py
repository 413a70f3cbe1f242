"""Weights that stay in their safetensors files."""

import json
import os
import shutil
import sys

import pytest
import torch
from engine_models import (
    ROOMY,
    TIGHT,
    WEIGHT,
    DeviceMemory,
    assert_same,
    assert_same_weights,
    rows,
    stack,
    step,
)
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tensorlaws._kinds.offload.weight_files import process_bytes
from tensorlaws_impl import BufferStore, offload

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


def fifo(file):
    file.unlink()
    os.mkfifo(file)


def header(folder, text):
    (folder / "part-0.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode())


FAULTS = {
    "index.json has 8589934592 bytes": lambda f: os.truncate(f / INDEX, 8 * 2**30),
    "index.json is not a regular file": lambda f: fifo(f / INDEX),
    "part-0.safetensors is not a regular file": lambda f: fifo(f / "part-0.safetensors"),
    "outside its folder": lambda f: (f / INDEX).write_text('{"weight_map": {"x": "../x"}}'),
    "Git LFS pointer": lambda f: (f / "part-0.safetensors").write_text("version https://git-lfs"),
    "part-0.safetensors .* recursion": lambda f: header(f, "[" * 10**6),
    "x has the unknown dtype F3": lambda f: header(f, '{"x": {"dtype": "F3", "data_offsets": []}}'),
    "goes on after its last": lambda f: os.truncate(f / "part-0.safetensors", 2**20),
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
    layer, depth = 1024 * 1024 * 4, 32
    eye = torch.eye(1024, dtype=dtype)
    save_file({f"{i}.weight": eye.clone() for i in range(depth)}, tmp_path / "model.safetensors")
    model = on_meta(
        lambda: nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(depth)))
    )
    before = process_bytes("RssAnon")
    offload(model, "cpu", 4 * layer, weights=tmp_path)
    with torch.no_grad():
        assert all(model(torch.ones(1024)).eq(1).all() for _ in range(2))
    assert process_bytes("RssAnon") - before <= (4 + depth / 10) * layer


@pytest.mark.lanes("cpu")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_freed_buffer_goes_back_to_the_system():
    """Otherwise chunks of unlike sizes leave holes in the heap, which the process keeps."""
    store, size = BufferStore("cpu", "64MiB"), 4 * 2**20
    torch.empty(4 * size, dtype=torch.uint8)  # from now on, malloc puts such blocks on its heap
    first, last = store.take(size).fill_(1), store.take(size).fill_(1)
    before = process_bytes("RssAnon")
    store.keep_only([last])
    del first
    assert before - process_bytes("RssAnon") > size / 2


def test_random_weights_do_not_stand_in_for_missing_ones(device, folder):
    rewrite(folder, _3=None)
    with pytest.raises(ValueError, match=r"no values for 3\.weight"):
        offload(stack(), device, TIGHT, weights=folder)


def test_both_names_of_a_tied_pair(device, folder):
    def tied():
        model = stack()
        model[5].weight = model[2].weight
        return model

    with pytest.raises(ValueError, match=r"2\.weight and 5\.weight are one tensor"):
        offload(on_meta(tied), device, TIGHT, weights=folder)
    rewrite(folder, _5=stack()[2].weight.detach().double())
    offload(model := on_meta(tied), device, TIGHT, weights=folder)
    assert_same(model(rows(device)), tied()(rows("cpu")))


def test_names_are_those_of_the_state_dict(device, folder):
    model = nn.Sequential(*map(checkpoint_wrapper, on_meta()))
    offload(model, device, TIGHT, weights=folder)
    assert_same(model(rows(device)), stack()(rows("cpu")))


def test_a_checkpoint_with_no_batch_counts(device, tmp_path):
    state = nn.BatchNorm1d(3).state_dict()
    del state["num_batches_tracked"]
    save_file(state, tmp_path / "model.safetensors")
    offload(model := on_meta(lambda: nn.BatchNorm1d(3)), device, TIGHT, weights=tmp_path)
    assert_same_weights(model, nn.BatchNorm1d(3))


def overwrite_and_hide(file, other):
    before = file.stat()
    shutil.copyfile(other, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change", [lambda a, b: shutil.copyfile(b, a), lambda a, _: cut(a, 100), overwrite_and_hide]
)
def test_a_file_that_changes_in_use_raises(device, folder, change):
    offload(model := on_meta(), device, TIGHT, weights=folder)
    model(rows(device))
    change(folder / "part-0.safetensors", folder / "part-1.safetensors")
    uses = (lambda: model(rows(device)), lambda: model(rows(device)), model[0].weight.tolist)
    for use in uses:
        with pytest.raises(RuntimeError, match=r"part-0\.safetensors was changed"):
            use()


def test_a_file_may_be_linked_renamed_or_replaced(device, folder):
    offload(model := on_meta(), device, TIGHT, weights=folder)
    first, second = folder / "part-0.safetensors", folder / "part-1.safetensors"
    steps = (lambda: os.link(first, folder / "link"), lambda: first.chmod(0o400))
    for change in (*steps, lambda: second.replace(first), first.unlink):
        change()
        assert_same(model(rows(device)), stack()(rows("cpu")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parts_of_a_table(device, tmp_path, dtype, monkeypatch):
    monkeypatch.setattr("tensorlaws_impl._engine.backing.stored._BLOCK", 64)
    table = torch.randn(64, 24).to(dtype)
    save_file({"weight": table}, tmp_path / "model.safetensors")
    model = on_meta(lambda: nn.Embedding(64, 24))
    handle = offload(model, device, 4096, weights=tmp_path)
    picks = torch.tensor([63, 0, 7, 7], device=device)
    for part in (
        lambda w: w[3:9],
        lambda w: w[1::3, 2:5].t(),
        lambda w: w[:, 5],
        lambda w: w[picks],
    ):
        assert_same(part(model.weight.detach()) + 0, part(table.to(device, torch.float32)))
    assert handle.stats.host_bytes == 0


def test_a_file_larger_than_memory(device, tmp_path):
    """The file is sparse, so its 256 GiB take no room on the disk either."""
    shape, nbytes = [2**26, 1024], 2**38
    text = json.dumps({"weight": {"dtype": "F32", "shape": shape, "data_offsets": [0, nbytes]}})
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text.encode())
        file.seek(nbytes - 4096, os.SEEK_CUR)
        file.write(torch.arange(1024.0).numpy().tobytes())
    model = on_meta(lambda: nn.Embedding(*shape)).requires_grad_(False)
    offload(model, device, "1MiB", weights=tmp_path)
    (tmp_path / "model.safetensors").unlink()
    picked = model(torch.tensor([2**26 - 1, 5], device=device))
    assert_same(picked, torch.stack([torch.arange(1024.0), torch.zeros(1024)]))


@pytest.mark.lanes("sim", "cuda")
def test_a_cast_takes_no_memory_on_the_device(device, tmp_path):
    save_file({"weight": torch.ones(256, 256).double()}, tmp_path / "model.safetensors")
    model, memory = on_meta(lambda: nn.Linear(256, 256, bias=False)), DeviceMemory(device)
    offload(model, device, "256KiB", weights=tmp_path)
    assert model.weight.detach().sum().item() == 256 * 256
    assert memory.peak() <= 260 * 1024
