"""Calls from torch's OpInfo database."""

import functools
import itertools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tensorlaws._private.tensor import op_db
from tensorlaws._tensor.calls import Call
from tensorlaws._tensor.judge import TensorTrial
from tensorlaws._tensor.literals import NoLiteral, literal

# This one reads storage outside its operand, which wrap need not keep.
_OUT_OF_BOUNDS = {("as_strided", "partial_views")}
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
def entries() -> dict[str, list[Any]]:
    """The entries by op. Variants share their op's name."""
    grouped: dict[str, list[Any]] = {}
    for entry in op_db():
        if (entry.name, entry.variant_test_name) not in _OUT_OF_BOUNDS:
            grouped.setdefault(entry.name.removeprefix("nn.functional."), []).append(entry)
    return grouped


def dtypes_of(trial: TensorTrial, entry: Any) -> set[torch.dtype]:
    return set(entry.supported_dtypes("cuda" if trial.lane == "cuda" else "cpu"))


def samples(
    trial: TensorTrial, entry: Any, dtype: torch.dtype, count: int | None, first: int = _FIRST
) -> list[Call]:
    """Samples with an operand that the subject accepts: ``count`` of them, or all in ``full``."""
    everything = trial.profile.samples is None
    calls = _samples(entry.name, entry.variant_test_name, dtype, None if everything else first)
    return _choose(trial, calls, count, (entry.name, entry.variant_test_name))


def errors(trial: TensorTrial, entry: Any, count: int | None) -> list[Call]:
    if entry.error_inputs_func is None:
        return []
    torch.default_generator.manual_seed(0)
    found = [error.sample_input for error in entry.error_inputs_func(entry, "cpu")]
    calls = []
    for call in filter(None, (_call(entry, sample) for sample in found)):
        dense = all(isinstance(t, Tensor) and _is_dense(t) for t in call.inputs.values())
        calls.append(call if dense else replace(call, promises=("strides",)))
    return _choose(trial, calls, count, (entry.name, "errors"))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous()


def _choose(trial: TensorTrial, calls: list[Call], count: int | None, salt: Any) -> list[Call]:
    def has_data(call: Call) -> bool:
        return all(isinstance(t, Tensor) and t.numel() > 1 for t in call.inputs.values())

    fit = [call for call in calls if any(_fits(trial, t) for t in call.inputs.values())]
    if trial.profile.samples is None:
        return fit
    trial.random(*salt).shuffle(fit)
    # Many samples are empty or 0-d, and say little: lead with one that is not.
    lead = next(filter(has_data, fit), None)
    return sorted(fit, key=lambda call: call is not lead)[:count]


def _fits(trial: TensorTrial, tensor: Any) -> bool:
    return tensor.layout == torch.strided and trial.subject._takes(tensor)


@functools.cache
def _samples(name: str, variant: str, dtype: torch.dtype, limit: int | None) -> list[Call]:
    [entry] = [
        entry
        for entry in entries()[name.removeprefix("nn.functional.")]
        if (entry.name, entry.variant_test_name) == (name, variant)
    ]
    torch.default_generator.manual_seed(0)
    # Not entry.sample_inputs(), which reseeds three libraries and walks the stack for each sample.
    made = entry.sample_inputs_func(entry, "cpu", dtype, False)
    calls = (_call(entry, sample) for sample in itertools.islice(made, limit))
    return list(filter(None, calls))


def _call(entry: Any, sample: Any) -> Call | None:
    inputs: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def name_of(tensor: Tensor) -> str:
        strided = tensor.layout == torch.strided
        too_large = strided and tensor.untyped_storage().nbytes() > _MAX_BYTES
        if tensor.is_meta or too_large or tensor.ndim > _MAX_DIMS:
            raise NoLiteral
        name = names.setdefault(id(tensor), f"x{len(names)}")
        inputs[name] = tensor.detach().resolve_conj().resolve_neg() if strided else tensor.detach()
        return name

    given = [(None, value) for value in (sample.input, *sample.args)]
    named = [(key, value) for key, value in sample.kwargs.items() if not callable(value)]
    try:
        arguments = [(key, literal(value, name_of)) for key, value in [*given, *named]]
    except NoLiteral:
        return None
    op = entry.name.removeprefix("nn.functional.")
    # torch 2.11 lacks this flag, so the set names the ops that have it as well.
    values = not (op in _UNINITIALISED or getattr(entry, "has_nondeterministic_output", False))
    promises: tuple[str, ...] = ("strides",) if op.startswith("as_strided") else ()
    if op in _MUTATING or sample.kwargs.get("max_norm") is not None:
        promises += ("in-place",)
    return Call(op, _function(entry), tuple(arguments), inputs, len(given), values, promises)


def _function(entry: Any) -> str:
    """The public name of the entry's function, if it has one."""
    name = entry.name.removeprefix("torch.")
    for path in (f"torch.{name}", f"torch.Tensor.{name}"):
        try:
            function = operator.attrgetter(path.removeprefix("torch."))(torch)
        except AttributeError:
            continue
        if function is entry.op:
            return path.replace("torch.nn.functional.", "F.")
    variant = f", {entry.variant_test_name!r}" if entry.variant_test_name else ""
    return f"opinfo({entry.name!r}{variant})"
