"""Two gloo ranks. Both get the same rows, so a plain model in each is the oracle."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from engine_models import (
    TIGHT,
    WEIGHT,
    assert_same,
    assert_same_weights,
    fetched_by,
    gradients,
    loss,
    pair,
    rows,
    small_model,
    stack,
    step,
)
from safetensors.torch import save_file
from test_engine_mixed_precision import ByHand, assert_equal, weights
from test_engine_old_files import from_two_ranks, plain_resumed
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tensorlaws_impl import offload


def sharded(model=None, budget=TIGHT):
    return pair("cpu", budget, model, group=dist.group.WORLD)


def masters_are_saved_whole_and_restored(folder):
    options = {"lr": 1e-4, "master_dtype": torch.float32}
    model, plain, handle = sharded(stack(bias=True).bfloat16())
    ours, theirs = (
        handle.optimizer(torch.optim.AdamW, **options),
        ByHand(plain, torch.optim.AdamW, lr=1e-4),
    )
    for _ in range(2):
        step(model, ours, "cpu"), step(plain, theirs, "cpu")
    saved = model.state_dict(), ours.state_dict()
    assert_same([each["master"] for each in saved[1]["state"].values()], theirs.masters)
    model, _, handle = sharded(stack(bias=True).bfloat16())
    ours = handle.optimizer(torch.optim.AdamW, **options)
    model.load_state_dict(saved[0]), ours.load_state_dict(saved[1])
    step(model, ours, "cpu"), step(plain, theirs, "cpu")
    assert_equal(weights(model), weights(plain))
    assert_same([each["master"] for each in ours.state_dict()["state"].values()], theirs.masters)


def wider_gradients_are_averaged(folder):
    model, plain, handle = sharded(stack().bfloat16())
    for each, scale in ((model, dist.get_rank() + 1), (plain, 1), (plain, 2)):
        for param in each.parameters():
            param.grad_dtype = torch.float32
        (loss(each, "cpu") * scale).backward()
    assert_same(gradients(model), [grad / 2 for grad in gradients(plain)])
    handle.optimizer(torch.optim.SGD, master_dtype=torch.float32).step()


def clipping_gathers_nothing(folder):
    model, plain, handle = sharded(stack(bias=True))
    norms = []
    for each in (model, plain):
        loss(each, "cpu").backward()

        def clip(each=each):
            norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
            norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.01, "inf", foreach=True))
            nn.utils.clip_grad_value_(each.parameters(), 0.005)

        assert fetched_by(handle, clip) == 0
    assert_same(norms[:2], norms[2:])
    assert_same(gradients(model), gradients(plain))


def a_repeated_step_sends_no_message_just_to_check(folder):
    model, _, handle = sharded(stack(6))
    optimizer = handle.optimizer(torch.optim.SGD)
    for _ in range(5):
        before = dist.group.WORLD._get_sequence_number_for_group()
        fetched = fetched_by(handle, lambda: step(model, optimizer, "cpu"))
    sent = dist.group.WORLD._get_sequence_number_for_group() - before
    # The gathers, the averages and the end of backward.
    assert sent == fetched // WEIGHT + 6 + 1, (sent, fetched // WEIGHT)
    assert_same(*(model(rows("cpu")) for _ in "ab"))  # not what the history predicts


def two_models_of_one_shape_are_told_apart(folder):
    models = [sharded()[0] for _ in range(2)]
    with pytest.raises(RuntimeError, match="diverged"):
        models[dist.get_rank()](rows("cpu"))


def weights_come_from_a_file(folder):
    save_file(stack().state_dict(), file := folder / f"{dist.get_rank()}.safetensors")
    with torch.device("meta"):
        model = stack()
    handle = offload(model, "cpu", TIGHT, group=dist.group.WORLD, weights=file)
    assert_same_weights(model, stack())
    assert handle.stats.host_bytes == 4 * WEIGHT


def wrappers_are_sharded(folder):
    model = stack().requires_grad_(False)
    model[3].weight = nn.Parameter(TwoTensor(model[3].weight + 0, model[4].weight + 0), False)
    model, plain, _ = sharded(model)
    assert_same(model(rows("cpu")).b, plain(rows("cpu")).b)
    assert_same(copy.deepcopy(model.state_dict())["3.weight"].b, plain[4].weight)


def new_parameters_are_sharded(folder):
    model, plain, handle = sharded()
    model.load_state_dict(stack().state_dict(), assign=True)
    assert_same_weights(model, plain)
    assert handle.stats.host_bytes == 4 * WEIGHT


def an_old_checkpoint_loads(folder):
    model, _, handle = sharded(small_model(), 1024)
    optimizer = handle.optimizer(torch.optim.AdamW)
    from_two_ranks(model, optimizer)
    step(model, optimizer, "cpu")
    assert_same_weights(model, plain_resumed(from_two_ranks, "cpu", steps=1))


CHECKS = [
    masters_are_saved_whole_and_restored,
    wider_gradients_are_averaged,
    clipping_gathers_nothing,
    a_repeated_step_sends_no_message_just_to_check,
    two_models_of_one_shape_are_told_apart,
    weights_come_from_a_file,
    wrappers_are_sharded,
    new_parameters_are_sharded,
    an_old_checkpoint_loads,
]


def run_rank(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    for check in CHECKS:
        check(folder)
    dist.destroy_process_group()


def test_on_two_ranks(tmp_path, monkeypatch):
    """One test for all checks, since starting the ranks takes longer than they do."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
