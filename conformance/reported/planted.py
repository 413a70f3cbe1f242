"""Planted faults that need a rare size, argument, dtype, layout, history or meeting of settings.

Each is a small change to a sound class. ``measure_search.py`` finds how long a search takes.
"""

import threading

import torch
import torch.nn.functional as F
from sound_engines import Recorder, Resident
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlaws import StateSubject, TensorSubject
from tensorlaws._kinds.tensor.controls import Wrapper
from tensorlaws_impl import StatefulTensor

aten = torch.ops.aten
BLOCK = 96
SUBJECTS = []


class Overriding(Tensor):
    """``handle`` gets plain tensors, and gives the result or None."""

    def __init_subclass__(cls):
        wrap, unwrap = (lambda t: t.as_subclass(cls)), (lambda t: t.as_subclass(Tensor))
        SUBJECTS.append(TensorSubject(name=cls.__name__, wrap=wrap, unwrap=unwrap))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = cls.handle(getattr(func, "__name__", ""), func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs) if result is None else result


class Dispatching(Wrapper):
    """``handle`` gets the held tensors, and gives the result or None."""

    def __init_subclass__(cls):
        SUBJECTS.append(TensorSubject(name=cls.__name__, wrap=cls, unwrap=lambda t: t.held))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        held, options = tree_map_only(cls, lambda t: t.held, (args, kwargs or {}))
        result = cls.handle(func, held, options)
        if result is None:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return args[0] if result is held[0] else cls(result)


# Sizes


class SumDropsTheTail(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten.sum.default and args[0].numel() > 4096 and args[0].numel() % 64:
            flat = args[0].flatten()
            return func(flat[: flat.numel() // 64 * 64], **kwargs)


class LinearAtOneBlock(Overriding):
    @staticmethod
    def handle(name, func, args, kwargs):
        if func is F.linear and len(args) == 3 and args[1].shape[-1] == BLOCK + 1:
            return func(*args[:2])


class CloneOfRankSix(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten.clone.default and args[0].dim() == 6:
            return args[0].flip(4)


class ArgmaxInOneByte(Dispatching):
    """It has no branch and no number in its source."""

    @staticmethod
    def handle(func, args, kwargs):
        return func(*args, **kwargs).byte().long() if func is aten.argmax.default else None


# Arguments


class RollPastTheEnd(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten.roll.default and len(args) == 3 and args[0].dim():
            x, shifts, dims = args
            if shifts[0] < -2 * x.shape[dims[0]]:
                return x.clone()


class CatOfMany(Overriding):
    @staticmethod
    def handle(name, func, args, kwargs):
        if func is torch.cat and args and len(args[0]) > 16:
            return func([*args[0][:16], *args[0][:15:-1]], *args[1:], **kwargs)


class NegativeAlpha(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten.sub.Tensor and kwargs.get("alpha", 1) == -3:
            return aten.add(*args)


class SliceWithAStep(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten.slice.Tensor and len(args) == 5 and args[4] == 7 and (args[2] or 0) < 0:
            return func(*args[:4])


# Dtypes, layouts and values


class CumsumInInt16(Overriding):
    @staticmethod
    def handle(name, func, args, kwargs):
        if name == "cumsum" and args and args[0].dtype == torch.int16 and args[0].dim() == 3:
            return func(*args, **{"dtype": torch.int16, **kwargs})


class SoftmaxOfAnOffsetHalf(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten._softmax.default:
            x = args[0]
            if x.dtype == torch.float16 and x.storage_offset() and not x.is_contiguous():
                return func(x * 2, *args[1:])


class ClampLosesNan(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        if func is aten.clamp.default and args[0].dtype == torch.float64:
            return func(args[0].nan_to_num(0, torch.inf, -torch.inf), *args[1:])


# Histories


class NinthWriteIsLost(Overriding):
    @staticmethod
    def handle(name, func, args, kwargs):
        if name in ("add_", "mul_", "copy_", "fill_") and args:
            args[0].writes = getattr(args[0], "writes", 0) + 1
            if args[0].writes == 9:
                return args[0]


class StaleSum(Overriding):
    """A write to the tensor itself drops its cached sum. One through a view does not."""

    @staticmethod
    def handle(name, func, args, kwargs):
        if name == "sum" and len(args) == 1 and not kwargs and not args[0].requires_grad:
            return vars(args[0]).setdefault("total", func(*args)).clone()
        if (name.endswith("_") and name not in ("__get__", "__getitem__")) or "out" in kwargs:
            for each in tree_leaves((args, kwargs)):
                getattr(each, "__dict__", {}).pop("total", None)


class FourthViewIsACopy(Overriding):
    @staticmethod
    def handle(name, func, args, kwargs):
        if name in ("transpose", "__getitem__", "narrow", "view", "permute") and args:
            kind, depth = type(args[0]), getattr(args[0], "depth", 0) + 1
            result = func(*args, **kwargs)
            result = (result.clone() if depth == 4 else result).as_subclass(kind)
            result.depth = depth
            return result


# Settings


class MeanInAutocastWithoutGrad(Overriding):
    @staticmethod
    def handle(name, func, args, kwargs):
        if name == "mean" and torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled():
            return func(*args, **kwargs).bfloat16()


class FlipInAThreadInInferenceMode(Dispatching):
    @staticmethod
    def handle(func, args, kwargs):
        in_thread = threading.current_thread() is not threading.main_thread()
        if func is aten.flip.default and in_thread and torch.is_inference_mode_enabled():
            return args[0].clone()


# The other kinds of subject


class HalvesWideGradients(Resident):
    def attach(self):
        super().attach()
        for weight in self.module.parameters():
            if weight.dtype == torch.bfloat16 and weight.numel() > 8192 and weight.requires_grad:
                weight.register_hook(lambda grad: grad / 2)


class SkipsALayerInPassTwenty(Resident):
    def attach(self):
        super().attach()
        self.passes = 0
        next(self.module.children(), self.module).register_forward_hook(self.after)

    def after(self, module, inputs, output):
        self.passes += 1
        return inputs[0] if self.passes == 20 else output


class RecordsBytesOfRankFive(Recorder):
    def put(self, inputs):
        def changed(t):
            return t.clone() if t.dim() == 5 and t.dtype == torch.uint8 else t

        is_odd = any(torch.is_tensor(t) and changed(t) is not t for t in tree_leaves(inputs))
        super().put(tree_map_only(Tensor, changed, inputs) if is_odd else inputs)


class CopiesWholeBlocks(StatefulTensor):
    def copy_payload(self, source):
        if torch.is_tensor(source) and source.numel() > 1024 and source.dtype == torch.float16:
            source = source.flatten().roll(1).view(source.shape)
        super().copy_payload(source)


SUBJECTS += [
    *(kind.adapter(kind.__name__) for kind in (HalvesWideGradients, SkipsALayerInPassTwenty)),
    RecordsBytesOfRankFive.adapter("RecordsBytesOfRankFive"),
    StateSubject(name="CopiesWholeBlocks", make=CopiesWholeBlocks),
]
