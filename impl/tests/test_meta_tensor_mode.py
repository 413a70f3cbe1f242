"""Whole models built under MetaTensorMode, and MetaTensor beside FakeTensor."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tensorlaws_impl import MetaTensor, MetaTensorMode

TRAINING_STEP = """
import re, torch
from torch import nn
from tensorlaws_impl import MetaTensorMode

with MetaTensorMode("cuda"):
    layers = [nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True) for _ in range(34)]
    model = nn.Sequential(nn.Embedding(32000, 4096), *layers, nn.Linear(4096, 32000))
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(32000, (4, 2048))
    nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()

moments = [state["exp_avg"] for state in optimizer.state.values()]
print(sum(each.numel() for each in moments if each.is_cuda))
# Unlike getrusage, this does not count the parent's memory.
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_7b_training_step_takes_under_1_gib():
    parameters, peak_kib = map(int, python("-c", TRAINING_STEP).split())
    assert parameters > 7e9
    assert peak_kib < 2**20


@pytest.mark.sweep
def test_more_opinfos_match_than_with_fake_tensor():
    script = Path(__file__).parents[2] / "scripts" / "meta_fidelity.py"
    report = python(script, "--every", "4", "--samples", "3")
    ours, theirs = (
        int(re.search(rf"^{name} .* (\d+)$", report, re.MULTILINE)[1])
        for name in ("MetaTensor", "FakeTensor")
    )
    assert ours > theirs, report
    assert "its own: 0" in report, report


def test_new_tensors_go_where_real_ones_would():
    with MetaTensorMode("cuda:1"):
        made = [torch.ones(2), torch.arange(2, device="cpu"), torch.tensor([1.0])]
        made += [torch.zeros(2, device=made[1].device), torch.normal(0, 1, (2,))]
    assert {type(each) for each in made} == {MetaTensor}
    assert [str(each.device) for each in made] == ["cuda:1", "cpu", "cuda:1", "cpu", "cuda:1"]
    assert type(torch.ones(2)) is torch.Tensor


def test_a_real_tensor_can_be_sent_to_an_absent_device():
    real = torch.ones(2)
    with MetaTensorMode():
        assert (type(real.cuda()), real.cuda().is_cuda) == (MetaTensor, True)
        assert real.half().tolist() == [1, 1]


def test_a_real_model_can_be_sent_to_an_absent_device():
    model = nn.BatchNorm1d(2)
    with MetaTensorMode():
        model.cuda()
    assert all(tensor.is_cuda for tensor in model.state_dict().values())


def test_the_mode_nests_ends_on_an_error_and_spares_other_threads():
    mode = MetaTensorMode("cuda")
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyError), mode, mode:
        elsewhere = pool.submit(nn.Linear, 1, 1).result()
        raise KeyError
    assert type(elsewhere.weight) is type(nn.Linear(1, 1).weight) is nn.Parameter


def test_legacy_parameters_are_converted_and_stay_tied():
    with MetaTensorMode("cuda"):
        module, weight = nn.Module(), nn.Parameter(torch.Tensor(3, 4))
        module.first = module.second = weight
        nn.init.trunc_normal_(module.first)
    assert module.first is module.second
    assert isinstance(module.first, MetaTensor) and module.first.is_cuda


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_with_checkpointing_and_clipping(reentrant):
    with MetaTensorMode("cuda"):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
        images = torch.randn(2, 3, 8, 8, requires_grad=True)
        checkpoint(
            model, images, use_reentrant=reentrant, preserve_rng_state=False
        ).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters(), momentum=0.9).step()
    assert all((p.grad.shape, p.grad.device) == (p.shape, p.device) for p in model.parameters())


def test_flops_are_those_of_the_real_model():
    def flops():
        with FlopCounterMode(display=False) as counter:
            nn.Linear(8, 16)(torch.ones(4, 8)).sum().backward()
        return counter.get_total_flops()

    with MetaTensorMode():
        counted = flops()
    assert counted == flops() > 0


@pytest.mark.parametrize("wanted", ["qkv", "q", "k", "v", ""])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_on_fake_cuda_counts_plain_metas_flops(wanted, key_heads):
    def flops():
        shapes = {"q": (2, 4, 16, 8), "k": (2, key_heads, 24, 8), "v": (2, key_heads, 24, 8)}
        operands = [torch.ones(size, requires_grad=name in wanted) for name, size in shapes.items()]
        with FlopCounterMode(display=False) as counter:
            result = nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)
            if wanted:
                result.sum().backward()
        return counter.get_total_flops()

    with MetaTensorMode("cuda"):
        counted = flops()
    with torch.device("meta"):
        assert counted == flops() > 0


def test_attention_on_fake_cuda_is_fused_as_on_the_cpu():
    def layouts():
        x = torch.ones(2, 16, 4, 8, requires_grad=True).transpose(1, 2)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            result = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        [grad] = torch.autograd.grad(result.sum(), x)
        return sorted(t.shape for t in saved), result.stride(), grad.stride()

    with MetaTensorMode("cuda"):
        found = layouts()
    assert found == layouts()


def test_a_memory_tracker_books_a_whole_step_on_the_fake_device():
    def totals():
        layer, tracker = nn.Linear(128, 128, bias=False), MemTracker()
        tracker.track_external(layer)
        with tracker:
            x = torch.randn(8, 128) + torch.arange(128)
            (x.half() @ layer.weight.half()).float().square().backward(torch.ones(8, 128))
        peak = tracker.get_tracker_snapshot("peak")
        return {device.type: kinds["Total"] for device, kinds in peak.items()}

    with MetaTensorMode("cuda"):
        found = totals()
    assert found == {"cuda": totals()["cpu"]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_run_through_grouped_mm(dtype):
    def layouts():
        experts = torch.ones(4, 16, 24, dtype=dtype, requires_grad=True)
        ends = torch.ones(4).cumsum(0, dtype=torch.int32)
        result = nn.functional.grouped_mm(torch.ones(4, 16, dtype=dtype), experts, offs=ends)
        result.square().sum().backward()
        return [(t.shape, t.stride(), t.dtype) for t in (result, experts.grad)]

    with MetaTensorMode("cuda"):
        found = layouts()
    assert found == layouts()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU answers")
def test_asking_about_the_gpu_itself_is_refused_clearly():
    before = dict(vars(torch.cuda))
    with MetaTensorMode("cuda"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(NotImplementedError, match=r"needs a real GPU.*batched_mm"):
            torch.cuda.get_device_capability(torch.ones(1).device)
        elsewhere = pool.submit(torch.cuda.get_device_capability).exception()
    assert not isinstance(elsewhere, NotImplementedError)
    assert vars(torch.cuda) == before


def test_a_new_tensor_inside_a_function_transform():
    with MetaTensorMode("cuda"):
        grad = torch.func.grad(lambda x: (x * torch.ones(3)).sum())(torch.ones(2, 3))
    assert (grad.shape, grad.is_cuda) == ((2, 3), True)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_llama_runs_wherever_fake_tensors_run_it(use_cache, has_mask):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    with MetaTensorMode("cuda"):
        model, ids = transformers.LlamaForCausalLM(config), torch.randint(32, (2, 5))
        mask = torch.ones_like(ids) if has_mask else None
        output = model(ids, attention_mask=mask, labels=ids, use_cache=use_cache)
        output.loss.backward()
    assert output.logits.shape == (2, 5, 32) and model.lm_head.weight.grad.is_cuda
    assert not transformers.utils.import_utils.is_tracing(torch.ones(1))
