"""The verdict on one subject, law, lane and op."""

from dataclasses import dataclass, field

# In the order that reports show them.
VERDICTS = ("wrong", "crash", "known", "inherited", "unsupported", "not_exercised", "pass")
FAULTS = ("wrong", "crash")


@dataclass(frozen=True)
class Symptom:
    """How a case fails: enough for a baseline to tell whether it fails worse than it did."""

    # All that differs from plain torch: "values", "shape", "dtype", "strides" and the like.
    # "error" says that the case raised, and "death" that it hung or killed its process.
    aspects: tuple[str, ...]
    places: int = 0  # how many of its results differ, or never came
    # |got - want| over the smaller of |got| and |want|, summed over those results.
    distance: float | None = None  # None if there are no numbers, or they do not repeat

    def __str__(self) -> str:
        distance = "-" if self.distance is None else f"{self.distance:.2g}"
        return f"{','.join(self.aspects)}/{self.places}/{distance}"

    @classmethod
    def parse(cls, text: str) -> "Symptom":
        """Raises ValueError, unless ``str`` made the text."""
        aspects, places, distance = text.rsplit("/", 2)
        return cls(
            (*aspects.split(","),), int(places), None if distance == "-" else float(distance)
        )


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
    symptoms: dict[str, Symptom] = field(default_factory=dict)  # of those cases, by ID
    extra: frozenset[str] = frozenset()  # the IDs of those tried because the class overrides the op
    seeded: bool = False  # the seed picks which cases its law has
    # Of a failing or inherited case: "values", "death" (a segfault or hang), "error" or "metadata".
    harm: str | None = None
    advice: str | None = None  # what to do about its cause; may have several lines
    statement: str | None = None  # of a user's own law, which only workers know
    # An example of each further cause among its cases. Each has the same key, and no outcomes.
    also: list["Result"] = field(default_factory=list)
    # How many cases were refused for want of each ATen op, such as "aten.exp.default".
    missing_ops: dict[str, int] = field(default_factory=dict)
    suite_error: str | None = None  # a traceback: tensorlaws failed, and the law was not finished

    @property
    def key(self) -> tuple[str, str, str, str | None]:
        return self.subject, self.law, self.device, self.op
