"""MetaTensor: the values that the original got wrong, and what no tensor law covers."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorlaws_impl import MetaTensor

CUDA = torch.device("cuda:0")


def m(*shape, device=None, **options):
    return MetaTensor(torch.ones(*shape, **options), device)


@pytest.mark.parametrize(
    "change, shape",
    [
        (lambda x: x.t_(), (3, 2)),
        (lambda x: x.unsqueeze_(0).unsqueeze_(2).squeeze_(0), (2, 1, 3)),
        (lambda x: x.resize_(4, 5), (4, 5)),
        (lambda x: torch.add(m(7), 1, out=x.resize_(0)), (7,)),
    ],
    ids=["t_", "squeeze_", "resize_", "out"],
)
def test_shape_changes_in_place(change, shape):
    x = m(2, 3)
    assert change(x) is x
    assert x.shape == x._tensor.shape == shape


def test_vector_times_matrix():
    assert torch.matmul(m(3), m(3, 4)).shape == (4,)


def test_offsets_add_up():
    assert MetaTensor(torch.ones(10)[3:])[1:].storage_offset() == 4


def test_a_view_shares_its_bases_storage():
    base = m(4, 6)
    view = base[1:, 2]
    assert (view.stride(), view.storage_offset()) == ((6,), 8)
    assert view.untyped_storage() is base.untyped_storage()


@pytest.mark.parametrize(
    "call, device",
    [
        (lambda x: x.cpu(), "cpu"),
        (lambda x: x + torch.tensor(2.0), "cuda:0"),
        (lambda x: x + m(2, device="cuda:0"), "cuda:0"),
        (lambda x: x.cuda(1), "cuda:1"),
        (lambda x: x.to("cpu", torch.half, False, False), "cpu"),
        (lambda x: x.to(torch.ones(1), False, False), "cpu"),
        (lambda x: x.type(torch.DoubleTensor), "cpu"),
        (lambda x: torch.unravel_index(x.long(), (2, 2))[0], "cuda:0"),
    ],
)
def test_where_results_go_from_fake_cuda(call, device):
    result = call(m(2, device="cuda"))
    assert (str(result.device), result.is_cuda) == (device, device != "cpu")


@pytest.mark.parametrize("other", [torch.ones(2), m(2), m(2, device="cuda:1"), m(2, device="meta")])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        m(2, device="cuda") + other


def test_out_must_be_on_the_named_device():
    with pytest.raises(RuntimeError, match="does not match"):
        torch.linspace(0, 1, 2, device="cpu", out=m(2, device="cuda"))


def test_a_write_to_a_real_tensor_raises():
    real = torch.zeros(2)
    with pytest.raises(RuntimeError, match="into a real tensor"):
        real.add_(m(2))
    assert real.tolist() == [0, 0]


def test_a_module_can_be_cast():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(m(2, 2))
    assert (layer.half().weight * 2).dtype == torch.float16


def test_the_wrapped_tensor_is_released():
    real = torch.ones(4, requires_grad=True)
    alive, x = weakref.ref(real.untyped_storage()), MetaTensor(real)
    del real
    gc.collect()
    twin = copy.deepcopy(x)
    assert alive() is None
    assert (twin.shape, twin.requires_grad, twin.is_leaf) == ((4,), True, True)


def test_conj():
    assert m(2, dtype=torch.cfloat).conj().is_conj()


def test_backward_on_fake_cuda():
    x = m(2, 3, device="cuda", requires_grad=True)
    (x * 2).sum().backward()
    assert (type(x.grad), x.grad.shape, x.grad.device) == (MetaTensor, (2, 3), CUDA)


def test_a_gradient_goes_back_to_its_device():
    x = m(2, requires_grad=True)
    x.cuda().sum().backward()
    assert x.grad.device == torch.device("cpu")


def test_function_transforms():
    x = m(3, 2, device="cuda")
    results = [torch.vmap(torch.sum)(x), torch.func.grad(torch.sum)(x)]
    results.append(torch.func.jvp(torch.sin, (x,), (x,))[1])
    assert [(each.shape, each.device) for each in results] == [((3,), CUDA), *[((3, 2), CUDA)] * 2]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_real_tangent(shape):
    x = m(3, 2)
    tangent = torch.func.jvp(lambda t: x * t + t, (m(shape),), (torch.ones(shape),))[1]
    assert (type(tangent), tangent.shape, tangent.is_cpu) == (MetaTensor, (3, 2), True)


def test_backward_through_what_a_foreach_op_has_overwritten_raises():
    x = m(2, requires_grad=True)
    loss = (x * x).sum()
    with torch.no_grad():
        torch._foreach_add_([x], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_repr():
    assert repr(m(2, device="cuda", requires_grad=True) * 2) == (
        "MetaTensor(..., size=(2,), dtype=torch.float32, fake_device='cuda:0', "
        "grad_fn=<MulBackward0>)"
    )


@pytest.mark.parametrize(
    "call", [bool, torch.Tensor.tolist, torch.nonzero, torch.unique, lambda x: x[x > 0]]
)
def test_what_needs_values_is_refused(call):
    with pytest.raises(NotImplementedError, match="depends on the values"):
        call(m(1))


def test_a_real_mask_can_be_read():
    assert m(3, 2)[torch.tensor([True, False, True])].shape == (2, 2)


def test_bad_input():
    with pytest.raises(TypeError, match="needs a tensor, not list"):
        MetaTensor([1])
    with pytest.raises(NotImplementedError, match="sparse"):
        MetaTensor(torch.eye(2).to_sparse())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.linalg.svd(x[0, 0, :0]),
        lambda x: [torch.nonzero_static(x, size=3)],
        lambda x: [F.one_hot(x.long(), 3)],
        lambda x: [F.nll_loss(x, x[:, 0].long(), reduction="none")],
        lambda x: torch.native_layer_norm(x.half(), (2,), None, None, 0.1),
    ],
    ids=["svd", "nonzero_static", "one_hot", "nll_loss", "layer_norm"],
)
def test_layouts_that_plain_meta_gets_wrong(call):
    def layouts(x):
        return [(t.shape, t.dtype, t.stride() if t.numel() else None) for t in call(x)]

    real = torch.ones(2, 3, 4, 5).permute(3, 2, 1, 0)
    assert layouts(MetaTensor(real)) == layouts(real)


def test_cached_results_tell_calls_apart():
    x = m(2, dtype=torch.int32)
    first, second = x + 1, x + 1
    assert first.untyped_storage() is not second.untyped_storage()
    assert [(x + n).dtype for n in (1, 1.0)] == [torch.int32, torch.float32]
    turned = [
        m(2, 3, 4, 4, device=d).to(memory_format=torch.channels_last) for d in ("cpu", "meta")
    ]
    plain = [torch.empty_like(each._tensor, device=each.device) for each in turned]
    pad = nn.ReflectionPad2d(1)
    assert [pad(each).stride() for each in turned] == [pad(each).stride() for each in plain]


@pytest.mark.parametrize(
    "call",
    [
        F.linear,
        lambda x, y: x @ y.bfloat16(),
        lambda x, y: x + y,
        lambda x, y: x.double() @ y.double(),
        lambda x, y: F.mse_loss(x.bfloat16(), y.bfloat16()),
        lambda x, y: torch.einsum("ij,jk", x, y),
        lambda x, y: torch.einsum("i,j", x[0], y[0]),
        lambda x, y: F.pad(x.bfloat16(), (1, 1), "reflect"),
        lambda x, y: F.scaled_dot_product_attention(x[None, None], y[None, None], y[None, None]),
    ],
)
def test_autocast_gives_the_real_dtypes(call):
    def dtypes(wrap):
        x, y = (wrap(torch.ones(4, 4, requires_grad=True)) for _ in range(2))
        with torch.autocast("cpu"):
            result = call(x, y)
        result.sum().backward()
        return result.dtype, x.grad.dtype

    assert dtypes(MetaTensor) == dtypes(lambda tensor: tensor)


@pytest.mark.lanes("sim", "cuda")
@pytest.mark.parametrize(
    "call", [lambda x: x.float() @ x, lambda x: x.softmax(0), torch.sum, torch.exp, torch.relu]
)
def test_autocast_on_an_accelerator(device, call):
    real = torch.ones(4, 4, dtype=torch.half, device=device)
    with torch.autocast(device.type, torch.half):
        assert call(MetaTensor(real)).dtype == call(real).dtype


def test_saved_views_load_as_views():
    base, file = m(4, 6, device="cuda"), io.BytesIO()
    torch.save([base[1:], base.t(), m(4, 6)], file)
    file.seek(0)
    rows, columns, other = torch.load(file)
    assert rows.untyped_storage() is columns.untyped_storage() is not other.untyped_storage()
    assert (rows.storage_offset(), columns.stride(), rows.device) == (6, (1, 6), CUDA)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("pinv", [torch.linalg.pinv, torch.pinverse])
def test_a_pseudoinverse_under_autocast(pinv, dtype):
    with torch.autocast("cpu"):
        assert pinv(m(3, 4, dtype=dtype)).dtype == pinv(torch.eye(3, 4, dtype=dtype)).dtype


def test_a_lazily_negated_tensor_is_saved():
    file = io.BytesIO()
    torch.save(MetaTensor(torch.ones(3, dtype=torch.complex64).conj().imag), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.is_neg(), loaded.stride(), loaded.storage_offset()) == (True, (2,), 1)
