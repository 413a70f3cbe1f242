"""Two gloo ranks. Both get the same rows, so a plain model in each is the oracle."""

import copy
import itertools
import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engine_models import (
    ROOMY,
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
from safetensors.torch import load_file, save_file
from test_engine_mixed_precision import ByHand, assert_equal, weights
from test_engine_old_files import from_two_ranks, plain_resumed
from torch import nn
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor

from tensorlaws_impl import InferenceParameter, offload
from tensorlaws_impl._engine.backing.collectives import Ranks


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
    masters = [each["master"] for each in saved[1]["state"].values()]
    assert_same(masters, [each.detach() for each in theirs.masters])
    model, _, handle = sharded(stack(bias=True).bfloat16())
    ours = handle.optimizer(torch.optim.AdamW, **options)
    model.load_state_dict(saved[0]), ours.load_state_dict(saved[1])
    step(model, ours, "cpu"), step(plain, theirs, "cpu")
    assert_equal(weights(model), weights(plain))
    masters = [each["master"] for each in ours.state_dict()["state"].values()]
    assert_same(masters, [each.detach() for each in theirs.masters])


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


def train_on_own_rows(model, plain):
    """Each rank takes one row of the two."""
    for each, x in ((model, rows("cpu")[dist.get_rank()]), (plain, rows("cpu"))):
        each(x).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.5).step()
    assert_same_weights(model, plain)


def a_deep_copy_is_sharded(folder):
    model, plain, _ = sharded(stack(4))
    train_on_own_rows(copy.deepcopy(model), copy.deepcopy(plain))
    assert_same_weights(model, plain)


def with_random_buffer(seed):
    torch.manual_seed(seed)
    layer = nn.Linear(16, 16)
    layer.register_buffer("noise", torch.randn(16))
    return layer


def layers_and_buffers_start_from_the_first_rank(folder):
    model, _, _ = sharded(nn.Sequential(with_random_buffer(dist.get_rank())), 8 * WEIGHT)
    model.append(with_random_buffer(10 + dist.get_rank()))
    train_on_own_rows(model, nn.Sequential(with_random_buffer(0), with_random_buffer(10)))


def random_buffers_that_come_later_start_from_the_first_rank(folder):
    model, plain, _ = sharded(stack(4), ROOMY)
    for each, seed in ((model, dist.get_rank()), (plain, 0)):
        torch.manual_seed(seed)
        prune.random_unstructured(each[0], "weight", 0.5)
        nn.utils.parametrizations.spectral_norm(each[1])
    train_on_own_rows(model, plain)


def layers_that_come_by_other_ways_are_sharded(folder):
    model, plain, _ = sharded(stack(4), ROOMY)
    for each, seed in ((model, dist.get_rank()), (plain, 0)):
        torch.manual_seed(seed)
        each.insert(1, nn.Linear(16, 16))
        each.append(nn.Linear(16, 16, device="meta"))[-1].to_empty(device="cpu")
        torch.manual_seed(0)
        each[-1].reset_parameters()
    train_on_own_rows(model, plain)
    model[0]._parameters["bias"] = nn.Parameter(torch.zeros(16))
    with pytest.raises(RuntimeError, match=r"0\.bias is not sharded"):
        loss(model, "cpu").backward()


def buffers_that_part_warn_once(folder):
    model, _, _ = sharded(stack(2).append(nn.BatchNorm1d(16)), ROOMY)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for factor, count in ((1, 0), (1 + dist.get_rank(), 1), (1 + dist.get_rank(), 1)):
            model(rows("cpu") * factor).sum().backward()
            assert len(caught) == count
    assert "buffers differ, among 2.running_mean" in str(caught[0].message)


def unlike_writes_raise(folder):
    uses = (lambda model: loss(model, "cpu"), nn.Module.state_dict)
    for budget, use in itertools.product((TIGHT, ROOMY), uses):
        model, plain, _ = sharded(stack(4), budget)
        with torch.no_grad():
            model[0].weight.add_(dist.get_rank())
        with pytest.raises(RuntimeError, match=r"wrote different values to 0\.weight"):
            use(model)
        assert_same_weights(model, plain)


def unlike_writes_may_be_mended_before_use(folder):
    model, plain, _ = sharded(stack(4), ROOMY)
    for param in model.parameters():
        param.data.add_(dist.get_rank())
    for param in model.parameters():
        dist.broadcast(param.data, 0)
    train_on_own_rows(model, plain)


def an_optimizers_state_dict_is_loaded_in_place(folder):
    model, plain, handle = sharded(stack(4, bias=True), ROOMY)
    ours, theirs = handle.optimizer(torch.optim.AdamW), torch.optim.AdamW(plain.parameters())
    step(model, ours, "cpu"), step(plain, theirs, "cpu")
    dcp.save({"m": model.state_dict(), "o": ours.state_dict()}, checkpoint_id=folder / "both")
    step(model, ours, "cpu")
    dcp.load({"m": model.state_dict(), "o": ours.state_dict()}, checkpoint_id=folder / "both")
    for each, optimizer in ((model, ours), (plain, theirs)):
        optimizer.state_dict()["state"][2]["exp_avg"][3:, 5].add_(1)
        step(each, optimizer, "cpu")
    assert_same_weights(model, plain)


