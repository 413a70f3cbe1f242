"""Wrapper subclasses that are right but for one fault, which shows only beside another feature."""

import torch
import torch.distributed as dist
from torch import Tensor

from mutation import Mutant, listed
from tensorlaws import TensorSubject
from tensorlaws._kinds.tensor.controls import Wrapper

aten = torch.ops.aten
FOUND = []


def mutant(law, op=None, lane="cpu", verdict="wrong", **options):
    def decorate(kind):
        subject = TensorSubject(name=kind.__name__, wrap=kind, unwrap=lambda t: t.held, **options)
        FOUND.append(Mutant(law, subject, op, lane, verdict))
        return kind

    return decorate


class Faulty(Wrapper):
    """Negates the result of ``op`` whenever ``is_due`` says so."""

    op = aten.tanh.default

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is cls.op and cls.is_due(*args):
            return cls(-result.held)
        return result


def is_traced(x, *_):
    return type(x.held) is not Tensor


@mutant("compile.static", "tanh")
class WrongWhenTraced(Faulty):
    is_due = staticmethod(is_traced)


@mutant("compile.backward", "tanh")
class WrongGradientWhenTraced(Faulty):
    op = aten.tanh_backward.default
    is_due = staticmethod(lambda grad, result: is_traced(result))


@mutant("compile.dynamic", "tanh", verdict="crash")
class NeedsRealSizes(Wrapper):
    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        assert all(type(n) is int for n in size)
        return cls(inner["held"])


@mutant("compile.export", "tanh", verdict="crash")
class ReadsItsValuesWhenTraced(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.tanh.default and not args[0].held.any():  # a short cut for zeros
            return args[0].clone()
        return super().__torch_dispatch__(func, types, args, kwargs)


@mutant("autograd.checkpoint", "exp")
class WrongWhenComputedAgain(Faulty):
    op = aten.exp.default
    is_due = staticmethod(lambda x: torch._C._current_graph_task_id() != -1)


@mutant("transforms.vmap", "tanh")
class WrongWithABatchDimension(Faulty):
    is_due = staticmethod(lambda x: x.ndim > 2 and x.stride(0) == 0)


@mutant("transforms.vjp", "tanh")
class WrongInPullBack(Faulty):
    op = aten.tanh_backward.default
    is_due = staticmethod(lambda *_: torch.is_grad_enabled())


@mutant("transforms.jvp", "tanh")
class WrongInPushForward(Faulty):
    op = aten.tanh_backward.default
    is_due = staticmethod(lambda *_: torch._C._current_graph_task_id() == -1)


@mutant("training.version_counter", "_foreach_add_")
class CountsNoForeachWrite(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten._foreach_add_.Scalar:
            return func([getattr(t, "held", t) for t in args[0]], *args[1:])
        return super().__torch_dispatch__(func, types, args, kwargs)


@mutant("autograd.saved_tensor_hooks", "mm")
class WrongWhenPacked(Faulty):
    """Autograd turns grad off while it calls a hook."""

    op = aten.clone.default
    is_due = staticmethod(lambda x: not torch.is_grad_enabled())


def rebuild_as_float(kind, held):
    rebuilt = Tensor._make_wrapper_subclass(kind, held.shape)
    rebuilt.held = held
    return rebuilt


@mutant("transport.data_loader", "worker")
class ArrivesAsFloat(Wrapper):
    def __reduce_ex__(self, protocol):
        return rebuild_as_float, (type(self), self.held)


@mutant("transport.pinned_memory", lane="sim")
class PinsNothing(Wrapper):
    def pin_memory(self):
        return self.clone()


@mutant("distributed.ddp", "frozen")
class LosesABroadcast(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.copy_.default and dist.is_initialized():
            args[0].held.zero_() if isinstance(args[0], cls) else None
        return result


@mutant("distributed.fsdp2", "frozen")
class GathersNoScale(Wrapper):
    def fsdp_pre_all_gather(self, mesh):
        return (self.held / 4,), 4.0

    def fsdp_post_all_gather(self, gathered, scale, dtype, *, out=None):
        if out is None:
            return type(self)(gathered[0]), gathered


@mutant("distributed.dtensor", "replicated")
class WrongOnTheSecondRank(Faulty):
    op = aten.mm.default
    is_due = staticmethod(lambda *_: dist.is_initialized() and dist.get_rank() == 1)


MUTANTS, SUBJECTS = listed(*FOUND)
