"""The counters that a handle shows."""

import dataclasses


@dataclasses.dataclass
class Stats:
    """Live counters. A miss is a use of a chunk that had to start a copy, and a hit any other."""

    bytes_fetched: int = 0
    bytes_written_back: int = 0
    peak_resident_bytes: int = 0
    host_bytes: int = 0
    hits: int = 0
    misses: int = 0
    # Device memory of the model that the budget does not bound, as of the last `handle.stats`.
    outside_bytes: int = 0
