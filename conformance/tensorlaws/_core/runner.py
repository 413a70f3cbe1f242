"""Run a case on each side, and list the ways in which the subject differs from plain torch."""

import contextlib
import copy
import functools
import inspect
import os
import re
import tempfile
import traceback
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from tensorlaws._core.case import Case, Evaluated, Fragment, Group, Value
from tensorlaws._core.compare import Same
from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import (
    Crash,
    Finding,
    NotExercised,
    Refused,
    RejectedByTorch,
    Wrong,
    finding_for,
    summary,
)
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._core.symptom import with_symptom
from tensorlaws._core.trial import Failure, Run, Side, Trial
from tensorlaws._private.global_state import UNRESTORABLE, GlobalStateKept


class UnusableProcess(BaseException):
    """A case has left this process unfit for another. ``failure`` is that case's outcome."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def execute(side: Side[Any], seed: int | None = None) -> Run:
    """Run the side's case, and put back whatever global state it changed."""
    run = Run(comparison=side.comparison)
    fixed = [read() for read in UNRESTORABLE]
    with contextlib.nullcontext() if side.is_plain else GlobalStateKept():
        _play(side, run, side.trial.torch_seed if seed is None else seed)
    if fixed != [read() for read in UNRESTORABLE]:
        left_on = Wrong("left inference mode on, or __torch_function__ off", "a mode is left on")
        raise UnusableProcess(Failure(left_on, 2**30, died=True))
    if side.trial.lane.name in ACCELERATORS and side.trial.lane.is_poisoned():
        said = f" ({run.failure.finding.message})" if run.failure else ""
        kind = NotExercised if side.is_plain else Crash
        problem = f"left the device unusable{' in plain torch' * side.is_plain}{said}"
        raise UnusableProcess(Failure(kind(problem), 2**30, died=True))
    return run


def _play(side: Side[Any], run: Run, seed: int) -> None:
    function = side.case.function
    code, reading = side.case.code, False
    _seed(side.device, seed)
    try:
        inputs = {
            name: value.make(side.device) if isinstance(value, Value) else value
            for name, value in side.case.inputs.items()
        }
    except (RuntimeError, TypeError) as error:
        run.failure = Failure(
            NotExercised(f"the lane cannot build the case's inputs: {summary(error)}")
        )
        return
    try:
        with side.context():
            steps = _start(side, function, inputs, seed)
            try:
                for value, line in steps:
                    reading = True
                    run.seen.append((line, side.record(_as_yielded(side.case, value))))
                    reading = False
                    del value  # so that the program can drop the last reference to it
            finally:
                steps.close()
    except UsageError:
        raise
    except BaseException as error:  # SystemExit too; Ctrl-C goes to the supervisor, not here
        in_program = [n for f, n in traceback.walk_tb(error.__traceback__) if f.f_code is code]
        at = line if reading else in_program[0] - code.co_firstlineno if in_program else 0
        run.failure = _failure_from(error, side, at, len(run.seen), reading)


def _start(
    side: Side[Any], function: Any, inputs: dict[str, Any], seed: int
) -> Generator[tuple[Any, int], None, None]:
    """Each value that the program yields or returns, with its line."""
    given = side.case.inputs
    for position, (name, value) in enumerate(given.items()):
        if isinstance(value, Value):
            if name in side.case.wrap:  # so that a wrap that rounds at random does so alike
                _seed(side.device, seed + 2 + position)
            inputs[name] = side.prepare(name, inputs[name])
    _seed(side.device, seed + 1)  # wrapping may have drawn random numbers on one side only
    inputs["subject"] = side
    code = side.case.code
    if side.case.rules.is_drawn_law:
        inputs |= {name: copy.deepcopy(v) for name, v in given.items() if _is_constant(v)}
    result = function(**{name: _argument(name, inputs) for name in _parameters(code)})
    inputs.clear()  # so that the program can drop the last reference to one
    if not inspect.isgenerator(result):
        yield result, _last_line(code)
        return
    try:
        for value in result:
            held = [value]
            del value
            frame: Any = result.gi_frame  # a decorator's, if the program has one
            line = frame.f_lineno - code.co_firstlineno
            yield held.pop(), line if frame.f_code is code else _last_line(code)
    finally:
        result.close()


def _argument(name: str, inputs: dict[str, Any]) -> Any:
    value = inputs[name]
    if isinstance(value, Evaluated):
        return value.function(*[_argument(part, inputs) for part in value.defaults])
    if isinstance(value, Fragment):
        return value.bind(inputs)
    return [inputs[member] for member in value] if isinstance(value, Group) else value


