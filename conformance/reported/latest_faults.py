"""Faults from the reports that were found after the search was written."""

import torch
import torch.nn.functional as F
from reporting import reported, subjects_in
from sound_tensors import Quantized, Tagged
from tensor_faults import weight
from torch import Tensor, nn
from torch.testing import assert_close


class ComparesByChunks(Tagged):
    """Both operands are laid out as the one of higher rank is, which a scalar cannot be."""

    @classmethod
    def call(cls, func, types, args, kwargs):
        if func.__name__ == "equal" and len(args) == 2 and args[0].dim() != args[1].dim():
            [each.chunk(2) for each in args]
        return super().call(func, types, args, kwargs)


@reported("pytorch/pytorch/issues/169361", ComparesByChunks)
def equal_with_a_scalar(subject, device):
    assert not torch.equal(subject.wrap(torch.ones(4)), subject.wrap(torch.ones(())))


class GathersToSlice(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        is_slice = func is Tensor.__getitem__ and isinstance(args[1], slice)
        return result.clone() if is_slice and len(result) < len(args[0]) else result


@reported(
    "pytorch/pytorch/issues/139735", GathersToSlice, caught=("layout.view_aliases", "__getitem__")
)
def write_to_some_rows_is_lost(subject, device):
    x = subject.wrap(torch.ones(8, 8))
    nn.init.zeros_(x[:2])
    assert x.sum() == 48


class CollatesItsRows(Tagged):
    """The metadata of a slice is collated from that of its rows."""

    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is Tensor.__getitem__ and isinstance(args[1], slice) and len(args[0]):
            range(len(args[0]))[args[1]][0]
        return super().call(func, types, args, kwargs)


@reported(
    "Project-MONAI/MONAI/pull/5845", CollatesItsRows, caught=("dispatch.sizes", "__getitem__")
)
def empty_slice_raises(subject, device):
    assert subject.wrap(torch.zeros(10, 3, 4))[1:0].shape == (0, 3, 4)


class SqueezesAttention(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        is_attention = func is F.scaled_dot_product_attention and result.dim() == 4
        return result[:, :, 0] if is_attention and len(result) == result.shape[2] == 1 else result


@reported("pytorch/pytorch/issues/130196", SqueezesAttention)
def attention_on_one_token(subject, device):
    q = subject.wrap(torch.ones(1, 8, 1, 16))
    assert F.scaled_dot_product_attention(q, q, q).shape == q.shape


class NormalizesTheGapsToo(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is F.layer_norm and args[0].dim() and args[0].stride(-1) > 1:
            args = args[0].as_strided(args[0].shape, (*args[0].stride()[:-1], 1)), *args[1:]
        return super().call(func, types, args, kwargs)


@reported(
    "pytorch/pytorch/issues/131967",
    NormalizesTheGapsToo,
    caught=("layout.computed_values", "layer_norm"),
)
def layer_norm_with_gaps(subject, device):
    x = torch.tensor([1.0, 9, 2, -7, 4, 5, 0, 3])[::2]
    assert_close(subject.unwrap(F.layer_norm(subject.wrap(x), (4,))), F.layer_norm(x, (4,)))


class UnbindsFromTheStart(Tagged):
    """A narrowed tensor keeps its start apart, and ``unbind`` does not look there."""

    start = 0

    @classmethod
    def call(cls, func, types, args, kwargs):
        if func.__name__ == "unbind" and args and args[0].start:
            x = args[0]
            args = x.as_strided(x.shape, x.stride(), x.storage_offset() - x.start), *args[1:]
        result = super().call(func, types, args, kwargs)
        if func.__name__ == "narrow" and args and isinstance(result, cls):
            result.start = result.storage_offset() - args[0].storage_offset()
        return result


@reported("pytorch/pytorch/issues/196708", UnbindsFromTheStart)
def unbind_after_narrow(subject, device):
    rows = subject.wrap(torch.arange(4.0).view(2, 2)).narrow(1, 1, 1).unbind()
    assert [row.item() for row in rows] == [1, 3]


class SumsTheLastDimensionOnly(Tagged):
    """Backward must sum over what was broadcast."""

    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        if func.__name__ == "mul" and len(args) == 2 and getattr(args[1], "requires_grad", False):
            other = args[1]
            if result.requires_grad and other.dim() == result.dim() > 1 and other.shape[-1] == 1:
                result.register_hook(cls.refuse)
        return result

    @staticmethod
    def refuse(grad):
        raise RuntimeError("the gradient has another shape than its input")


@reported(
    "pytorch/pytorch/issues/132695", SumsTheLastDimensionOnly, caught=("autograd.gradients", "mul")
)
def backward_of_a_factor_for_each_row(subject, device):
    factor = torch.ones(2, 1, requires_grad=True)
    (subject.wrap(weight()) * factor).sum().backward()
    assert factor.grad.tolist() == [[0], [1]]


class KeepsTheDtypeFromBeforeAutocast(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        return result.to(args[0].dtype) if func is F.linear and args else result


@reported(
    "pytorch/ao/pull/1306", KeepsTheDtypeFromBeforeAutocast, caught=("dispatch.autocast", "linear")
)
def linear_under_autocast(subject, device):
    with torch.autocast("cpu"):
        assert F.linear(torch.ones(1, 2), subject.wrap(weight())).dtype == torch.bfloat16


class Printed(Quantized):
    def __str__(self):
        return repr(self)


class PrintsThroughACast(Printed):
    def __str__(self):
        return str(self.decoded().to(**{"dtype": torch.float32}["device"]))


@reported("pytorch/ao/pull/297", PrintsThroughACast, caught=("dispatch.protocols", "str"))
def formatting_raises(subject, device):
    assert f"{subject.wrap(weight())}"


class ReadsTheDeviceByPosition(Quantized):
    def to(self, *args, **kwargs):
        if "device" in kwargs:
            args[0]
        return super().to(*args, **kwargs)


@reported(
    "pytorch/ao/issues/1310", ReadsTheDeviceByPosition, caught=("lifecycle.to_dtype", "to_keyword")
)
def device_by_keyword(subject, device):
    assert subject.wrap(weight()).to(device=device).device == device


class Fused(Quantized):
    """Sound. It has a kernel for ``linear``, which takes rows."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear and len(args) > 1 and isinstance(args[1], cls) and args[0].numel():
                cls.rows_of(args[0])
            return func(*args, **(kwargs or {}))

    @staticmethod
    def rows_of(x):
        return x.reshape(-1, x.shape[-1])


class ViewsItsInput(Fused):
    @staticmethod
    def rows_of(x):
        return x.view(-1, x.shape[-1])


@reported(
    "huggingface/optimum-quanto/issues/339", ViewsItsInput, caught=("dispatch.sizes", "linear")
)
def linear_on_a_transposed_batch(subject, device):
    assert F.linear(torch.ones(3, 2, 2).transpose(0, 1), subject.wrap(weight())).shape == (2, 3, 2)


class TakesThreeDimensions(Fused):
    @staticmethod
    def rows_of(x):
        assert x.dim() <= 3, f"Input dimensions need to be 2 or 3: {x.dim()}"


@reported(
    "bitsandbytes-foundation/bitsandbytes/issues/980",
    TakesThreeDimensions,
    caught=("dispatch.opinfo", "linear"),
)
def linear_on_four_dimensions(subject, device):
    assert F.linear(torch.ones(2, 2, 2, 2), subject.wrap(weight())).shape == (2, 2, 2, 2)


class NeedsTwoRows(Quantized):
    @classmethod
    def of(cls, plain, levels=127):
        if plain.dim() == 2 and len(plain) == 1:
            raise ValueError(f"Cannot quantize a tensor of shape {plain.shape} along axis 0")
        return super().of(plain, levels)


@reported(
    "huggingface/optimum-quanto/issues/192", NeedsTwoRows, caught=("dispatch.round_trip", "small")
)
def weight_of_one_row(subject, device):
    assert subject.wrap(torch.ones(1, 10)).shape == (1, 10)


class ChunksAreBare(Tagged):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("chunk", "split"):
            return cls.call(func, types, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


@reported(
    "bitsandbytes-foundation/bitsandbytes/pull/1719",
    ChunksAreBare,
    caught=("dispatch.whole_results", "split"),
)
def chunks_lose_their_state(subject, device):
    assert subject.wrap(weight()).chunk(2)[0].meta["modality"] == "ct"


class LeavesItsZeroBehind(Quantized):
    def converted(self, dtype=None, device=None, **options):
        moved = super().converted(dtype, device, **options)
        return self.rebuilt(moved.codes, moved.scale, self.zero.clone())


@reported(
    "pytorch/pytorch/issues/147140",
    LeavesItsZeroBehind,
    lane="sim",
    caught=("moves.whole", "to_host"),
)
def inner_tensor_is_not_moved(subject, device):
    assert subject.wrap(weight()).to(device).zero.device == device


class GivesBareTuples(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        return tuple(result) if hasattr(result, "n_fields") else result


@reported("pytorch/pytorch/issues/47090", GivesBareTuples, caught=("dispatch.sizes", "max"))
def max_has_no_field_names(subject, device):
    assert subject.wrap(weight()).max(0).values.tolist() == [1, 1]


SUBJECTS = subjects_in(globals())