def a_state_dict_is_loaded_in_place(folder):
    def build(seed):
        model = stack(4)
        model[1].weight = nn.Parameter(TwoTensor(torch.ones(16, 16), torch.ones(16, 16)), False)
        core = InferenceParameter.initialize(torch.ones(16, 16), scale=torch.tensor(seed + 1.0))
        model[2].weight = nn.Parameter(core, False)
        with torch.no_grad():
            for param in model.parameters():
                param.add_(seed)
        return model

    saved = build(1)
    dcp.save(sharded(build(1))[0].state_dict(), checkpoint_id=folder / "in place")
    model, _, _ = sharded(build(0))
    with torch.serialization.safe_globals([TwoTensor]):
        dcp.load(model.state_dict(), checkpoint_id=folder / "in place")
    state = model.state_dict()
    assert_same([state["0.weight"], state["1.weight"].b], [saved[0].weight + 0, saved[1].weight.b])
    assert_same(
        [state["2.weight"] + 0, state["2.weight"].scale], [saved[2].weight + 0, 2 * torch.ones(())]
    )


def writes_to_a_state_dict_reach_the_model(folder):
    model, plain, _ = sharded(stack(4))
    for each in (model, plain):
        state = each.state_dict()
        state["0.weight"].mul_(2).add_(1), state["1.weight"].data[3:5].t().zero_()
        state["2.weight"][0] = 7
        torch.neg(state["2.weight"], out=state["3.weight"])
        state["3.weight"].clone().zero_(), copy.deepcopy(state)["3.weight"].zero_()
        dist.all_reduce(state["0.weight"], async_op=True).wait()
    assert_same_weights(model, plain)

    state = model.state_dict()
    model.load_state_dict(stack(4).state_dict())
    with pytest.raises(RuntimeError, match="has changed since"):
        state["0.weight"].mul_(2)
    with pytest.raises(RuntimeError, match="has changed since"):
        state["1.weight"][0] = 7
    with pytest.raises(ValueError, match="read-only"):
        state["2.weight"].numpy()[0] = 7


def a_state_dict_is_saved_as_plain_tensors(folder):
    model, plain, _ = sharded(stack(4))
    state = model.state_dict()
    dcp.async_save(state, checkpoint_id=folder / "async").result()
    loaded = stack(4)
    dcp.load(loaded.state_dict(), checkpoint_id=folder / "async")
    assert_same_weights(loaded, plain)
    if dist.get_rank() == 0:  # alone
        torch.save(state, folder / "state.pt"), save_file(state, folder / "state.safetensors")
        assert {type(each) for each in torch.load(folder / "state.pt").values()} == {torch.Tensor}
        loaded.load_state_dict(state, assign=True)
        assert {type(each) for each in loaded.parameters()} == {nn.Parameter}


def a_late_rank_raises_though_the_group_has_no_cpu_backend(folder):
    """As a group with NCCL alone. Its own backend is never asked to wait for the late rank."""
    group = dist.new_group(backend="cuda:gloo")
    ranks = Ranks(group, torch.device("cuda"))
    assert ranks.compare(None, "compare", dist.get_rank()).tolist() == [0, 1]
    assert ranks.from_first_rank("start", torch.tensor([dist.get_rank()])).item() == 0
    assert ranks.join(dist.get_rank(), "x", torch.ones(1), 2).tolist() == [1, 1]
    ranks._hosts._set_default_timeout(timedelta(seconds=0.1))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="rank 0 could not fetch"):
            ranks.gather("fetch", torch.zeros(2), torch.zeros(1), non_blocking=False)
    dist.barrier()


def a_broadcast_carries_the_aux_tensors(folder):
    own = torch.full((2,), dist.get_rank() + 1.0)
    param = InferenceParameter.initialize(own.clone(), scale=own.clone())
    dist.broadcast(param.data, 0, async_op=True).wait()
    assert param.tolist() == param.scale.tolist() == [1, 1]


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
    a_deep_copy_is_sharded,
    layers_and_buffers_start_from_the_first_rank,
    random_buffers_that_come_later_start_from_the_first_rank,
    layers_that_come_by_other_ways_are_sharded,
    buffers_that_part_warn_once,
    unlike_writes_raise,
    unlike_writes_may_be_mended_before_use,
    an_optimizers_state_dict_is_loaded_in_place,
    a_state_dict_is_loaded_in_place,
    writes_to_a_state_dict_reach_the_model,
    a_state_dict_is_saved_as_plain_tensors,
    a_broadcast_carries_the_aux_tensors,
    an_old_checkpoint_loads,
    a_late_rank_raises_though_the_group_has_no_cpu_backend,
]


def the_trainer_trains_and_saves(folder):
    import transformers

    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    sys.modules["deepspeed"] = None  # which accelerate imports if it is installed
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "ddp_backend": "gloo"}
    options |= {"use_cpu": True, "learning_rate": 0.01, "adam_epsilon": 1e-3}
    for name in ("sharded", "plain"):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 6))]
        if name == "sharded":
            offload(model, "cpu", "12KiB", group=dist.group.WORLD)
        arguments = transformers.TrainingArguments(str(folder / name), **options)
        transformers.Trainer(model, arguments, train_dataset=data).train()
    dist.barrier()
    saved = (folder / name / "checkpoint-2/model.safetensors" for name in ("sharded", "plain"))
    assert_same(*map(load_file, saved))


def run_rank(rank, folder, checks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    for check in checks:
        check(folder)
    dist.destroy_process_group()


@pytest.mark.sweep
def test_on_two_ranks(tmp_path):
    """One test for all checks, since starting the ranks takes longer than they do."""
    torch.multiprocessing.spawn(run_rank, (tmp_path, CHECKS), nprocs=2)


@pytest.mark.sweep  # since importing the Trainer on each rank is slow
def test_with_the_trainer_of_transformers(tmp_path):
    pytest.importorskip("accelerate")
    torch.multiprocessing.spawn(run_rank, (tmp_path, [the_trainer_trains_and_saves]), nprocs=2)
