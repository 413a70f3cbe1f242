"""The verdict on one program, and the decorator for laws that are made of programs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from tensorlaws._core.findings import Finding, Inherited, Refused, Waived
from tensorlaws._law import Cases, Trial, register
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor import controls
from tensorlaws._tensor.execution import Failure, departure
from tensorlaws._tensor.program import Program

TensorTrial = Trial[TensorSubject]
Builder = TypeVar("Builder", bound=Callable[[TensorTrial], Iterable[Cases]])


def program_law(law_id: str, packed: bool = False, **options: Any) -> Callable[[Builder], Builder]:
    """Register a function that gives programs. The options are ``Law``'s.

    Only laws marked ``packed`` apply to a weight that means something through its layer alone.
    """
    also = options.pop("when", lambda subject: True)

    def when(subject: TensorSubject) -> bool:
        return (packed or subject.module is None) and bool(also(subject))

    def decorate(build: Builder) -> Builder:
        register(law_id, build, kind=TensorSubject, cases=build, check=judge, when=when, **options)
        return build

    return decorate


def judge(trial: TensorTrial, program: Program) -> None:
    subject = trial.subject
    for promise in program.promises:
        if promise in subject.waives:
            raise Waived(f"waives {promise}: {subject.waives[promise]}")
    failure = departure(program, subject, trial.device, trial.seed)
    if failure is None or _corrects_meta(trial, program, failure):
        return
    finding = failure.finding
    if not isinstance(finding, Refused):
        controlled = program.inheritable and not program.alone
        if controlled and (control := _sharing_control(trial, program, failure)):
            raise Inherited(f"as for the control {control}: {finding.message}")
        finding.cause = _cause(trial, program, failure)
    raise finding


def _try(trial: TensorTrial, program: Program, subject: TensorSubject) -> Failure | None:
    try:
        return departure(program, subject, trial.device, trial.seed)
    except Finding:  # the case cannot be judged, so it explains nothing
        return None


def _corrects_meta(trial: TensorTrial, program: Program, failure: Failure) -> bool:
    """Whether the subject has a real result's layout, where torch's meta kernel has another."""
    if trial.device.type != "meta" or failure.aspect not in ("shape", "dtype", "strides"):
        return False
    cpu = torch.device("cpu")
    try:
        meta = departure(program, controls.plain_meta, cpu, trial.seed)
        if meta is None or meta.signature[:3] != failure.signature[:3]:
            return False
        return trial.subject.unwrap is None and not departure(
            program, trial.subject, cpu, trial.seed
        )
    except Finding:
        return False


def _sharing_control(trial: TensorTrial, program: Program, failure: Failure) -> str | None:
    for control in controls.controls_for(trial.subject):
        shared = _try(trial, program, control)
        # Each subject without data has its own way to say that an op needs values.
        both_raise = shared is not None and shared.aspect == failure.aspect == "error"
        if (shared and shared.signature == failure.signature) or (
            both_raise and control is controls.plain_meta
        ):
            return control.name
    return None


def _cause(trial: TensorTrial, program: Program, failure: Failure) -> str | None:
    """The simplest explanation: the line that raised, the wrap itself, a simpler call, or this."""
    if failure.finding.cause is not None:
        return failure.finding.cause
    if not (program.manual or callable(program.inputs)):
        body = f"yield {', '.join(program.wrap)}"
        wrapping = Program(body, program.inputs, program.wrap, strides=program.strides)
        if (broken := _try(trial, wrapping, trial.subject)) and broken.finding.verdict == "wrong":
            return "wrap"
    if failure.lost_write:
        return "writes have no effect"
    basis = program.basis
    if basis and (broken := _try(trial, basis, trial.subject)) and broken.aspect != "error":
        return _cause(trial, basis, broken)
    if failure.aspect == "requires_grad":
        return "requires_grad"
    return program.cause
