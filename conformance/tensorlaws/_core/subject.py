"""What every kind of subject has: a name, waivers, known bugs and refusals."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NoReturn

import torch

from tensorlaws._core.errors import UsageError
from tensorlaws._core.findings import Finding, finding_for

KNOWN_KEY = re.compile(r"(?P<law>[\w.]+)(\[(?P<op>[^\]]+)\])?(@(?P<lane>\w+))?")


@dataclass(frozen=True, kw_only=True, eq=False)
class Subject:
    _kind: ClassVar[str]  # as a law's ``kind`` names it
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
        if not all(isinstance(op, str) for op in self.requires):
            self._reject(f"requires holds the names of ops, not {self.requires!r}")

    def _reject(self, problem: str) -> NoReturn:
        raise UsageError(f"subject {self.name}: {problem}")

    def _suits(self, packed: bool, on_ranks: bool) -> bool:
        """Whether a law of this kind, with these options, can say anything of the subject."""
        return True

    def _takes(self, tensor: torch.Tensor) -> bool:
        """Whether the subject accepts the tensor."""
        return True

    def _try_out(self, device: torch.device) -> None:
        """Use the adapter once in the simplest way. An error here is the adapter's: exit 2."""

    def _judge_error(self, error: Exception, call: str = "") -> Finding:
        """An error from the subject's code, as a refusal or a crash."""
        return finding_for(error, self.refusals, call)