def _is_constant(value: Any) -> bool:
    return not isinstance(value, Value | Fragment | Group)


def _as_yielded(case: Case, value: Any) -> Any:
    if case.rules.oracle or not case.rules.is_drawn_law or value is None:
        return value
    if type(value) is not tuple or len(value) != 2:
        raise UsageError(
            f"{case.function.__name__} has no plain run to be compared with, "
            "so it must assert, or yield pairs such as `yield got, want`"
        )
    return Same(*value)


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


@functools.cache
def _last_line(code: CodeType) -> int:
    return max(line or 0 for *_, line in code.co_lines()) - code.co_firstlineno


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed costs more than most cases
    if device.type in ACCELERATORS:
        torch.get_device_module(device.type).manual_seed_all(seed)


def _failure_from(error: Any, side: Side[Any], line: int, index: int, reading: bool) -> Failure:
    if isinstance(error, Finding):
        # A copy, as the error's frames would keep the case's tensors alive, and laws count memory.
        finding = type(error)(error.message, error.cause, error.message_is_complete)
        finding.blame, finding.missing_op = error.blame, error.missing_op
        behind = type(error.__cause__).__name__ if error.__cause__ else None
        signature = line, error.cause or error.message
        return Failure(finding, line, index, signature=signature, error_behind=behind)
    if side.is_plain:
        finding = NotExercised(summary(error))
    elif side.case.rules.is_drawn_law and _is_laws_assertion(error, side.case.code):
        finding = Wrong(
            f"does not hold{summary(error).removeprefix('AssertionError').rstrip(': ')}"
        )
    else:
        finding = finding_for(error, side.adapter.refusals, is_own=side.is_own_file)
        finding.message = "returned, then unwrap " * reading + finding.message
    # Messages name the subject's class, and numbers that depend on its values.
    words = re.sub(r"\d+|<.*|\b\w*[a-z][A-Z]\w*", "", str(error)[:200])[:30]
    kind = type(error).__name__
    return Failure(finding, line, index, None, kind, reading, signature=(kind, words))


