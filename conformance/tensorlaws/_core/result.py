"""The verdict on one subject, law, lane and op."""

from dataclasses import dataclass, field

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
    blame: str | None = None  # "path/to/file.py:LINE" in the subject's own code
    complexity: int = 0  # of the failing case; the least complex result heads its cause's entry
    # The verdict on each case that ran, by its ID, in the order of the law's cases.
    outcomes: dict[str, str] = field(default_factory=dict)
    # The IDs of the cases that are wrong or crash, by cause. A cause holds no line number or path.
    causes: dict[str, list[str]] = field(default_factory=dict)
    # How many cases were refused for want of each ATen op, such as "aten.exp.default".
    missing_ops: dict[str, int] = field(default_factory=dict)
    suite_error: str | None = None  # a traceback: tensorlaws failed, and the law was not finished

    @property
    def key(self) -> tuple[str, str, str, str | None]:
        return self.subject, self.law, self.device, self.op
