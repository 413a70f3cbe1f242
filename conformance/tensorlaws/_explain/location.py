"""Where a case first goes wrong."""

from dataclasses import dataclass

EXPLAINED = 10_000  # added to the complexity of a case whose fault a simpler one has too


@dataclass(frozen=True)
class Location:
    cause: str | None = None
    blame: str | None = None  # "path:line" in the subject's own code
    complexity: int = 0  # grows with how much else ran
    advice: str | None = None  # how to mend it, if the place tells
    waiver: str | None = None  # the promise that it breaks, if that may be by design
    is_certain: bool = False  # the code there was seen to give a wrong result, or to raise
    mistake: str = "values"  # a key of ``mistake.HARM_OF``
    from_simpler: bool = False  # a simpler case fails too, and this is where that one does
