"""What is ordered before what.

Every op runs at once, but is judged as if it had only been queued. A stream numbers its ops with
ticks and knows up to which tick of other streams it has waited (a vector clock). Two accesses race
when they share a byte, one of them writes, and no wait lies between them. No timing is involved,
so a program gets the same verdict on every run.
"""

import threading
from typing import NamedTuple

from tensorlaws.sim._regions import Region, overlap

# Guards all of the device's bookkeeping. Reentrant, since a tensor can die at any point.
lock = threading.RLock()


class RaceError(RuntimeError):
    """Two ops touched the same memory, at least one wrote, and no wait orders them."""

    __module__ = "tensorlaws.sim"


Clock = dict["Timeline", int]

busy: set["Timeline"] = set()  # those with work that the host has not waited for


class Timeline:
    """The queue of one stream."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tick = 0  # of the last op queued
        self.finished = 0  # the host has waited for all ops up to this tick
        self.waited: Clock = {}
        # The last access by each stream to memory that went back to this stream's pool.
        # Replaced, never changed: each allocation keeps the one it started with.
        self.freed: dict[Timeline, Access] = {}

    def queue(self, op: str, sharers: tuple["Timeline", ...] = ()) -> "Access":
        with lock:
            self.tick += 1
            busy.add(self)
            return Access(self, self.tick, op, sharers)

    def now(self) -> Clock:
        """All that has happened once the ops queued so far have run."""
        return {**self.waited, self: self.tick}

    def wait(self, clock: Clock) -> None:
        with lock:
            merged = dict(self.waited)
            for timeline, tick in clock.items():
                merged[timeline] = max(tick, merged.get(timeline, 0))
            self.waited = {other: tick for other, tick in merged.items() if tick > other.finished}

    def horizon(self, other: "Timeline") -> int:
        """The last tick of another stream that is sure to come before this one's next op."""
        return max(other.finished, self.waited.get(other, 0))


HOST = Timeline("the host")  # queues nothing and waits only by finishing others


class Access(NamedTuple):
    timeline: Timeline
    tick: int
    op: str
    sharers: tuple[Timeline, ...] = ()  # streams on which autograd would record the op's tensors


def finish(clock: Clock) -> None:
    """The host waits."""
    with lock:
        for timeline, tick in clock.items():
            timeline.finished = max(timeline.finished, tick)
            if timeline.finished == timeline.tick:
                busy.discard(timeline)


class History:
    """The accesses to one storage, by stream, oldest first. Callers hold the lock."""

    __slots__ = ("by_stream",)
    _PRUNE_EVERY = 256

    def __init__(self) -> None:
        self.by_stream: dict[Timeline, dict[tuple[Region, bool], Access]] = {}

    def check(self, access: Access, region: Region, writes: bool) -> None:
        for timeline, entries in list(self.by_stream.items()):
            if timeline is access.timeline:
                continue
            if next(reversed(entries.values())).tick <= timeline.finished:
                del self.by_stream[timeline]
                continue
            horizon = access.timeline.horizon(timeline)
            for (touched, wrote), earlier in reversed(entries.items()):
                if earlier.tick <= horizon:
                    break
                if (writes or wrote) and overlap(region, touched):
                    raise RaceError(_describe(access, writes, region, earlier, wrote))

    def add(self, access: Access, region: Region, writes: bool) -> None:
        entries = self.by_stream.setdefault(access.timeline, {})
        key = region, writes
        repeated = entries.pop(key, None)
        entries[key] = access
        if repeated is None and len(entries) % self._PRUNE_EVERY == 0:
            finished = access.timeline.finished
            for stale in [key for key, old in entries.items() if old.tick <= finished]:
                del entries[stale]


def _describe(access: Access, writes: bool, region: Region, earlier: Access, wrote: bool) -> str:
    remedy = (
        "Call synchronize() on that stream, or on an event recorded after it, first."
        if access.timeline is HOST
        else "Order them with wait_stream() or wait_event()."
    )
    return (
        f"{access.op} on {access.timeline.name} {'writes' if writes else 'reads'} a tensor of "
        f"shape {tuple(region[1])} that {earlier.op} on {earlier.timeline.name} may still be "
        f"{'writing' if wrote else 'reading'}. {remedy}"
    )
