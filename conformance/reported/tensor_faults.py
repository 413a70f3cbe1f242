"""Faults of tensor subclasses, from the reports that were known while the laws were written."""

import pickle

import torch
import torch.nn.functional as F
from reporting import reported, subjects_in
from sound_tensors import Quantized, Tagged, aten
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode


def weight():
    return torch.tensor([[1.0, -1.0], [0.0, 1.0]])


def assert_linear_works(wrapped, linear=F.linear):
    x = torch.tensor([[1.0, 2.0]], dtype=wrapped.dtype, device=wrapped.device)
    assert linear(x, wrapped).tolist() == [[-1, 2]]


def compiled_linear():
    torch.compiler.reset()
    return torch.compile(lambda x, w: F.linear(x, w), backend="aot_eager", fullgraph=True)


class FactoryLosesSelf(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        return super().call(func, types, args[func is Tensor.new_ones :], kwargs)


@reported(
    "pytorch/pytorch/issues/47069", FactoryLosesSelf, caught=("dispatch.own_shapes", "new_ones")
)
def new_ones_raises(subject, device):
    assert subject.wrap(weight()).new_ones((2, 3)).shape == (2, 3)


class NewLosesArguments(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        return super().call(func, types, args[:1] if func is Tensor.new else args, kwargs)


@reported("pytorch/pytorch/issues/47186", NewLosesArguments, caught=("dispatch.own_shapes", "new"))
def new_is_empty(subject, device):
    assert subject.wrap(weight()).new([1, 2]).tolist() == [1, 2]


class SliceOutrunsMetadata(Tagged):
    """Its metadata describes 16 rows, whatever the tensor has since become."""

    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is Tensor.__getitem__:
            rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if isinstance(rows, slice) and rows != slice(None):
                for row in range(len(args[0]))[rows]:
                    range(16)[row]
        return super().call(func, types, args, kwargs)


@reported(
    "Project-MONAI/MONAI/issues/5844",
    SliceOutrunsMetadata,
    caught=("dispatch.sizes", "__getitem__"),
)
def long_slice_raises(subject, device):
    assert subject.wrap(torch.ones(64, 2))[:32].shape == (32, 2)


class PicklesAsPlain(Tagged):
    def __reduce_ex__(self, protocol):
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


@reported("Project-MONAI/MONAI/issues/4126", PicklesAsPlain, caught=("lifecycle.pickle", "pickle"))
def pickle_loses_class(subject, device):
    wrapped = subject.wrap(weight())
    assert type(pickle.loads(pickle.dumps(wrapped))) is type(wrapped)


class ViewLosesOptions(Quantized):
    @classmethod
    def call(cls, func, args, kwargs):
        result = super().call(func, args, kwargs)
        if func is aten.view.default:
            result.levels = None
        return result


@reported("pytorch/ao/pull/1400", ViewLosesOptions, caught=("dispatch.own_shapes", "view"))
def view_loses_options(subject, device):
    wrapped = subject.wrap(weight())
    assert_linear_works(wrapped.view_as(wrapped))


class RefusesShallowCopyQuery(Quantized):
    @classmethod
    def call(cls, func, args, kwargs):
        if func is aten._has_compatible_shallow_copy_type.default:
            raise NotImplementedError(f"there is no handler for {func}")
        return super().call(func, args, kwargs)


@reported(
    "pytorch/ao/pull/4098", RefusesShallowCopyQuery, caught=("autograd.inference_mode", "module")
)
def module_to_in_inference_mode(subject, device):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(subject.wrap(weight()), requires_grad=False)
    with torch.inference_mode():
        assert_linear_works(layer.to("cpu").weight)


class ForgetsItIsQuantized(Quantized):
    quantized = True

    def to(self, *args, **kwargs):
        if not self.quantized:
            raise RuntimeError("expected floats to quantize, but got torch.int8")
        moved = super().to(*args, **kwargs)
        if moved is not self:
            moved.quantized = False
        return moved


@reported(
    "bitsandbytes-foundation/bitsandbytes/issues/1664",
    ForgetsItIsQuantized,
    lane="sim",
    caught=("moves.no_stray_copy", "tensor"),
)
def second_move_raises(subject, device):
    assert_linear_works(subject.wrap(weight()).to(device).to("cpu"))


class MoveLeavesZeroPoint(Quantized):
    def converted(self, **options):
        moved = super().converted(**options)
        moved.zero = self.zero.clone()
        return moved


@reported(
    "bitsandbytes-foundation/bitsandbytes/issues/1527",
    MoveLeavesZeroPoint,
    caught=("lifecycle.to_device", "to"),
)
def move_leaves_state_behind(subject, device):
    assert subject.wrap(weight()).to("meta").zero.is_meta


class BreaksUnderAMode(Quantized):
    """As in the report, it is an eager mode that breaks it, and not one of the compiler's."""

    @classmethod
    def call(cls, func, args, kwargs):
        if is_in_torch_dispatch_mode(include_infra_modes=False):
            raise SystemError("returned NULL without setting an exception")
        return super().call(func, args, kwargs)


@reported("pytorch/pytorch/issues/136565", BreaksUnderAMode, caught=("dispatch.modes", "linear"))
def raises_under_dispatch_mode(subject, device):
    wrapped = subject.wrap(weight())
    with FlopCounterMode(display=False):
        assert_linear_works(wrapped)


class DetachUnwraps(Quantized):
    @classmethod
    def call(cls, func, args, kwargs):
        if func is aten.detach.default:
            return args[0].decoded()
        return super().call(func, args, kwargs)


@reported("pytorch/pytorch/pull/77655", DetachUnwraps, caught=("lifecycle.parameter", ""))
def detach_is_plain(subject, device):
    assert_linear_works(nn.Parameter(subject.wrap(weight())))


class MixesInARealTensor(Quantized):
    bias = torch.zeros(())

    def decoded(self):
        return super().decoded() + self.bias


@reported("pytorch/pytorch/issues/132235", MixesInARealTensor, caught=("compile.static", "linear"))
def real_tensor_while_tracing(subject, device):
    assert_linear_works(subject.wrap(weight()), compiled_linear())


class RefusesCompositeOps(Quantized):
    @classmethod
    def call(cls, func, args, kwargs):
        if func in (aten.reshape.default, aten.linear.default, aten.matmul.default):
            raise NotImplementedError(f"there is no handler for {func}")
        return super().call(func, args, kwargs)


@reported(
    "pytorch/ao/issues/643", RefusesCompositeOps, caught=("autograd.inference_mode", "linear")
)
def refuses_in_inference_mode(subject, device):
    assert_linear_works(subject.wrap(weight()))
    with torch.inference_mode():
        assert_linear_works(subject.wrap(weight()))


class ViewsAreInferenceTensors(Quantized):
    def viewed(self, codes):
        return self.rebuilt(codes, self.scale, self.zero)


@reported(
    "huggingface/optimum-quanto/issues/304",
    ViewsAreInferenceTensors,
    caught=("autograd.inference_mode", "t"),
)
def view_in_inference_mode(subject, device):
    wrapped = subject.wrap(weight())
    with torch.inference_mode():
        assert_close(subject.unwrap(wrapped.t()), weight().t())


class CodesLoseTheirMethod(Quantized):
    """Its codes have a method, which the compiler's stand-in for them lacks."""

    def __init__(self, codes, *others):
        super().__init__(codes, *others)
        if type(codes) is Tensor:
            codes.unpack = codes.clone

    def decoded(self):
        return Quantized(self.codes.unpack(), self.scale, self.zero, self.levels).decoded()


@reported(
    "huggingface/optimum-quanto/issues/221",
    CodesLoseTheirMethod,
    caught=("compile.static", "linear"),
)
def inner_method_while_tracing(subject, device):
    assert_linear_works(subject.wrap(weight()), compiled_linear())


SUBJECTS = subjects_in(globals())
