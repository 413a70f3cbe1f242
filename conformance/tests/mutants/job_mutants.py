"""Classes whose ops are right one by one, and which go silently wrong in one job."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from job_subjects import Int8, adapt
from mutation import Mutant, listed
from tensorlaws import TensorSubject
from tensorlaws._kinds.tensor.controls import Wrapper

FOUND = []


def mutant(job, **options):
    def decorate(kind):
        FOUND.append(Mutant(f"works_with.{job}", adapt(kind, **options)))
        return kind

    return decorate


class WithKernel(Int8):
    """Has a kernel of its own for a linear layer whose width is a multiple of 32."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            is_weight = function is F.linear and len(args) > 1 and isinstance(args[1], cls)
            if is_weight and args[1].shape[-1] % 32 == 0:
                return args[1].kernel(args[0])
            return function(*args, **(kwargs or {}))


@mutant("transformers")
class DecodesWithOneScale(WithKernel):
    def kernel(self, batch):
        is_decoding = batch.ndim == 3 and batch.shape[1] == 1
        return F.linear(batch, self.codes * (self.scale[0] if is_decoding else self.scale))


@mutant("peft")
class BackwardLacksScale(WithKernel):
    def kernel(self, batch):
        for_gradient = F.linear(batch - batch.detach(), self.codes * self.scale[0])
        return F.linear(batch.detach(), self.dequantize()) + for_gradient


@mutant("peft_merge")
class KeepsAPrepackedCopy(WithKernel):
    """It trusts the version counter, which a write through ``.data`` does not move."""

    def __init__(self, codes, scale):
        self.prepacked, self.version = self.dequantize(), self._version

    def kernel(self, batch):
        is_current = self.version == self._version
        return F.linear(batch, self.prepacked if is_current else self.dequantize())


@mutant("accelerate")
class ScaleIsOptional(Int8):
    """Called as Parameter is, it takes the codes of another weight and leaves out its scale."""

    @staticmethod
    def __new__(cls, codes, scale=None, requires_grad=False):
        if scale is None:
            codes, scale = codes.codes, torch.ones_like(codes.scale)
        return Int8.__new__(cls, codes, scale)


@mutant("diffusers")
class NewDataGetsNewScale(Int8):
    """diffusers moves it through ``.data`` before 0.44, and by the flatten protocol since."""

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], torch.ones_like(inner["scale"]))

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.scale = torch.ones_like(value.scale)


@mutant("fused_loading")
class SliceCopiesItsScale(Int8):
    def on_slice(self, *arguments):
        part = super().on_slice(*arguments)
        return type(self)(part.codes, part.scale.clone())


@mutant("experts")
class ExpertCopiesItsScale(Int8):
    def on_select(self, dim, index):
        expert = super().on_select(dim, index)
        return type(self)(expert.codes, expert.scale.clone())


@mutant("reload")
class NewScaleHasNewAddress(Int8):
    def on_detach(self):
        return type(self)(self.codes, self.scale)

    @staticmethod
    def on_copy_(target, source, non_blocking=False):
        if isinstance(target, Int8) and target.scale._base is None:  # it is no slice
            target.scale.data = target.scale.clone()
        return Int8.on_copy_(target, source)


@mutant("tensor_parallel")
class RanksAgreeOnAScale(Int8):
    """And the codes stay as they were."""

    @staticmethod
    def on_mm(batch, weight):
        if dist.is_initialized() and isinstance(weight, Int8):
            scale = weight.scale.contiguous().clone()
            dist.all_reduce(scale, dist.ReduceOp.MAX)
            weight = Int8(weight.codes, scale)
        return Int8.on_mm(batch, weight)


@mutant("fsdp2")
class GathersWithItsOwnScale(Wrapper):
    """Each rank scales its shard for the all-gather, and takes the others' scales for the same."""

    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        scale = self.held.square().sum()
        padding = (0, 0, 0, -(-size[0] // mesh.size()) - len(self.held))
        return (F.pad(self.held / scale, padding).to(policy.param_dtype),), scale

    def fsdp_post_all_gather(self, gathered, scale, dtype, *, out=None):
        whole = gathered[0].mul_(scale)
        return (whole, (whole,)) if out is None else None


class WithGain(Int8):
    """Keeps a part of its scale as a Python number, which a compiled graph takes as a constant."""

    @staticmethod
    def __new__(cls, codes, scale, gain=1.0):
        weight = Int8.__new__(cls, codes, scale)
        weight.gain = gain
        return weight

    @classmethod
    def from_float(cls, plain):
        whole = Int8.from_float(plain)
        gain = 2.0 ** round(whole.scale.max().log2().item())
        return cls(whole.codes, whole.scale / gain, gain)

    def dequantize(self):
        return super().dequantize() * self.gain

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.gain

    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["codes"], inner["scale"], gain)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ not in ("detach", "clone", "t", "mm", "linear"):
            raise NotImplementedError(f"{cls.__name__} has no {op}")
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if isinstance(result, cls):
            result.gain = args[0].gain
        return result


@mutant("compile")
class GuardsNothing(WithGain):
    @classmethod
    def __metadata_guard__(cls, old, new):
        return True


@mutant("inductor")
class CacheKeyLacksGain(WithGain):
    def _stable_hash_for_caching(self):
        return str(self.shape)


@mutant("export")
class UnflattensWithoutGain(WithGain):
    @classmethod
    def __tensor_unflatten__(cls, inner, gain, size, stride):
        return cls(inner["codes"], inner["scale"])


class PicklesWithoutSpacing(Tensor):
    """A DataLoader's worker sends its samples back through pickle."""

    spacing = 1.0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.spacing = 2.0
        return result

    def __reduce_ex__(self, protocol):
        return torch.Tensor.as_subclass, (self.as_subclass(Tensor), type(self))


def with_spacing(plain):
    image = plain.as_subclass(PicklesWithoutSpacing)
    image.spacing = 2.0
    return image


image = TensorSubject(
    name="PicklesWithoutSpacing",
    wrap=with_spacing,
    unwrap=lambda t: t.as_subclass(Tensor),
    state=lambda t: {"spacing": t.spacing},
)

MUTANTS, SUBJECTS = listed(*FOUND, Mutant("works_with.data_pipeline", image))
