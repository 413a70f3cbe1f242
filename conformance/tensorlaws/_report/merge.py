"""Joining the reports of a run's shards, or of separate runs, into one."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import Result
from tensorlaws._report.files import read_report
from tensorlaws._report.model import Accepted, Job, Report, first_few, grouped, job_of

Parts = list[tuple[Path, Report]]


def merge(paths: Sequence[Path]) -> Report:
    parts = [(path, read_report(path)) for path in paths]
    _demand_alike(parts)
    results = _of_runs(parts) if parts[0][1].shard is None else _of_shards(parts)
    reports = [report for _, report in parts]
    accepted: dict[str, dict[str, Accepted]] = {}
    for report in reports:
        for subject, lanes in report.accepted.items():
            accepted.setdefault(subject, {}).update(lanes)
    return replace(
        reports[0],
        results=results,
        shard=None,
        lanes=list(dict.fromkeys(lane for report in reports for lane in report.lanes)),
        laws=[glob for glob in reports[0].laws if all(glob in other.laws for other in reports)],
        ops=list(dict.fromkeys(glob for report in reports for glob in report.ops)),
        rerun=any(report.rerun for report in reports),
        partial=next((report.partial for report in reports if report.partial), None),
        accepted=accepted,
        required={name: each for report in reports for name, each in report.required.items()},
        unreached={name: each for report in reports for name, each in report.unreached.items()},
        libraries={name: each for report in reports for name, each in report.libraries.items()},
    )


def _traits(report: Report) -> dict[str, object]:
    """What must be the same in all the parts of one report."""
    versions = dict(report.versions)
    for libraries in report.libraries.values():
        versions |= libraries
    if "python" in versions:  # the runners of one workflow differ in the patch release
        versions["python"] = ".".join(versions["python"].split(".")[:2])
    return {
        "seed": report.seed,
        "profile": report.profile,
        **{f"version of {name}": version for name, version in versions.items()},
        "source of tensorlaws": report.suite,
        "number of shards": report.shard.count if report.shard else "none",
        "choice of targets, lanes and laws": report.shard and report.shard.plan,
        "choice of ops": report.shard and (report.ops, report.rerun),
    }


def _demand_alike(parts: Parts) -> None:
    seen: dict[str, tuple[Path, object]] = {}
    for path, report in parts:
        for name, value in _traits(report).items():
            first, other = seen.setdefault(name, (path, value))
            if other != value:
                raise UsageError(f"{first} and {path} differ in their {name}: {other} and {value}")


def _of_shards(parts: Parts) -> list[Result]:
    shards: dict[int, tuple[Path, Report]] = {}
    for path, report in parts:
        assert report.shard is not None
        index, count = report.shard.index, report.shard.count
        if index in shards:
            raise UsageError(f"{shards[index][0]} and {path} are both shard {report.shard}")
        shards[index] = path, report
    if len(shards) < count:
        missing = (f"{i}/{count}" for i in range(1, count + 1) if i not in shards)
        raise UsageError(f"the run is incomplete: missing shard {first_few(missing, most=8)}")
    # Jobs were dealt out in turn, so this is the order of a run without shards.
    hands = [grouped(shards[index][1].results, job_of).values() for index in sorted(shards)]
    return [r for turn in itertools.zip_longest(*hands, fillvalue=()) for job in turn for r in job]


def _of_runs(parts: Parts) -> list[Result]:
    homes: dict[Job, Path] = {}
    for path, report in parts:
        for job in grouped(report.results, job_of):
            if job in homes:
                subject, lane, law = job
                raise UsageError(f"{homes[job]} and {path} both have {law} for {subject} on {lane}")
            homes[job] = path
    return [result for _, report in parts for result in report.results]
