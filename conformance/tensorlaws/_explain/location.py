"""Where a case first goes wrong."""

from dataclasses import dataclass

EXPLAINED = 10_000  # added to the complexity of a case whose fault a simpler one has too


@dataclass(frozen=True)
class Location:
    cause: str | None = None
    blame: str | None = None  # "path:line" in the subject's own code
    complexity: int = 0  # grows with how much else ran
    from_simpler: bool = False  # a simpler case fails too, and this is where that one does
