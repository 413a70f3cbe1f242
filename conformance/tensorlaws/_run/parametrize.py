"""Laws as pytest items, for users' own test files."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import check_lane
from tensorlaws._core.law import laws_for, matching
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.subject import Subject


def parametrize_with_laws(
    subjects: Subject | Iterable[Subject],
    *,
    devices: str | Sequence[str] = "cpu",
    profile: str = "quick",
    laws: str | Sequence[str] = "*",
    seed: int = 0,
    timeout: float | None = None,
    baseline: str | os.PathLike[str] | None = None,
) -> Callable[[Any], Any]:
    """Run a test once for each subject, lane and law::

        @parametrize_with_laws([my_subject])
        def test_laws(subject, law):
            law(subject)

    Cases run in a worker process, which imports the test's module to find the subjects,
    and any laws of its own.
    With a ``baseline`` from ``--save-baseline``, only what has got worse fails a test.
    """
    chosen = [subjects] if isinstance(subjects, Subject) else list(subjects)
    lanes = [devices] if isinstance(devices, str) else list(devices)
    if not all(isinstance(subject, Subject) for subject in chosen):
        raise UsageError(f"parametrize_with_laws takes subjects, not {chosen!r}")
    if profile not in PROFILES:
        raise UsageError(f"unknown profile {profile!r}: choose from {', '.join(PROFILES)}")
    globs = [laws] if isinstance(laws, str) else list(laws)
    caller = sys._getframe(1).f_globals
    if "__file__" not in caller:
        raise UsageError("parametrize_with_laws must be called from a file")
    _targets.declared[caller["__name__"]].extend(chosen)

    # pytest and the pool are imported here, so that `import tensorlaws` stays quick.
    import pytest

    from tensorlaws._report import baseline_file
    from tensorlaws._run import items, process
    from tensorlaws._run.jobs import Job
    from tensorlaws._run.known import check_known

    # A worker only looks for subjects, perhaps for the run that is to write the baseline.
    is_worker = process.own_template is not None
    earlier = None if baseline is None or is_worker else baseline_file.read(Path(baseline))

    def parameters() -> list[Any]:
        every_law = laws_for(caller)
        found, every_job = [], []
        for lane, subject in itertools.product(lanes, chosen):
            check_lane(lane)
            check_known(subject, every_law)
            target = f"{Path(caller['__file__']).resolve()}:{subject.name}"
            jobs = [
                Job(target, subject.name, law_id, lane, profile, seed, timeout)
                for law_id in matching(globs, every_law)
                if (law := every_law[law_id]).applies(subject, lane)
                and (law.is_asked_for(globs, profile) or law.must_work_for(subject))
            ]
            every_job += [(subject.name, lane, job.law) for job in jobs]
            found += [
                pytest.param(subject, item, id=f"{subject.name}-{lane}-{item.id}")
                for item in items.items_for(jobs, globs, earlier)
            ]
        if earlier is not None and every_job:
            earlier.check_fits(every_job)
        return found

    if not parameters():
        raise UsageError("no law applies to these subjects on these lanes")
    return pytest.mark.parametrize(("subject", "law"), _WhenCollected(parameters))


class _WhenCollected(Collection[Any]):
    """Parameters that are listed once the module is whole, so a law below the test counts too."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._list = functools.cache(make)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._list())

    def __len__(self) -> int:
        return len(self._list())

    def __contains__(self, item: object) -> bool:
        return item in self._list()
