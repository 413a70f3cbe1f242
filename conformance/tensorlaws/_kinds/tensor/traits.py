"""What a subject's own ``wrap`` shows about it: its type, its rounding and its state."""

import functools
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.compare import Comparison, Same, record, snapshot
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import NotExercised, Refused, Wrong, crash_from, is_own_code, summary
from tensorlaws._core.trial import Trial
from tensorlaws._inputs.operands import Shape
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._private.global_state import GlobalStateKept

_MAX_ROUNDING = 0.15  # more than this is no excuse for an op's error
DOES_NOT_REPEAT = (
    "wrap does not repeat: given equal tensors after the same torch.manual_seed, it holds other "
    "values, so plain torch cannot start from them. Let it draw from torch's global generator, or "
    "reset its own generator or calibration each time that the adapter calls it"
)


@dataclass(frozen=True)
class Traits:
    kind: type[Tensor] = Tensor
    rounding: float = 0  # the error of its wrap, relative to the largest value
    host_state: tuple[str, ...] = ()  # the entries that are declared or found to stay on the host
    derived_state: tuple[str, ...] = ()  # those that depend on the values or the shape
    broken: str | None = None  # how wrapping alone fails for the simplest tensor
    odd_inner_tensors: tuple[str, ...] = ()  # the plain tensors in it that have another dtype
    garbles_values: bool = False  # unwrap(wrap(x)) is further from x than rounding may take it


@dataclass(frozen=True)
class Held:
    """What a subject holds when it is given a tensor."""

    values: Tensor | None  # on the CPU; None if they are the tensor's own
    rounding: float
    requires_grad: bool


def traits_of(trial: Trial[TensorSubject]) -> Traits:
    if "traits" not in trial.cache:
        with GlobalStateKept(), torch.random.fork_rng([]):
            try:
                trial.cache["traits"] = _find_traits(trial.adapter, trial.device)
            except UsageError:
                raise
            except Exception as error:  # the traits decide which cases run, so none is guessed
                trial.adapter._reject(crash_from(error, "on random values, its adapter").message)
    traits: Traits = trial.cache["traits"]
    return traits


def _find_traits(subject: TensorSubject, device: torch.device) -> Traits:
    shapes, dtype = subject._fitting(device)

    def numbers(shape: Shape, scale: float = 3) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale
        return (values if dtype.is_floating_point else values.abs()).to(dtype).to(device)

    def state(plain: Tensor) -> Mapping[str, Any]:
        torch.default_generator.manual_seed(0)
        with subject.context():
            return subject.state(subject.wrap(plain)) if subject.state else {}

    plain = numbers(shapes[0])
    given = plain.clone()
    with subject.context():
        wrapped = subject.wrap(given)
        broken = None if subject.module else _other_form(wrapped, plain)
    held = Held(None, 0, False)
    try:
        held = _repeated_round_trip(subject, plain)
    except (Refused, Wrong) as finding:
        broken = finding.message
    first = state(numbers(shapes[0]))

    def differing(plain: Tensor) -> set[str]:
        other = state(plain) if subject._takes(plain) else first
        pairs = {name: record(Same(first[name], other.get(name))) for name in first}
        return {name for name, pair in pairs.items() if Comparison().first(pair, None)}

    others = [numbers(shapes[0], -7), *map(numbers, shapes[1:])]
    derived = set().union(*map(differing, others)) - differing(numbers(shapes[0]))
    elsewhere = [
        n for n, t in first.items() if isinstance(t, Tensor) and t.device != wrapped.device
    ]
    host_state = (*subject.host_state, *elsewhere)
    odd = [name for name, t in vars(wrapped).items() if type(t) is Tensor and t.dtype != dtype]
    garbles = held.values is not None and _loss(held.values, plain) > subject._round_trip_bound
    return Traits(
        type(wrapped), held.rounding, host_state, (*sorted(derived),), broken, (*odd,), garbles
    )


def _repeated_round_trip(subject: TensorSubject, plain: Tensor) -> Held:
    def seeded() -> Held:
        torch.manual_seed(0)
        return round_trip(subject, plain)

    first = seeded()
    # Values that are far off are no rounding, and dispatch.round_trip reports them.
    if first.values is not None and _loss(first.values, plain) <= subject._round_trip_bound:
        again = seeded().values
        if again is None or not same_values(first.values, again):
            subject._reject(DOES_NOT_REPEAT)
    return first


def same_values(one: Tensor, other: Tensor) -> bool:
    return one.equal(other) or bool((one.eq(other) | (one.isnan() & other.isnan())).all())


def _loss(held: Tensor, plain: Tensor) -> float:
    held, plain = (tensor.cpu().to(torch.complex128) for tensor in (held, plain))
    return float((held - plain).norm() / plain.norm())


def _other_form(came: Tensor, plain: Tensor) -> str | None:
    if str(tuple(came.shape)) == str(tuple(plain.shape)) and came.dtype == plain.dtype:
        return None
    return f"gave {came.dtype} and shape {tuple(came.shape)} for {_told(plain)}"


def _told(plain: Tensor) -> str:
    return f"a {plain.dtype} tensor of shape {tuple(plain.shape)}"


def round_trip(subject: TensorSubject, plain: Tensor) -> Held:
    """``unwrap(wrap(plain))``, so that plain torch can start from the subject's rounded values."""
    if not subject._takes(plain):
        raise NotExercised("accepts refuses the case's tensors")
    if subject.unwrap is None or plain.is_meta:
        return Held(None, 0, False)
    # A dense copy, so that a layout which the subject mishandles cannot pass for rounding.
    dense = plain.detach().clone(memory_format=torch.contiguous_format)
    given = snapshot(dense)
    try:
        with GlobalStateKept(), subject.context():
            wrapped = subject.wrap(dense)
            held = snapshot(subject.unwrap(wrapped))
    except Exception as error:
        # No fault of the case's op: dispatch.round_trip reports it, once.
        problem = f"unwrap(wrap(x)), for {_told(plain)}, raised {summary(error)}"
        raise Refused(problem, message_is_complete=True) from error
    if form := _other_form(held, plain):
        raise Wrong(f"unwrap(wrap(x)) {form}", "wrap", message_is_complete=True)
    if same_values(held, given):
        return Held(None, 0, wrapped.requires_grad)
    rounding = 0.0
    if given.is_floating_point():
        error_size = (held.double() - given.double()).abs().nan_to_num(0, 0).max()
        share = error_size / given.double().abs().nan_to_num(0, 0).max()
        rounding = min(float(share.nan_to_num(0, 0)), _MAX_ROUNDING)
    return Held(held, rounding, wrapped.requires_grad)


_INSTALLED = re.compile(r".*[/\\](site|dist)-packages[/\\](?P<package>\w+)")


@functools.cache
def is_own_file(file: str, kind: type) -> bool:
    """Whether a file is the code of this tensor class, and not of a library that it calls."""
    if not is_own_code(file):
        return False
    if file.startswith(os.path.dirname(torch.__file__) + os.sep):
        # torch's own subclasses run beside any subject, and are to blame only if they are it.
        beside = os.path.dirname(sys.modules[kind.__module__].__file__ or "")
        return kind is not torch.Tensor and file.startswith(beside)
    installed = _INSTALLED.search(file)
    homes = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return not installed or installed["package"] in homes or kind is torch.Tensor  # as for a mode
