"""Calls from torch's OpInfo database."""

import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorlaws._core.case import NAMES, Value
from tensorlaws._core.trial import Trial
from tensorlaws._inputs.calls import Call
from tensorlaws._inputs.operands import Device
from tensorlaws._private.tensor import op_db, tree_leaves

_LEFT_OUT = {
    ("as_strided", "partial_views"),  # reads storage outside its operand, which wrap need not keep
}
_UNINITIALISED = {
    *("empty_like", "new_empty", "new_empty_strided", "resize_", "resize_as_"),
    *("torch.ops.aten._flash_attention_forward", "torch.ops.aten._efficient_attention_forward"),
}
# OpInfo calls these in a way that writes to an operand.
_MUTATING = {
    *("batch_norm", "instance_norm", "native_batch_norm", "_native_batch_norm_legit"),
    *("_batch_norm_with_update", "resize_", "resize_as_", "zero_"),
    *("uniform", "normal", "cauchy", "exponential", "geometric", "log_normal"),
}
_MAX_BYTES = 1 << 20  # of one operand; a few error samples are far larger, to overflow an index
_MAX_DIMS = 64  # an error sample has more, and torch cannot even reduce it
_FIRST = 24  # the quick profile picks among this many samples, as making them all takes seconds


@functools.cache
def opinfo(name: str, variant: str = "") -> Callable[..., Any]:
    """The function of an OpInfo entry that has no public name."""
    [entry] = [op for op in op_db() if (op.name, op.variant_test_name) == (name, variant)]
    function: Callable[..., Any] = entry.op
    return function


_NAMES = {**NAMES, "opinfo": opinfo}


@dataclass(frozen=True, eq=False)
class Sample(Value):
    """One of OpInfo's tensors. Each run gets a copy with the same layout."""

    tensor: Tensor
    label: str  # tells it from every other

    @property
    def identity(self) -> str:
        return self.label

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def make(self, device: torch.device) -> Tensor:
        return fresh(self.tensor, device)

    @property
    def source(self) -> str:
        return _source_of(self.tensor)

    def transposed(self) -> "Sample":
        """With its dimensions in the opposite order in memory."""
        if self.tensor.layout != torch.strided:
            return self
        dims = tuple(reversed(range(self.tensor.ndim)))
        return Sample(self.tensor.permute(dims).contiguous().permute(dims), f"{self.label}.T")


def fresh(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy with the same strides and storage offset."""
    if tensor.layout != torch.strided or _is_simple(tensor):
        return tensor.to(device, copy=True)
    copy = _span(tensor).to(device, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_simple(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _span(tensor: Tensor) -> Tensor:
    """The storage from its start to the tensor's last element."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    length = int(tensor.storage_offset()) + (reach + 1 if tensor.numel() else 0)
    capacity = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((min(length, capacity),), (1,), 0)


def _source_of(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        return f"{_source_of(tensor.to_dense())}.to_sparse(layout={tensor.layout})"
    stored = tensor.flatten() if _is_simple(tensor) else _span(tensor)
    text = f"torch.tensor({_literal(stored.tolist(), repr)}, dtype={tensor.dtype}).to(device)"
    shape = tuple(tensor.shape)
    if _is_simple(tensor) and tensor.stride() == torch.empty(shape, device="meta").stride():
        return text if tensor.ndim == 1 else f"{text}.view({shape})"
    return f"{text}.as_strided({shape}, {tensor.stride()}, {tensor.storage_offset()})"


class _NoLiteral(Exception):
    """The value, such as a function, cannot be written into a script."""


def _literal(value: Any, name_of: Callable[[Any], str]) -> str:
    if isinstance(value, Tensor | torch.device) or (isinstance(value, str) and value == "cpu"):
        return name_of(value)
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(item, name_of) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})"
    if type(value) in (bool, int, float, str, slice, range, type(None), type(...)):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    raise _NoLiteral(repr(value))


@functools.cache
def entries() -> dict[str, list[Any]]:
    """The entries by op. Variants share their op's name."""
    grouped: dict[str, list[Any]] = {}
    for entry in op_db():
        # jiterator launches on raw pointers with no dispatch, so no subclass can take part.
        is_raw = entry.name.startswith("jiterator_")
        if not is_raw and (entry.name, entry.variant_test_name) not in _LEFT_OUT:
            grouped.setdefault(entry.name.removeprefix("nn.functional."), []).append(entry)
    return grouped


def dtypes_of(trial: Trial[Any], entry: Any) -> set[torch.dtype]:
    return set(entry.supported_dtypes("cuda" if trial.lane.name == "cuda" else "cpu"))


def samples(
    trial: Trial[Any], entry: Any, dtype: torch.dtype, first: int | None = _FIRST
) -> Iterator[Call]:
    """The samples with an operand that the subject accepts, in an order that the seed picks."""
    made = _samples(_key(entry), dtype, first if trial.is_quick else None)
    return _fitting(trial, made, _key(entry))


