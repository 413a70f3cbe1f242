"""Tensors with a scale that is lost, shared or left behind on one kind of journey."""

import copy

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from mutation import Mutant, listed
from tensorlaws import TensorSubject

aten = torch.ops.aten


class Scaled(Tensor):
    """Carries ``scale`` along, and computes with ``core`` alone. Each subclass breaks one thing."""

    @staticmethod
    def __new__(cls, core, scale):
        options = {"dtype": core.dtype, "device": core.device, "strides": core.stride()}
        return Tensor._make_wrapper_subclass(
            cls, core.shape, storage_offset=core.storage_offset(), **options
        )

    def __init__(self, core, scale):
        self.core, self.scale = core, scale

    def __repr__(self):  # torch 2.11 prints it while compiling, and gives up if that needs values
        return f"{type(self).__name__}({self.core!r})"

    def __tensor_flatten__(self):
        return ["core", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["core"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inner_args, inner_kwargs = tree_map_only(Scaled, lambda t: t.core, (args, kwargs))
        result = func(*inner_args, **inner_kwargs)
        if func is aten.copy_.default and all(isinstance(t, Scaled) for t in args[:2]):
            args[0].take_scale(args[1])
        if func not in (aten.detach.default, aten.clone.default, aten._to_copy.default):
            return result
        return return_and_correct_aliasing(func, args, kwargs, args[0].carry(func, result))

    def carry(self, func, core):
        return type(self)(core, self.scale.to(core.device, copy=func is not aten.detach.default))

    def take_scale(self, source):
        self.scale.copy_(source.scale)


FOUND = []


def mutant(law, op=None, lane="cpu", verdict="wrong"):
    def decorate(kind):
        subject = TensorSubject(
            name=kind.__name__,
            wrap=lambda t: kind(t, torch.rand(2).to(t.device)),
            unwrap=lambda t: t.core,
            state=lambda t: {"scale": t.scale},
        )
        FOUND.append(Mutant(law, subject, op, lane, verdict))
        return kind

    return decorate


@mutant("lifecycle.to_dtype", "to_integer")
class CastsItsScale(Scaled):
    def carry(self, func, core):
        return type(self)(core, self.scale.to(core.dtype))


@mutant("lifecycle.to_device")
class MovesTheSource(Scaled):
    def carry(self, func, core):
        self.scale = self.scale.to(core.device)
        return type(self)(core, self.scale)


class Forgetful(Scaled):
    forgets = None

    def carry(self, func, core):
        carried = super().carry(func, core)
        if func is self.forgets:
            carried.scale = torch.ones_like(carried.scale)
        return carried


@mutant("lifecycle.clone_and_detach", "clone")
class ClonesNoScale(Forgetful):
    forgets = aten.clone.default


@mutant("lifecycle.parameter")
class DetachesNoScale(Forgetful):
    forgets = aten.detach.default


@mutant("lifecycle.module_to", "half")
class CastsNoScale(Forgetful):
    forgets = aten._to_copy.default


@mutant("lifecycle.deepcopy", "independent")
class SharesItsScale(Scaled):
    def __deepcopy__(self, memo):
        return type(self)(copy.deepcopy(self.core), self.scale)


@mutant("lifecycle.pickle")
class PicklesNoScale(Scaled):
    def __reduce_ex__(self, protocol):
        return type(self), (self.core, torch.ones(2))


@mutant("lifecycle.save", "save", verdict="crash")
class SavesAFunction(Scaled):
    def __reduce_ex__(self, protocol):
        return copy.copy, (self.core,)


@mutant("lifecycle.save", "safe_globals", verdict="crash")
class NeverRegistered(Scaled):
    """Nothing adds it to torch's safe globals."""


@mutant("lifecycle.state_dict", "copy")
class KeepsItsOldScale(Scaled):
    def take_scale(self, source):
        pass


@mutant("lifecycle.set_data")
class SetsTheShellOnly(Scaled):
    """torch's own ``.data =`` knows nothing of inner tensors."""


@mutant("lifecycle.set_state")
class KeepsTheFirstScale(Scaled):
    def __setattr__(self, name, value):
        vars(self).setdefault(name, value)


@mutant("dispatch.whole_results", "clone")
class DropsTheAttribute(Scaled):
    def carry(self, func, core):
        carried = super().carry(func, core)
        del carried.scale
        return carried


@mutant("lifecycle.flatten")
class UnflattensNoScale(Scaled):
    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["core"], torch.ones(2))


@mutant("lifecycle.compile")
class DiffersWhenTraced(Scaled):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        traced = any(isinstance(t, Scaled) and type(t.core) is not Tensor for t in args)
        return result * 2 if traced and func is aten.t.default else result


@mutant("lifecycle.layer")
class WrongInALayer(Scaled):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return -result if func is aten.t.default and isinstance(args[0], nn.Parameter) else result


@mutant("moves.whole", "to_host", lane="sim")
class LeavesItsScale(Scaled):
    def carry(self, func, core):
        return type(self)(core, self.scale)


@mutant("moves.layout", "to_host", lane="sim")
class PacksOnMove(Scaled):
    def carry(self, func, core):
        return super().carry(func, core.contiguous())


@mutant("moves.no_stray_copy", "tensor", lane="sim")
class RemembersItsPast(Scaled):
    def carry(self, func, core):
        carried = super().carry(func, core)
        carried.past = self.core
        return carried


@mutant("moves.out_of_memory", lane="sim")
class MovesInTwoSteps(Scaled):
    def carry(self, func, core):
        scale, self.scale = self.scale, torch.ones_like(self.scale)
        carried = type(self)(core, scale.to(core.device))
        self.scale = scale
        return carried


MUTANTS, SUBJECTS = listed(*FOUND)
