"""The kind of mistake that a failing case shows, in one word, and the harm that it does."""

import re

from tensorlaws._core.case import Case
from tensorlaws._core.trial import Failure
from tensorlaws._explain.listing import failing_statement

HARM_OF = {
    "values": "values",
    "state": "values",  # a scale or a label is lost or changed
    "death": "death",
    "error": "error",
    "no error": "metadata",  # no valid program meets it
    "dtype": "metadata",
    "device": "metadata",
    "strides": "metadata",
    "requires_grad": "metadata",
    "identity": "metadata",  # an op returns another object than its operand
    "class": "metadata",
    "flag": "metadata",  # such as is_shared()
}
_OF_ASPECT = {
    "strides": "strides",
    "stride()": "strides",
    "storage offset": "strides",
    "storage_offset()": "strides",
    "dtype": "dtype",
    "unwrapped dtype": "dtype",
    "device": "device",
    "requires_grad": "requires_grad",
}
# For a value that is no tensor, only the expression that gave it tells what it is.
_OF_EXPRESSION = {
    r"\b(stride|storage_offset|is_contiguous)\(": "strides",
    r"\.(requires_grad|is_leaf|grad_fn)\b": "requires_grad",
    r"\b(type|isinstance)\(|\.__class__": "class",
    r"\bstate(_after_cast)?\(": "state",
    r" is (?!None|not None)": "identity",
    r"\.is_\w+|\._version|version_of\(": "flag",
}


def mistake_of(case: Case, failure: Failure) -> str:
    if failure.died:
        return "death"
    if failure.verdict == "crash" or (failure.verdict == "inherited" and failure.error):
        return "error"
    if failure.signature == ("no error",):
        return "no error"
    if (found := failure.difference) is None:
        return "values"
    if found.aspect in _OF_ASPECT:
        return _OF_ASPECT[found.aspect]
    if found.aspect == "value" or found.in_own_run:
        statement = failing_statement(failure.shown_by or case, failure)
        for pattern, mistake in _OF_EXPRESSION.items():
            if re.search(pattern, statement):
                return mistake
    return "values"
