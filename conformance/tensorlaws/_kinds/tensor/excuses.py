"""Second looks at a tensor subject's failure: is it torch's, or no failure at all?"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.findings import Inherited, NotExercised
from tensorlaws._core.lane import open_lane
from tensorlaws._core.runner import execute
from tensorlaws._core.trial import Failure, Rerun, Trial
from tensorlaws._kinds.tensor import controls
from tensorlaws._kinds.tensor.subject import TensorSubject
from tensorlaws._kinds.tensor.traits import (
    DOES_NOT_REPEAT,
    Traits,
    is_own_file,
    same_values,
    traits_of,
)
from tensorlaws._private.tensor import (
    has_own_torch_function,
    has_torch_dispatch,
    has_torch_function,
)

TensorTrial = Trial[TensorSubject]


def controls_for(trial: TensorTrial, case: Case, failure: Failure) -> Iterator[TensorTrial]:
    """The controls that work in the same way as the subject does."""
    if trial.adapter.unwrap is None and not failure.is_fault:
        return  # what torch refuses for want of data is no surprise here
    if case.rules.mendable_in_hook and _carries_state(trial, case):
        return
    suited = list(_controls_like(trial.adapter, traits_of(trial).kind))
    for control in suited or [controls.plain]:
        yield _with(trial, control)


def _carries_state(trial: TensorTrial, case: Case) -> bool:
    """Whether the adapter declares state, or the class's own hook hands attributes on."""
    if trial.adapter.state is not None:
        return True
    kind = traits_of(trial).kind
    if has_torch_dispatch(kind) or not has_own_torch_function(kind):
        return False
    run = execute(trial.side(trial, replace(case, program=_result_has_attributes), False))
    return any(value for _, value in run.seen)


def _result_has_attributes(call: Callable[[], Tensor]) -> bool:
    return bool(vars(call()))


def _controls_like(subject: TensorSubject, kind: type[Tensor]) -> Iterator[TensorSubject]:
    if subject.unwrap is None:
        yield controls.plain_meta
    if has_torch_dispatch(kind):
        yield controls.lifting_wrapper if subject.lift else controls.sound_wrapper
    if has_torch_function(kind):
        yield controls.empty_subclass
    if has_own_torch_function(kind):
        is_wrapper = has_torch_dispatch(kind)
        yield controls.pass_through_wrapper if is_wrapper else controls.pass_through_subclass
    if not (kind is Tensor or has_torch_dispatch(kind) or has_torch_function(kind)):
        yield controls.no_override_subclass
    if subject._has_context:
        yield from (controls.function_mode, controls.dispatch_mode)


def _with(trial: TensorTrial, subject: TensorSubject, lane: str | None = None) -> TensorTrial:
    """The trial with another subject, or on another lane."""
    lane = lane or trial.lane.name
    target = trial.target if subject is trial.adapter else f"{controls.__name__}:{subject.name}"
    opened = trial.lane if lane == trial.lane.name else open_lane(lane)
    cache = trial.cache.setdefault(("trial", subject.name, lane), {})
    return replace(trial, adapter=subject, target=target, lane=opened, cache=cache)


def overrule(trial: TensorTrial, case: Case, failure: Failure, rerun: Rerun) -> Failure | None:
    file = (failure.finding.blame or "").rpartition(":")[0]
    if file and not is_own_file(file, traits_of(trial).kind):
        failure.finding.blame = None
    if trial.adapter.unwrap is None and _has_real_layout(trial, case, failure, rerun):
        return None
    if trial.adapter.unwrap is None and _needs_values(trial, case, failure, rerun):
        why = "only the values, which the subject lacks, make the call an error"
        return Failure(NotExercised(why))
    if held := _held_tensor_that_fails_alike(trial, case, failure, rerun):
        inherited = Inherited.instead_of(
            failure.finding, f"the plain tensor that it holds in {held}"
        )
        return replace(failure, finding=inherited)
    if _wrap_did_not_repeat(trial, case, failure):
        return Failure(NotExercised(DOES_NOT_REPEAT))
    return failure


def _wrap_did_not_repeat(trial: TensorTrial, case: Case, failure: Failure) -> bool:
    """Whether plain torch may have started from other values than the subject held.

    The traits catch a wrap that never repeats. This catches one that does not for some dtype or
    variant, or that depends on what it has wrapped before, as a calibrating quantizer does.
    """
    if failure.difference is None or failure.difference.in_own_run or case.ranks or case.earlier:
        return False

    def rounded_operands(trial: TensorTrial) -> list[Tensor]:
        side: Any = trial.side(trial, case, True)
        execute(side)
        return list(side.rounded)

    remembered = rounded_operands(trial)
    if not remembered:
        return False
    anew = rounded_operands(replace(trial, cache={"traits": traits_of(trial)}))
    return len(remembered) != len(anew) or not all(map(same_values, remembered, anew))


def _has_real_layout(trial: TensorTrial, case: Case, failure: Failure, rerun: Rerun) -> bool:
    """Whether the subject has a real result's layout, where torch's meta kernel has another."""
    aspect = failure.difference.aspect if failure.difference else None
    if trial.lane.name != "meta" or aspect not in ("shape", "dtype", "strides"):
        return False
    meta = rerun(_with(trial, controls.plain_meta, "cpu"), case)
    differs_there = any(other.signature[:3] == failure.signature[:3] for other in meta)
    return differs_there and not rerun(_with(trial, trial.adapter, "cpu"), case)


def _needs_values(trial: TensorTrial, case: Case, failure: Failure, rerun: Rerun) -> bool:
    """Whether torch's own meta tensors stop at the call for want of data."""
    if failure.signature != ("no error",) or not case.rules.oracle:
        return False
    seen = replace(case, rules=replace(case.rules, raises=False, oracle=False))
    errors = rerun(_with(trial, controls.plain_meta), seen)
    return any("meta" in error.finding.message.lower() for error in errors)


def _held_tensor_that_fails_alike(
    trial: TensorTrial, case: Case, failure: Failure, rerun: Rerun
) -> str | None:
    """torch can do less with some dtypes, such as pickling float8. A wrapper inherits that."""
    subject = trial.adapter
    is_wrapper = has_torch_dispatch(traits_of(trial).kind)
    if not is_wrapper or failure.error is None or failure.finding.blame or case.ranks:
        return None
    alone = replace(case, rules=replace(case.rules, oracle=False))
    for name in traits_of(trial).odd_inner_tensors:

        def inner(plain: Tensor, name: str = name) -> Tensor:
            held: Tensor = getattr(subject.wrap(plain), name)
            return held

        holder = _with(trial, replace(controls.plain, name=f"inner {name}", wrap=inner))
        holder.cache["traits"] = Traits()  # it has another dtype, which is no fault here
        if any(other.signature == failure.signature for other in rerun(holder, alone)):
            return name
    return None
