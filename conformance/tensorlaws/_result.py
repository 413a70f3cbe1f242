"""The verdict on one subject, law, lane and op."""

from dataclasses import dataclass

# In the order that reports show them.
VERDICTS = ("wrong", "crash", "known", "inherited", "unsupported", "not_exercised", "pass")
FAULTS = ("wrong", "crash")


@dataclass(frozen=True)
class Result:
    subject: str
    law: str
    device: str
    op: str | None
    verdict: str
    cases: int = 0  # cases that ran
    message: str = ""
    repro: str | None = None  # the path that the script is written to
    script: str | None = None  # the script's text
    cause: str | None = None  # results of one subject with one cause share an entry
    fails: bool = False  # a fault, a refused required op, or a known bug that is gone

    @property
    def key(self) -> tuple[str, str, str, str | None]:
        return self.subject, self.law, self.device, self.op
