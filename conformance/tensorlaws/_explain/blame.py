"""Find where in the subject's own code a case goes wrong, in the way that suits its kind."""

import inspect
import re
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.findings import is_own_code
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain import handlers
from tensorlaws._explain.location import Location

# What one mistake of a recorder loses together has one cause.
_ASPECTS_BY_CAUSE = {
    "strides or offset": ("stride()", "storage_offset()"),
    "conj or neg bit": ("is_conj()", "is_neg()"),
    "values": ("values", "signs"),
    "containers": ("type", "keys", "length", "order", "value", "maxlen", "default_factory"),
}


def locate(trial: Trial[Any], case: Case, failure: Failure, mistake: str) -> Location:
    return _BY_KIND[trial.adapter._kind](trial, case, failure, mistake)


def _raising_line(failure: Failure) -> Location:
    """A recorder or a holder has no line that passes every call on, so one line is one bug."""
    if not (failure.finding.blame and failure.finding.cause):
        return Location()
    return Location(re.sub(r" \(\w*\) in ", " in ", failure.finding.cause, count=1))


def _in_recorder(trial: Trial[Any], case: Case, failure: Failure, mistake: str) -> Location:
    if case.cause or failure.difference is None:
        return _raising_line(failure)
    aspect = failure.difference.aspect
    cause = next((c for c, aspects in _ASPECTS_BY_CAUSE.items() if aspect in aspects), aspect)
    return Location(f"a replay has wrong {cause}")


def _in_holder(trial: Trial[Any], case: Case, failure: Failure, mistake: str) -> Location:
    """A case with a ``role`` judges one call, so a wrong result is the fault of that method."""
    adapter, role = trial.adapter, case.inputs.get("role")
    if failure.error or not isinstance(role, str):
        return _raising_line(failure)
    method = inspect.getattr_static(adapter._sample, adapter._spelling(role), None)
    code = getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)
    if failure.finding.blame or not (code and is_own_code(code.co_filename)):
        return Location(case.cause)
    return Location(case.cause, f"{code.co_filename}:{code.co_firstlineno}")


def _in_engine(trial: Trial[Any], case: Case, failure: Failure, mistake: str) -> Location:
    no_data = failure.difference and failure.difference.aspect == "is_meta"
    return Location("a meta tensor in place of data" if no_data else None)


_BY_KIND = {
    "tensor": handlers.locate,
    "recorder": _in_recorder,
    "state": _in_holder,
    "offload": _in_engine,
}
