"""Run a program on one side, and compare two runs."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Finding, Refused, Unfit, Wrong, summary
from tensorlaws._subjects.tensor import TensorSubject
from tensorlaws._tensor import controls
from tensorlaws._tensor.oracle import Oracle
from tensorlaws._tensor.program import Program
from tensorlaws._tensor.seen import TOLERANCES, Comparison, Difference
from tensorlaws._tensor.sides import Side


@dataclass
class Run:
    seen: list[tuple[int, Any]] = field(default_factory=list)  # each yield's line and record
    error: Exception | None = None
    line: int = 0  # where the error came
    precision: float = 0.0


@dataclass(frozen=True)
class Failure:
    """How a subject departed from the oracle. Equal signatures mean in the same way."""

    finding: Finding
    signature: tuple[Any, ...]
    aspect: str = ""
    lost_write: bool = False


def execute(program: Program, side: Side, seed: int) -> Run:
    run = Run()
    _seed(side.device, seed)
    try:
        inputs = program.build_inputs(side.device)
    except NotImplementedError as error:
        raise Unfit(f"the lane cannot build the inputs: {summary(error)}") from error
    run.precision = max((TOLERANCES.get(t.dtype, 0) for t in inputs.values()), default=0)
    first_line = program.function.__code__.co_firstlineno
    # Entering the grad mode puts it back afterwards, whatever the subject did to it.
    with torch.enable_grad(), side.subject.context():
        try:
            inputs = {n: t if n in program.wrap else side.lift(t) for n, t in inputs.items()}
            steps: Any = program.function(side, **inputs)
            inputs.clear()  # so that a program can drop the last reference to one
            with contextlib.closing(steps):
                for value in steps:
                    run.line = steps.gi_frame.f_lineno - first_line
                    run.seen.append((run.line, side.observe(value, program.strides, program.flags)))
        except UsageError:
            raise
        except Exception as error:
            run.error = error
            frame = error.__traceback__
            while frame is not None:
                if frame.tb_frame.f_code is program.function.__code__:
                    run.line = frame.tb_lineno - first_line
                frame = frame.tb_next
    return run


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed costs more than most cases
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device.type).manual_seed_all(seed)


def departure(
    program: Program, subject: TensorSubject, device: torch.device, seed: int
) -> Failure | None:
    """The subject's first departure from plain torch. Raises if the case cannot be judged."""
    oracle, side = Oracle(subject, device), Side(subject, device)
    want = Run() if program.alone else execute(program, oracle, seed)
    if isinstance(want.error, Finding):
        raise want.error
    if want.error is not None and not program.raises:
        raise Unfit(f"plain torch rejects the case: {summary(want.error)}")
    if want.error is None and program.raises and not program.alone:
        raise Unfit("plain torch accepts the case")

    side.lossy = oracle.rounding > 0
    got = execute(program, side, seed)
    given = [bound for op, bound in subject.tolerance.items() if op in (program.op, *program.ops)]
    tolerance = max(given, default=subject.tolerance.get("*"))
    rules = Comparison(
        tolerance, want.precision, oracle.rounding, side.homes, program.values, program.flags
    )
    for (line, came), (_, right) in zip(got.seen, want.seen, strict=False):
        if came is NotImplemented and right is not NotImplemented:
            refusal = Refused(f"{program.call_at(line)} gave NotImplemented")
            return Failure(refusal, ("refused",), "error")
        if difference := rules.first(came, right):
            return _differs(program, line, difference, oracle)
    if got.error is not None:
        if program.raises and type(got.error) is type(want.error):
            return None
        return _raised(program, subject, got)
    if program.raises:
        if subject.unwrap is None and not program.alone and _needs_values(program, device, seed):
            raise Unfit("only the values, which the subject lacks, make the call an error")
        right = summary(want.error) if want.error else "an error"
        message = f"{program.call} raised nothing; plain torch raises {right}"
        return Failure(Wrong(message), ("no error",), "no error")
    return None


def _needs_values(program: Program, device: torch.device, seed: int) -> bool:
    """Whether torch's own meta tensors stop at the call for want of data."""
    error = execute(program, Side(controls.plain_meta, device), seed).error
    return "meta" in str(error).lower()


def _differs(program: Program, line: int, difference: Difference, oracle: Oracle) -> Failure:
    aspect, values = difference.aspect, difference.values
    noun = "" if aspect in ("", "values", "type") else f"{aspect} "
    where = f" at {difference.path}" if difference.path else ""
    message = (
        f"{program.call_at(line)} gave {noun}{difference.got}{where}; "
        f"plain torch gives {difference.want}"
    )
    unchanged = values is not None and any(
        old.shape == values.shape and old.dtype == values.dtype and old.cpu().equal(values)
        for old in oracle.initial[:1]
    )
    if difference.got == "None" and program.call_at(line).endswith(".grad"):
        aspect = "requires_grad"
    signature = (line, difference.path, aspect, difference.got if values is None else None)
    return Failure(Wrong(message), signature, aspect, unchanged and "in-place" in program.promises)


def _raised(program: Program, subject: TensorSubject, got: Run) -> Failure | None:
    error, call = got.error, program.call_at(max(got.line, 1))
    assert error is not None
    if isinstance(error, Wrong):
        cause = error.cause and error.cause + " in the source" * call.endswith("then x")
        return Failure(Wrong(f"{call} {error.message}", cause), (got.line, "state"), "state")
    if isinstance(error, Finding):
        raise error
    finding = subject._judge_error(error, call)
    if program.raises and finding.verdict == "crash":
        return None
    finding.__cause__ = error
    return Failure(finding, ("error", type(error), str(error)[:30]), "error")