def _is_laws_assertion(error: BaseException, code: CodeType) -> bool:
    """Whether the law asserted, itself or in a helper, as opposed to the subject in a hook."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not isinstance(error, AssertionError) or code not in codes:
        return False
    called = codes[codes.index(code) :]
    in_hook = any(each.co_name.startswith("__") for each in called)
    is_testing = f"{os.sep}testing{os.sep}" in called[-1].co_filename  # torch's or numpy's
    return is_testing or (not in_hook and called[-1].co_filename == code.co_filename)


def mismatches(trial: Trial[Any], case: Case) -> list[Failure]:
    """Each wrong value that the subject yields, and then the error that ends its run."""
    if death := trial.announce(f"{case.id} {trial.adapter.name}"):
        return [death]
    if case.ranks or case.earlier:
        return _mismatches_with_folder(trial, case)
    return _mismatches_here(trial, case, trial.torch_seed, None, None)


def _mismatches_here(
    trial: Trial[Any], case: Case, seed: int, plain_folder: Path | None, folder: Path | None
) -> list[Failure]:
    want = _plain_run(trial, case, seed, 0, plain_folder)
    if idle := _why_not_exercised(case, want):
        return [idle]
    got = execute(trial.side(trial, case, False, 0, folder), seed)
    failures = list(_compare(case, got, want))
    if failures and failures[0].difference and case.rules.is_drawn_law and case.rules.oracle:
        again = _plain_run(trial, case, seed, 0, plain_folder)
        if unsteady := next(_compare(case, again, want), None):
            problem = (
                f"two runs on plain torch differ: the second {unsteady.finding.message}. Draw "
                "random values from strategies, and yield only what == or its parts can compare"
            )
            return [Failure(RejectedByTorch(problem))]
    return with_symptom(failures, got, want)


def _plain_run(trial: Trial[Any], case: Case, seed: int, rank: int, folder: Path | None) -> Run:
    if not case.rules.oracle:
        return Run()
    if folder is not None or case.rules.is_drawn_law:  # whose inputs may have no usable ==
        return execute(trial.side(trial, case, True, rank, folder), seed)
    key, run = trial.cache.get("last plain run", (None, None))
    if key is None or key != trial.side.oracle_key(trial, case):
        run = execute(trial.side(trial, case, True), seed)
        trial.cache["last plain run"] = trial.side.oracle_key(trial, case), run
    return run


def _why_not_exercised(case: Case, want: Run) -> Failure | None:
    """Why the plain run leaves nothing to judge."""
    failure = want.failure
    if failure is None:
        accepted = case.rules.raises and case.rules.oracle
        return Failure(NotExercised("plain torch accepts the case")) if accepted else None
    if failure.error is None:  # the program, or the making of its inputs, raised a finding
        return failure
    if case.rules.raises:
        return None
    return Failure(RejectedByTorch(f"plain torch rejects the case: {failure.finding.message}"))


def _compare(case: Case, got: Run, want: Run, cut_short: bool = False) -> Iterator[Failure]:
    comparison = replace(got.comparison, rounding=want.comparison.rounding)
    for index, (line, came) in enumerate(got.seen):
        if index >= len(want.seen) and not isinstance(came, Same):
            continue
        right = want.seen[index][1] if index < len(want.seen) else None
        if came is NotImplemented and right is not NotImplemented:
            yield Failure(Refused("gave NotImplemented"), line, index)
            return
        if found := comparison.first(came, right):
            oracle = "it should be" if found.in_own_run else "plain torch gives"
            wrong = Wrong(f"gave {found}; {oracle} {found.want}")
            shown = None if found.aspect == "values" else found.got
            signature = (index, found.path, found.aspect, shown)
            yield Failure(wrong, line, index, found, signature=signature)
    ending, right_ending = got.failure, want.failure
    if ending is not None:
        answered = ending.error is not None and not ending.in_reading
        expected = case.rules.raises and (
            ending.verdict == "crash" or (right_ending and right_ending.error == ending.error)
        )
        if not (answered and (expected or (case.rules.may_raise and got.seen))):
            yield ending
    elif case.rules.raises:
        right = right_ending.finding.message if right_ending else "an error"
        problem = Wrong(f"raised nothing; plain torch raises {right}")
        line = right_ending.line if right_ending else _last_line(case.code)
        yield Failure(problem, line, len(got.seen), signature=("no error",))
    elif case.rules.oracle and len(got.seen) != len(want.seen) and not cut_short:
        problem = Wrong(f"yielded {len(got.seen)} values; plain torch yields {len(want.seen)}")
        yield Failure(problem, _last_line(case.code), signature=("count",))


def _mismatches_with_folder(trial: Trial[Any], case: Case) -> list[Failure]:
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as own:
        # Each part has its own seed, so that one that loads starts from other weights.
        for seed, part in enumerate(filter(None, [case.earlier, case]), trial.torch_seed):
            run_part = _mismatches_on_ranks if part.ranks else _mismatches_here
            if failures := run_part(trial, part, seed, Path(plain), Path(own)):
                return failures if part is case else [_in_earlier(failures[0])]
    return []


def _in_earlier(failure: Failure) -> Failure:
    finding = failure.finding
    finding.message, finding.message_is_complete = f"the program that saves {finding.message}", True
    return failure


def _mismatches_on_ranks(
    trial: Trial[Any], case: Case, seed: int, plain_folder: Path, folder: Path
) -> list[Failure]:
    """Each rank must see what one plain process sees when it plays that rank."""
    wants = [_plain_run(trial, case, seed, rank, plain_folder) for rank in range(case.ranks)]
    if idle := next(filter(None, (_why_not_exercised(case, want) for want in wants)), None):
        return [idle]
    assert trial.on_ranks is not None
    runs = trial.on_ranks(trial, case, seed, folder)
    cut_short = case.rules.may_raise or any(run.failure for run in runs)
    failures = {
        # Only a wrong value has a symptom here: which error a rank meets depends on timing.
        rank: with_symptom([failure], got, want)[0] if failure.difference else failure
        for rank, (got, want) in enumerate(zip(runs, wants, strict=True))
        if (failure := next(_compare(case, got, want, cut_short), None))
    }
    return [_gravest(failures, case.ranks)] if failures else []


def _gravest(failures: dict[int, Failure], size: int) -> Failure:
    """One rank's fault soon reaches the others, so the earliest wrong value or a death leads."""

    def gravity(failure: Failure) -> tuple[Any, ...]:
        is_wrong = failure.verdict == "wrong"
        return not is_wrong, failure.index * is_wrong, not failure.died, not failure.is_fault

    first = min(failures.values(), key=gravity)
    ranks: dict[str, list[str]] = {}
    for rank, failure in failures.items():
        if gravity(failure) == gravity(first):
            ranks.setdefault(failure.finding.message, []).append(str(rank))
    told = [
        f"on rank{'s' * (len(numbers) > 1)} {', '.join(numbers)} of {size} {message}"
        for message, numbers in ranks.items()
    ]
    first.finding.message = "\n".join(told[:4])
    return first
