"""What to do about a fault: mend it, or tell the adapter that it is by design."""

import json
import re
from collections.abc import Collection
from typing import Any

from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain.location import Location

_WAIVER_OF = {"strides": "strides", "requires_grad": "gradients", "class": "class"}
_REASONS = {
    "strides": "it has a layout of its own",
    "gradients": "it is for inference",
    "aliasing": "its views are copies",
    "in-place": "it cannot be written to",
    "class": "ops give plain tensors",
}
_NO_GRADIENT = re.compile(r"gave None|does not require grad")
_MENDS = {
    "values": "give plain torch's result, or raise NotImplementedError for such a call",
    "state": "carry the state over to the result",
    "death": "raise an error before the call reaches torch's kernel",
    "error": "handle this call, or raise NotImplementedError to refuse it",
    "no error": "check the arguments, and raise as plain torch does",
    "dtype": "give the result plain torch's dtype",
    "device": "give the result plain torch's device",
    "strides": "pass the strides and the storage offset on",
    "requires_grad": "keep the result in the autograd graph just when plain torch does",
    "identity": "return the operand itself, where plain torch does",
    "class": "wrap the result in the class",
    "flag": "answer as plain torch does",
}


def advice_for(
    trial: Trial[Any], failure: Failure, location: Location, promises: Collection[str | None]
) -> str:
    """``promises`` are those whose waiver would leave the failing case out."""
    if location.advice:
        return location.advice
    mend, message = _MENDS[location.mistake], failure.finding.message
    waiver = location.waiver or _WAIVER_OF.get(location.mistake)
    if waiver is None and _NO_GRADIENT.search(message):
        waiver = "gradients"
    if waiver is None and trial.adapter._kind != "tensor":
        waiver = next((promise for promise in promises if promise), None)
    if waiver and waiver in trial.adapter._promises and (waiver in promises or waiver == "class"):
        option = f"waives={json.dumps({waiver: _REASONS.get(waiver, 'the reason')})}"
    elif words := _words_of_a_refusal(failure):
        option = f"refusals={json.dumps([words])}"
    elif location.cause == "wrap" and location.mistake == "error":
        option = "an `accepts` that is false for such tensors"
    else:
        return mend
    return f"{mend}; if it is by design, add to the adapter: {option}"


def _words_of_a_refusal(failure: Failure) -> str | None:
    """The start of an error that the blamed line raises on purpose, up to its first number."""
    finding = failure.finding
    if failure.verdict != "crash" or not re.search(r": (raise|assert)\b", finding.cause or ""):
        return None
    words = re.search(r"raised \w+: ([A-Za-z][A-Za-z_ ,'`-]{8,60})\b", finding.message)
    return words[1].removesuffix(" at").strip() if words else None
