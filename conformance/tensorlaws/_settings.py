"""How hard a run tries, and the error for a run that cannot start."""

from dataclasses import dataclass


class UsageError(Exception):
    """The command or the adapter is wrong, so nothing can be said about the subject."""


@dataclass(frozen=True)
class Profile:
    name: str
    samples: int | None  # OpInfo samples of each op; None takes all
    examples: int  # Hypothesis examples of each drawn law
    timeout: float  # seconds that one case may take


PROFILES = {
    "quick": Profile("quick", samples=3, examples=25, timeout=60),
    "full": Profile("full", samples=None, examples=500, timeout=300),
}
