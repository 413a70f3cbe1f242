"""Sim tensors are ordinary tensors: they keep layouts, copy, save, subclass and take seeds."""

import copy
import io
import pickle

import pytest
import torch

pytestmark = pytest.mark.lanes("sim")


@pytest.fixture
def x(device):
    return torch.arange(12.0, device=device).view(3, 4)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_keep_layout_and_sharing(x, duplicate):
    base, view = duplicate([x, x[1:, ::2]])
    assert (view.device, view.stride(), view.storage_offset()) == (x.device, (4, 2), 4)
    base.neg_()
    assert (view.tolist(), x[1, 0].item()) == ([[-4, -6], [-8, -10]], 4)


def test_pickle_and_map_location(x):
    torch.testing.assert_close(pickle.loads(pickle.dumps(x)), x)
    torch.testing.assert_close(saved_and_loaded(x, map_location="cpu"), x.cpu())
    torch.testing.assert_close(saved_and_loaded(x.cpu(), map_location="sim"), x)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6).view(2, 3).t(),
        torch.arange(6)[1::2],
        torch.arange(2).expand(3, 2),
        torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.ones(0, 3),
        torch.tensor(True),
    ],
)
def test_moves_lay_out_as_clone_does(device, tensor):
    torch.testing.assert_close(tensor.to(device).cpu(), tensor.clone(), check_stride=True)
    assert tensor.to(device).to("meta").stride() == tensor.clone().stride()


def test_subclass(x):
    class Marked(torch.Tensor):
        pass

    assert type(x.as_subclass(Marked) + 1) is Marked
    assert type(Marked([1.0]).to(x.device)) is Marked


def test_a_function_mode_sees_none_of_the_machinery(x):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Watch():
        x.sin().to("cpu", non_blocking=True)
        torch.sim.synchronize()
    assert seen == ["sin", "to"]


def test_default_device(device):
    with torch.device("sim"):
        assert (torch.ones(2) + 1).device == device


def test_random_numbers_follow_the_seed_and_leave_the_cpus_alone(device):
    torch.manual_seed(3)
    state = torch.get_rng_state()
    first, second = torch.rand(4, device=device), torch.rand(4, device=device)
    assert torch.equal(torch.get_rng_state(), state) and not torch.equal(first, second)
    torch.manual_seed(3)
    with torch.random.fork_rng(device_type="sim"):
        torch.rand(4, device=device)
    assert torch.equal(torch.rand(4, device=device), first)


@pytest.mark.parametrize(
    "source",
    [
        "torch.ones(1, device='sim:1')",
        "torch.ones(1).to('sim:1')",
        "torch.sim.Stream('sim:1')",
        "torch.sim.synchronize(1)",
    ],
)
def test_there_is_one_device(source):
    with pytest.raises(RuntimeError, match="invalid device ordinal 1"):
        eval(source, {"torch": torch})


@pytest.mark.parametrize(
    "source",
    [
        "x.to_sparse()",
        "x.to_sparse_csr()",
        "x.cpu().to_sparse().to(x.device)",
        "torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)",
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_other_layouts_are_refused(x, source):
    with pytest.raises(NotImplementedError, match="sim"):
        eval(source, {"torch": torch, "x": x})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x[0, :1].clone().addr_(x[0], x[1])", "2D tensor expected"),
        ("torch.add(y := x[0, :1].clone(), x, out=y)", "doesn't match the broadcast shape"),
    ],
)
def test_an_operand_that_is_also_the_output_is_not_resized(x, source, message):
    torch.ones(1).to(x.device, non_blocking=True)  # from here on CPU ops pass through Python too
    for tensor in (x.cpu(), x):
        with pytest.raises(RuntimeError, match=message):
            eval(source, {"torch": torch, "x": tensor})
