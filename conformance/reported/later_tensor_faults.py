"""Faults of tensor subclasses, from the reports that were found after the laws were written."""

import multiprocessing
import signal
from typing import ClassVar

import numpy as np
import torch
from reporting import reported, subjects_in
from sound_tensors import Quantized, Tagged, aten
from tensor_faults import assert_linear_works, compiled_linear, weight
from torch import Tensor


class ListingKills(Quantized):
    def tolist(self):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        signal.raise_signal(signal.SIGSEGV)


@reported("pytorch/pytorch/issues/65779", ListingKills, caught=("dispatch.own_shapes", "tolist"))
def tolist_kills_the_process(subject, device):
    child = multiprocessing.get_context("fork").Process(target=subject.wrap(weight()).tolist)
    child.start()
    child.join()
    assert child.exitcode == 0


class RefusesWhileTraced(Quantized):
    """The compiler spells a transpose as ``permute``, for which it has no handler."""

    @classmethod
    def call(cls, func, args, kwargs):
        if func is aten.t.default and type(args[0].codes) is not Tensor:
            raise NotImplementedError("there is no handler for aten.permute.default")
        return super().call(func, args, kwargs)


@reported("pytorch/ao/issues/890", RefusesWhileTraced, caught=("compile.static", "linear"))
def refuses_under_compile(subject, device):
    assert_linear_works(subject.wrap(weight()), compiled_linear())


class Reducing(Tagged):
    """Sound. It notes which tensors are sums, of which a DTensor's ranks would each hold a part."""

    is_partial = False

    @classmethod
    def call(cls, func, types, args, kwargs):
        name = func.__name__.strip("_")
        if (
            len(args) == 2
            and getattr(args[0], "is_partial", False)
            and isinstance(args[1], float | int)
        ):
            args = args[0], cls.number_for(name, args[1])
        result = super().call(func, types, args, kwargs)
        if name in ("sum", "mean") and isinstance(result, cls):
            result.is_partial = True
        return result

    @classmethod
    def number_for(cls, op, number):
        return number


class EachRankAdds(Reducing):
    @classmethod
    def number_for(cls, op, number):
        return 2 * number if op in ("add", "radd", "iadd") else number


@reported("pytorch/pytorch/issues/163193", EachRankAdds, caught=("programs.op_then_op", "sum"))
def number_added_to_a_sum_twice(subject, device):
    assert subject.wrap(weight()).sum() + 10 == 11


class CachesTheFactor(Reducing):
    first: ClassVar = {}

    @classmethod
    def number_for(cls, op, number):
        return cls.first.setdefault(op, number) if op in ("mul", "rmul") else number


@reported("pytorch/pytorch/issues/153603", CachesTheFactor, caught=("programs.op_then_op", "sum"))
def factor_of_a_sum_is_cached(subject, device):
    assert [float(subject.wrap(weight()).sum() * factor) for factor in (2, 3)] == [2, 3]


class ViewsEachShard(Tagged):
    """A matrix is two shards of columns, and it views each alone as rows of the new width."""

    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        if func is Tensor.view and args[0].ndim == result.ndim == 2 and result.numel():
            old, width = args[0], result.shape[1]
            even = old.shape[1] % 2 == len(result) % 2 == 0
            if even and old.dtype == result.dtype and width != old.shape[1]:
                return torch.cat([shard.reshape(-1, width) for shard in old.chunk(2, 1)])
        return result


@reported("pytorch/pytorch/issues/179502", ViewsEachShard, caught=("dispatch.own_shapes", "view"))
def view_of_column_shards(subject, device):
    plain = torch.arange(96.0).view(12, 8)
    assert subject.wrap(plain).view(16, 6).equal(plain.view(16, 6))


class WhereRecurses(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is torch.where and len(args) == 3 and isinstance(args[0], cls):
            return cls.call(func, types, args, kwargs)
        return super().call(func, types, args, kwargs)


@reported("pytorch/pytorch/issues/129272", WhereRecurses, caught=("dispatch.own_shapes", "where"))
def where_on_a_wrapped_condition(subject, device):
    wrapped = subject.wrap(weight())
    assert torch.where(wrapped != 0, wrapped, wrapped).equal(weight())


class QuantizesInLowPrecision(Quantized):
    @classmethod
    def of(cls, plain, levels=127):
        sound = super().of(plain, levels)
        codes = (plain.detach() / (sound.scale / levels)).round().clamp(-levels, levels)
        return sound.rebuilt(codes.to(torch.int8), sound.scale, sound.zero)


@reported("pytorch/ao/pull/4326", QuantizesInLowPrecision)
def scale_computed_in_bfloat16(subject, device):
    plain = torch.linspace(-3, 3, 1000).bfloat16()
    assert (subject.wrap(plain).codes - plain.double() / 3 * 127).abs().max() <= 0.5


class DividesByAZeroScale(Quantized):
    @classmethod
    def of(cls, plain, levels=127):
        quantized = super().of(plain, levels)
        largest = plain.detach().abs().max()
        quantized.scale = quantized.scale * (largest / largest)
        return quantized


@reported("pytorch/ao/pull/4714", DividesByAZeroScale, caught=("dispatch.round_trip", "zeros"))
def zeros_become_nan(subject, device):
    assert subject.wrap(torch.zeros(2)).tolist() == [0, 0]


class IndexesMetadataByTheMask(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is Tensor.__getitem__ and isinstance(args[1], cls) and args[1].dtype == torch.bool:
            range(len(args[0]))[args[1]]
        return super().call(func, types, args, kwargs)


@reported(
    "Project-MONAI/MONAI/issues/5353",
    IndexesMetadataByTheMask,
    caught=("dispatch.own_shapes", "__getitem__"),
)
def wrapped_mask_raises(subject, device):
    mask = subject.wrap(weight()) >= 1
    assert subject.wrap(torch.ones(2, 2, 3))[mask].shape == (2, 3)


class ComparesTheIndex(Tagged):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is Tensor.__getitem__ and isinstance(args[1], np.ndarray):
            bool(args[1] == slice(None))
        return super().call(func, types, args, kwargs)


@reported(
    "Project-MONAI/MONAI/issues/8046",
    ComparesTheIndex,
    caught=("dispatch.own_shapes", "__getitem__"),
)
def numpy_index_raises(subject, device):
    assert subject.wrap(weight())[np.arange(2)].shape == (2, 2)


SUBJECTS = subjects_in(globals())
