"""Tensor subclasses whose ops are right alone, and fail in something that users put around them."""

import torch
from torch import Tensor

from mutation import Mutant, listed
from tensorlaws import TensorSubject
from tensorlaws._kinds.tensor.controls import Wrapper

aten = torch.ops.aten


def plain(tensor):
    return tensor.as_subclass(Tensor)


class Labelled(Tensor):
    """Hands its label on as MONAI's MetaTensor did, which makes every result a view."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.label = "scan"
        return result


class Codes(Tensor):
    """Holds twice its values, and decodes them in a hook that vmap never calls."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ not in ("__get__", "dim", "size"):
                args, kwargs = torch.utils._pytree.tree_map_only(cls, decode, (args, kwargs))
            return func(*args, **(kwargs or {}))


def decode(codes):
    return plain(codes) / 2


class ForgetsItsScale(Wrapper):
    """Only ``wrap`` sets the scale, so a tensor that the compiler puts together lacks it."""

    scale = 1

    @classmethod
    def scaled(cls, tensor):
        wrapped = cls(tensor / 2 if torch.compiler.is_compiling() else tensor)
        wrapped.scale = 2 if torch.compiler.is_compiling() else 1
        return wrapped


class Refusing(Wrapper):
    """Refuses tanh whenever ``is_due`` says so."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.tanh.default and cls.is_due(*args):
            raise NotImplementedError(f"{func} is not implemented")
        return super().__torch_dispatch__(func, types, args, kwargs)


class RefusesInInferenceMode(Refusing):
    is_due = staticmethod(lambda x: torch.is_inference_mode_enabled())


class RefusesWhenTraced(Refusing):
    is_due = staticmethod(lambda x: type(x.held) is not Tensor)


class RefusesWithoutGrad(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.tanh and not torch.is_grad_enabled():
            raise NotImplementedError("tanh is not implemented without grad")
        return super().__torch_function__(func, types, args, kwargs)


class RefusesWhenCompiling(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.tanh and torch.compiler.is_compiling():
            raise RuntimeError("tanh is not supported under the compiler")
        return super().__torch_function__(func, types, args, kwargs)


def subclass(kind, **options):
    options = {"wrap": lambda t: t.as_subclass(kind), "unwrap": plain, **options}
    return TensorSubject(name=kind.__name__, **options)


def wrapper(kind, **options):
    options = {"wrap": kind, "unwrap": lambda t: t.held, **options}
    return TensorSubject(name=kind.__name__, **options)


codes = subclass(
    Codes,
    wrap=lambda t: (t * 2).as_subclass(Codes),
    unwrap=decode,
    accepts=lambda t: t.dtype == torch.float32,
)
scaled = wrapper(ForgetsItsScale, wrap=ForgetsItsScale.scaled, unwrap=lambda t: t.held * t.scale)

MUTANTS, SUBJECTS = listed(
    Mutant("autograd.custom_function", subclass(Labelled), "mul", verdict="crash"),
    Mutant("transforms.vmap", codes, "tanh"),
    Mutant("compile.wrapping", scaled, "mul"),
    Mutant("autograd.inference_mode", wrapper(RefusesInInferenceMode), "tanh", verdict="crash"),
    Mutant("autograd.no_grad", subclass(RefusesWithoutGrad), "tanh", verdict="crash"),
    Mutant("compile.static", wrapper(RefusesWhenTraced), "tanh", verdict="crash"),
    Mutant("compile.static", subclass(RefusesWhenCompiling), "tanh", verdict="crash"),
)
