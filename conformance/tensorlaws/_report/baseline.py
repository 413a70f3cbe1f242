"""What an earlier run found, reduced to what a later one is compared with."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report import files
from tensorlaws._report.model import Report, job_of

FAILS = "fails"  # the standing of a result that fails the run without being a fault
# A baseline leaves out the other verdicts: no later result is judged by them.
_STANDINGS = (*FAULTS, FAILS, "known", "inherited", "pass")

Job = tuple[str, str, str]  # subject, lane, law


def standing(result: Result) -> str:
    return FAILS if result.fails and result.verdict not in FAULTS else result.verdict


@dataclass(frozen=True)
class Baseline:
    jobs: dict[Job, dict[str, str]]  # the standing of each op, with "" for no op
    seed: int | None
    profile: str | None
    versions: dict[str, str]

    @classmethod
    def of(cls, report: Report) -> "Baseline":
        versions = _deciding(report.versions)
        return cls(_standings(report.results), report.seed, report.profile, versions)

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        """From a saved baseline, or from a whole report."""
        fields = files.load(path, "baseline")
        if "verdicts" in fields.values:
            jobs = {
                (subject, lane, law): {op: ops.one_of(op, _STANDINGS) for op in ops.values}
                for subject, lanes in fields.inner("verdicts").each_inner()
                for lane, laws in lanes.each_inner()
                for law, ops in laws.each_inner()
            }
        else:
            jobs = _standings(files.results_in(fields))
        seed, profile = (
            fields.get("seed", int, default=None),
            fields.get("profile", str, default=None),
        )
        return cls(jobs, seed, profile, _deciding(fields.inner("versions", {}).texts()))

    def to_json(self) -> str:
        """Sorted, with one op a line."""
        verdicts: dict[str, dict[str, dict[str, dict[str, str]]]] = {}
        for (subject, lane, law), ops in self.jobs.items():
            verdicts.setdefault(subject, {}).setdefault(lane, {})[law] = ops
        head = {"format": files.FORMAT, "seed": self.seed, "profile": self.profile}
        whole = {**head, "versions": self.versions, "verdicts": verdicts}
        return json.dumps(whole, indent=1, sort_keys=True) + "\n"

    def was(self, result: Result) -> str | None:
        return self.jobs.get(job_of(result), {}).get(result.op or "")


def _deciding(versions: dict[str, str]) -> dict[str, str]:
    """Only the versions that decide which cases there are, so that the file seldom changes."""
    wanted = (name for name in ("tensorlaws", "torch") if name in versions)
    return {name: versions[name].partition("+")[0] for name in wanted}


def _standings(results: Iterable[Result]) -> dict[Job, dict[str, str]]:
    jobs: dict[Job, dict[str, str]] = {}
    for result in results:
        ops = jobs.setdefault(job_of(result), {})
        if standing(result) in _STANDINGS:
            ops[result.op or ""] = standing(result)
    return jobs
