"""CPU tensors meet device tensors where CUDA allows it, and nowhere else."""

import mmap

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.lanes("sim", "cuda")


def run(source, device):
    """Lower-case names are on the device, upper-case ones on the CPU."""
    host = {
        "X": torch.arange(4.0).view(2, 2),
        "I": torch.tensor([1, 0]),
        "M": torch.tensor([[True, False], [False, True]]),
        "S": torch.tensor(2.0),
    }
    names = {name.lower(): tensor.to(device, copy=True) for name, tensor in host.items()}
    return eval(source, {"torch": torch, "F": nn.functional, **host, **names})


@pytest.mark.parametrize(
    "source",
    [
        "x + S",
        "S * x",
        "S * s",
        "x.mul_(S)",
        "x.fill_(S)",
        "x.masked_fill(m, S)",
        "torch.where(m, x, S)",
        "x[I]",
        "x[M]",
        "x[i, I]",
        "x.index_put_((I,), S)",
        "x.copy_(X)",
        "x.copy_(I)",
        "X.copy_(x + 1)",
        "X.fill_(s)",
        "X.index_put_((I,), s)",
        "X.index_put_((i,), S)",
        "X.index_put_((i,), X.clone())",
        "X[i[0]]",
        "X.to(x)",
    ],
)
def test_allowed(device, source):
    result = run(source, device)
    stays_on_the_host = source.startswith("X") and source != "X.to(x)"
    assert result.device == (torch.device("cpu") if stays_on_the_host else device)
    torch.testing.assert_close(result.cpu(), run(source, "cpu"))


@pytest.mark.parametrize(
    "source",
    [
        "x + X",
        "X + x",
        "X + s",
        "x + S[None]",
        "S.add_(s)",
        "x @ X",
        "torch.add(x, x, out=X)",
        "torch.add(X, X, out=x)",
        "torch.addmm(S, x, x)",
        "torch.cat([x, X])",
        "torch.equal(x, X)",
        "torch.equal(s, S)",
        "x.index_select(0, I)",
        "x.gather(0, I[None])",
        "x.masked_fill(M, 0)",
        "x.index_put_((I,), X)",
        "X.index_put_((I,), x)",
        "F.embedding(I, x)",
        "F.linear(X, x)",
        "F.cross_entropy(x, I)",
    ],
)
def test_refused(device, source):
    with pytest.raises(RuntimeError, match="same device"):
        run(source, device)


@pytest.mark.parametrize("source", ["X[i]", "X[m]"])
def test_device_indices_into_a_cpu_tensor(device, source):
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same"):
        run(source, device)


def test_numpy_is_refused(device):
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu\(\)"):
        torch.ones(2, device=device).numpy()


def test_gradient_crosses_back_to_the_cpu(device):
    x, scale = torch.ones(2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    (x.to(device) * scale).sum().backward()
    torch.testing.assert_close((x.grad, scale.grad), (torch.full((2,), 3.0), torch.tensor(2.0)))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_data_can_be_swapped_across_devices(device, grad_mode):
    with grad_mode():
        parameter = nn.Parameter(torch.ones(2))
        parameter.data = parameter.data.to(device)
        assert (parameter * 2).device == device
        parameter.data = parameter.data.cpu()
        assert parameter.is_cpu and parameter.tolist() == [1, 1]


def test_data_cannot_be_swapped_with_meta(device):
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(2, device=device).data = torch.ones(2, device="meta")


def test_moving_a_module_keeps_its_parameters_and_ties(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    model(torch.ones(2)).sum().backward()
    model.to(device)
    assert model[0].weight is model[1].weight is weight
    model(torch.ones(2, device=device)).sum().backward()
    assert weight.device == weight.grad.device == device


@pytest.mark.parametrize(
    "source",
    [
        "X.pin_memory()",
        "X.pin_memory()[1:]",
        "torch.empty(3, pin_memory=True)",
        "torch.empty(0).set_(torch.empty(3, pin_memory=True).untyped_storage()[4:])",
        "torch.zeros(3, pin_memory=True)",
        "torch.empty_strided((2,), (2,), pin_memory=True)",
        "torch.empty_like(x, device='cpu', pin_memory=True)",
        "next(iter(torch.utils.data.DataLoader(X, pin_memory=True)))",
    ],
)
def test_pinned(device, source):
    pinned = run(source, device)
    assert pinned.is_cpu and pinned.is_pinned()
    assert pinned.pin_memory() is pinned
    assert not pinned.clone().is_pinned()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("bins", "low", "high", "counts"),
    [(4, 0, 3, [1, 2, 0, 1]), (2, 0, 0, [4, 1]), (3, 1, 7, [2, 1, 0])],
)
def test_histc_counts_integers_though_the_cpu_cannot(device, dtype, bins, low, high, counts):
    found = torch.tensor([0, 1, 1, 3, 9], dtype=dtype, device=device).histc(bins, low, high)
    assert (found.dtype, found.tolist()) == (dtype, counts)


def test_memory_is_pinned_where_it_lies_while_it_is_registered(device):
    gpu = torch.get_device_module(device)
    memory = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.uint8)
    part = torch.empty(0).set_(memory.untyped_storage()[64:128])
    gpu.check_error(gpu.cudart().cudaHostRegister(memory.data_ptr(), mmap.PAGESIZE, 0))
    assert memory.is_pinned() and part.is_pinned()
    gpu.check_error(gpu.cudart().cudaHostUnregister(memory.data_ptr()))
    assert not part.is_pinned()


@pytest.mark.lanes("sim")  # CUDA would hand the error to the next kernel too
def test_bad_registrations_give_cudas_errors():
    runtime, memory = torch.sim.cudart(), torch.empty(16)
    address = memory.data_ptr()
    assert runtime.cudaHostRegister(address, 0, 0) == 1
    assert [runtime.cudaHostRegister(address + n, 32, 0) for n in (0, 16)] == [0, 712]
    assert [runtime.cudaHostUnregister(address) for _ in range(2)] == [0, 713]
    with pytest.raises(RuntimeError, match="already mapped"):
        torch.sim.check_error(712)
