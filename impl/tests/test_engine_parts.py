"""An op on a part of a weight fetches that part, and a table may be larger than the budget."""

import pytest
import torch
import torch.nn.functional as F
from engine_models import (
    DeviceMemory,
    assert_same,
    assert_same_weights,
    fetched_by,
    gradients,
    pair,
)
from torch import nn

from tensorlaws_impl import offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")

ROWS, WIDTH = 64, 16
TABLE, ROW = ROWS * WIDTH * 4, WIDTH * 4
any_room = pytest.mark.parametrize("budget", [TABLE // 2, 2 * TABLE], ids=["never_fits", "fits"])


def tables(device, budget):
    torch.manual_seed(0)
    return pair(device, budget, nn.ParameterList(torch.randn(ROWS, WIDTH) for _ in range(3)))


def index(p, *values):
    return torch.tensor(values, device=p.device)


USES = {
    "row": (1, lambda p: p[3] * 2),
    "rows": (4, lambda p: p[4:8].T @ p[4:8]),
    "every_other": (4, lambda p: p[8:16:2].sum(0)),
    "column": (4, lambda p: p[:, 5] + 1),
    "block": (1, lambda p: p.T[2:6, 30:34].exp()),
    "expanded": (1, lambda p: p[7].expand(100, WIDTH).sum(0)),
    "expanded_column": (4, lambda p: p[:, 5:6].expand(ROWS, 100).sum(1)),
    "embedding": (2, lambda p: F.embedding(index(p, [5, 9, 5], [9, 9, 5]), p)),
    "padded_embedding": (2, lambda p: F.embedding(index(p, 5, 9), p, padding_idx=9)),
    "index": (2, lambda p: p[index(p, -1, 3, 63)]),
    "index_by_list": (2, lambda p: p[[1, 4], [2, 3]]),
    "index_select": (2, lambda p: p.index_select(0, index(p, 8, 2).int())),
    "bag": (3, lambda p: F.embedding_bag(index(p, [5, 9], [7, 9]), p, padding_idx=7)),
}


@any_room
@pytest.mark.parametrize("name", USES)
def test_a_part_fetches_at_most_twice_its_bytes(device, budget, name):
    (used, use), (model, plain, handle) = USES[name], tables(device, budget)
    assert (
        0 < fetched_by(handle, lambda: assert_same(use(model[1]), use(plain[1]))) <= 2 * used * ROW
    )
    for each in (model, plain):
        use(each[1]).square().sum().backward()
    assert_same(gradients(model), gradients(plain))
    assert handle.stats.peak_resident_bytes <= budget


@any_room
@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.mul_(2),
        lambda p: p[3].zero_(),
        lambda p: p[2:4].copy_(p[8:10]),
        lambda p: p.__setitem__(index(p, 3), 1.0),
        lambda p: p.index_fill_(0, index(p, 3), 1.0),
        lambda p: F.embedding(index(p, 3), p, max_norm=0.5),
    ],
)
def test_a_part_is_kept_until_its_weight_changes(device, budget, write):
    model, plain, handle = tables(device, budget)
    model[1][3].sum()
    assert fetched_by(handle, lambda: model[1][3].sum()) == 0
    with torch.no_grad():
        write(model[1]), write(plain[1])
    assert_same(model[1][3].clone(), plain[1][3])
    model[0][:8].sum(), model[2][:20].sum()
    assert_same(model[1][3].clone(), plain[1][3])
    assert_same_weights(model, plain)


@any_room
def test_autocast_fetches_only_the_part_that_it_casts(device, budget):
    model, plain, handle = tables(device, budget)
    for each in (model, plain):
        with torch.autocast(device.type, torch.bfloat16):
            value = (each[0][4:8] @ each[1][:2].T).sum()
        value.backward(inputs=[each[0]])
        assert each is plain or handle.stats.bytes_fetched <= 2 * 6 * ROW
    assert_same(gradients(model), gradients(plain))


@any_room
def test_a_bad_index_raises(device, budget):
    model, _, _ = tables(device, budget)
    for bad in (-1, ROWS):
        with pytest.raises(IndexError, match="out of range"):
            F.embedding(index(model[0], 0, bad), model[0])


@pytest.mark.parametrize("sparse", [False, True])
def test_an_embedding_larger_than_the_budget_trains(device, sparse):
    if sparse and device.type == "sim":
        pytest.skip("sim has no sparse tensors")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1024, WIDTH, sparse=sparse), nn.Linear(WIDTH, 4))
    model, plain, handle = pair(device, TABLE, model)
    optimizers = (
        handle.optimizer(torch.optim.SGD, lr=0.1),
        torch.optim.SGD(plain.parameters(), lr=0.1),
    )
    for tokens in torch.randint(1024, (3, 2, 100)).to(device):
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            for half in tokens:
                each(half).square().sum().backward()
            if not sparse:
                nn.utils.clip_grad_norm_(each.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)
    assert handle.stats.peak_resident_bytes <= TABLE
    with pytest.raises(torch.OutOfMemoryError, match="needs 65536 bytes"):
        model[0].weight @ torch.ones(WIDTH, device=device)


@pytest.mark.lanes("sim", "cuda")
def test_the_gradient_of_a_large_embedding_is_never_whole_on_the_device(device):
    memory, model = DeviceMemory(device), nn.Embedding(4096, WIDTH)
    offload(model, device, TABLE)
    for _ in range(2):
        model(index(model.weight, 1, 2, 1)).sum().backward()
    assert memory.peak() <= 2 * TABLE
    assert model.weight.grad.cpu()[:4, 0].tolist() == [0, 4, 2, 0]


@pytest.mark.parametrize("way", ["eager", "batched_mm", "grouped_mm"])
def test_decoding_with_2_of_32_experts(device, way):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=32,
        num_experts_per_tok=2,
        experts_implementation=way,
    )
    model = transformers.MixtralForCausalLM(config).eval()
    size = sum(p.nbytes for p in model.parameters())
    model, plain, handle = pair(device, size // 4, model)
    with torch.no_grad():
        for token in torch.arange(4, device=device).view(4, 1, 1):
            before = handle.stats.bytes_fetched
            assert_same(model(token).logits, plain(token).logits)
            assert handle.stats.bytes_fetched - before <= 0.1 * size