def errors(trial: Trial[Any], entry: Any) -> Iterator[Call]:
    """As ``samples``, for the calls that plain torch rejects."""
    for call in _fitting(trial, _samples(_key(entry), None, None), (entry.name, "errors")):
        tensors = [value.tensor for value in call.inputs.values() if isinstance(value, Sample)]
        is_dense = all(t.layout == torch.strided and t.is_contiguous() for t in tensors)
        yield call if is_dense else replace(call, promises=(*call.promises, "strides"))


def _key(entry: Any) -> tuple[str, str]:
    return entry.name, entry.variant_test_name


class _Made:
    """One of OpInfo's samples. Most are never chosen, so it becomes a call only when asked."""

    def __init__(self, entry: Any, sample: Any, label: str) -> None:
        self.entry, self.sample, self.label = entry, sample, label

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        sample = self.sample
        leaves = tree_leaves([sample.input, sample.args, sample.kwargs])
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    @functools.cached_property
    def call(self) -> Call | None:
        try:
            return _call(self.entry, self.sample, self.label)
        except _NoLiteral:
            return None


def _fitting(trial: Trial[Any], made: list[_Made], salt: Any) -> Iterator[Call]:
    def fits(each: _Made) -> bool:
        strided = (t for t in each.tensors if t.layout == torch.strided)
        return each.call is not None and any(map(trial.adapter._takes, strided))

    if trial.is_quick:
        made = trial.random(*salt).sample(made, len(made))
        # Many samples are empty or 0-d, and say little: lead with one that is not.
        lead = next((m for m in made if all(t.numel() > 1 for t in m.tensors) and fits(m)), None)
        made.sort(key=lambda each: each is not lead)
    return (each.call for each in made if fits(each) and each.call)


@functools.cache
def _samples(key: tuple[str, str], dtype: torch.dtype | None, limit: int | None) -> list[_Made]:
    """With no dtype, the samples that are errors."""
    [entry] = [e for e in entries()[key[0].removeprefix("nn.functional.")] if _key(e) == key]
    if dtype is None and entry.error_inputs_func is None:
        return []
    # Samples draw from all three. entry.sample_inputs() would seed them for each sample, slowly.
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    if dtype is None:
        made = (error.sample_input for error in entry.error_inputs_func(entry, "cpu"))
    else:
        made = entry.sample_inputs_func(entry, "cpu", dtype, False)
    # The label is as long as a small tensor's source, so the catalog's calls count as simpler.
    label = f"the operand of OpInfo's sample for {key} in {dtype}, with the number"
    return [_Made(entry, s, f"{label} {n}") for n, s in enumerate(itertools.islice(made, limit))]


def _call(entry: Any, sample: Any, label: str) -> Call:
    inputs: dict[str, Value] = {}
    names: dict[int, str] = {}

    def name_of(tensor: Any) -> str:
        if not isinstance(tensor, Tensor):
            inputs["device"] = Device()
            return "device"
        strided = tensor.layout == torch.strided
        too_large = strided and tensor.untyped_storage().nbytes() > _MAX_BYTES
        if tensor.is_meta or too_large or tensor.ndim > _MAX_DIMS:
            raise _NoLiteral
        name = names.setdefault(id(tensor), f"x{len(names)}")
        plain = tensor.detach().resolve_conj().resolve_neg() if strided else tensor.detach()
        inputs[name] = Sample(plain, f"{label} {name}")
        return name

    given = [(None, value) for value in (sample.input, *sample.args)]
    named = [(key, value) for key, value in sample.kwargs.items() if not callable(value)]
    arguments = tuple((key, _literal(value, name_of)) for key, value in [*given, *named])
    op = entry.name.removeprefix("nn.functional.")
    # torch 2.11 lacks this flag, so the set names the ops that have it as well.
    values = not (op in _UNINITIALISED or getattr(entry, "has_nondeterministic_output", False))
    promises: tuple[str, ...] = ("strides",) if op.startswith("as_strided") else ()
    if op in _MUTATING or sample.kwargs.get("max_norm") is not None or "out" in sample.kwargs:
        promises += ("in-place",)
    call = Call(op, _callee(entry), arguments, inputs, len(given), values, promises, names=_NAMES)
    is_method = _only_calls(entry.op, {op}) and replace(call, callee=f"torch.{op}").as_method()
    return is_method or call


def _only_calls(function: Any, names: set[str]) -> bool:
    """Whether an entry's function is a lambda that passes all its arguments on to these names."""
    code = getattr(function, "__code__", None)
    passes_all = code is not None and code.co_varnames[-2:] == ("args", "kwargs")
    return passes_all and set(function.__code__.co_names) - {"wrapper_set_seed"} == names


def _callee(entry: Any) -> str:
    """The public name of the entry's function, if it has one."""
    name = entry.name.removeprefix("torch.")
    for path in (f"torch.{name}", f"torch.Tensor.{name}"):
        try:
            function = operator.attrgetter(path.removeprefix("torch."))(torch)
        except AttributeError:
            continue
        if function is entry.op or _only_calls(entry.op, set(path.split("."))):
            return path.replace("torch.nn.functional.", "F.")
    variant = f", {entry.variant_test_name!r}" if entry.variant_test_name else ""
    return f"opinfo({entry.name!r}{variant})"
