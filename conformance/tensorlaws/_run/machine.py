"""How many workers this machine has room for."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

# A worker with torch's OpInfo database and its compiler, and the ranks that it may start.
_BYTES_OF_A_WORKER = 1536 * 2**20
# Each worker makes OpInfo's samples anew, and the longest law bounds the time anyway.
_MOST_WORKERS = 16


def default_workers(lanes: Sequence[str], root: Path = Path("/")) -> int:
    """One for each core that this process may use, as far as its memory goes."""
    if "cuda" in lanes:  # laws measure and exhaust the memory of the one GPU
        return 1
    limits = [_MOST_WORKERS, *_core_limits(root)]
    limits += [free // _BYTES_OF_A_WORKER for free in _memory_limits(root)]
    return max(1, min(limits))


def _core_limits(root: Path) -> Iterator[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    yield len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota, period = _words(group / "cpu.max") or version_1 or ("max", "")
        if quota.isdecimal():  # "max" and -1 stand for no limit
            yield math.ceil(int(quota) / int(period))


def _memory_limits(root: Path) -> Iterator[int]:
    words = _words(root / "proc/meminfo")
    if "MemAvailable:" in words:
        yield int(words[words.index("MemAvailable:") + 1]) * 1024
    elif "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from (int(word) for word in _words(group / name) if word.isdecimal())


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in both versions of cgroups.

    A container sees its own group as the top one, so the folders below that may be absent.
    """
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (top / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:  # this system has no such limit
        return []
