"""How hard a run tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    name: str
    samples: int | None  # OpInfo samples of each op; None takes all
    effort: int  # multiplies the number of examples that each drawn law asks for
    timeout: float  # seconds that one case may take


PROFILES = {
    "quick": Profile("quick", samples=3, effort=1, timeout=30),
    "full": Profile("full", samples=None, effort=20, timeout=120),
}
SEARCH = Profile("explore", samples=None, effort=1, timeout=30)  # no choice of ``--profile``
