"""What every kind of subject has: a name, waivers, known bugs and refusals."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NoReturn

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Finding, Refused, crash_from, summary

KNOWN_KEY = re.compile(r"(?P<law>[\w.]+)(\[(?P<op>[^\]]+)\])?(@(?P<lane>\w+))?")

# What torch and Python raise when every override answers NotImplemented, and how a message says
# in so many words that a call is not supported. torch's "unsupported operation:" is about memory
# that overlaps, and its "unsupported global" about a file that will not load.
_DECLINES = re.compile(
    r"no implementation found for|multiple dispatch failed|\bunsupported\b(?! operation:| global)"
    "|not (yet |currently )?(supported|implemented)"
    "|only (.{1,40} )?support|do(es)? ?n[o']t support",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Subject:
    _promises: ClassVar[tuple[str, ...]] = ()  # what this kind may waive
    _callables: ClassVar[tuple[str, ...]] = ()  # the fields that must be functions

    name: str
    waives: Mapping[str, str] = field(default_factory=dict)
    requires: Sequence[str] = ()
    known: Mapping[str, str] = field(default_factory=dict)
    refusals: Sequence[type[Exception] | str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise UsageError(f"a subject's name must be some text, not {self.name!r}")
        for option in self._callables:
            if not callable(getattr(self, option)):
                self._reject(f"{option} must be a function, not {getattr(self, option)!r}")
        for option in ("waives", "known"):
            reasons = getattr(self, option)
            if not isinstance(reasons, Mapping) or not all(
                isinstance(text, str) and text.strip() for pair in reasons.items() for text in pair
            ):
                self._reject(f"{option} must map each name to its reason, not be {reasons!r}")
        for promise in self.waives.keys() - set(self._promises):
            self._reject(f"{promise!r} is no promise to waive: choose from {list(self._promises)}")
        for key in self.known:
            if not KNOWN_KEY.fullmatch(key):
                self._reject(f"known has the key {key!r}: write law, law[op] or law[op]@lane")
        for option in ("requires", "refusals"):
            if not isinstance(getattr(self, option), list | tuple | set | frozenset):
                self._reject(f"{option} must be a list, not {getattr(self, option)!r}")
        for refusal in self.refusals:
            is_type = isinstance(refusal, type) and issubclass(refusal, Exception)
            if not (is_type or (isinstance(refusal, str) and refusal)):
                self._reject(f"refusals holds exception types and message parts, not {refusal!r}")

    def _reject(self, problem: str) -> NoReturn:
        raise UsageError(f"subject {self.name}: {problem}")

    def _try_out(self, device: torch.device) -> None:
        """Use the adapter once in the simplest way. An error here is the adapter's: exit 2."""

    def _judge_error(self, error: Exception, call: str = "the case") -> Finding:
        """An error from the subject's code, as a clean refusal or a crash."""
        text = str(error)
        if (
            isinstance(error, NotImplementedError)
            or (_DECLINES.search(text) and "NoneType" not in text)
            or any(r in text if isinstance(r, str) else isinstance(error, r) for r in self.refusals)
        ):
            return Refused(f"{call} raised {summary(error)}")
        return crash_from(error, call)
