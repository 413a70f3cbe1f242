"""From targets, lanes and law patterns to the list of jobs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws, matching
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    libraries: dict[str, dict[str, str]]  # the versions of what each subject comes from

    def shard(self, index: int, count: int) -> list[Job]:
        """Jobs are dealt out in turn, so that each shard has some of every family."""
        if count > len(self.jobs):
            raise UsageError(
                f"--shard {index}/{count}: a shard would be empty, as the run splits into "
                f"{len(self.jobs)} at most"
            )
        return self.jobs[index - 1 :: count]

    def digest(self) -> str:
        """The same on any machine that deals out the same jobs."""
        jobs = [(job.subject, job.law, job.lane, *job.ops) for job in self.jobs]
        return hashlib.sha256(ascii(jobs).encode()).hexdigest()[:12]


def plan(
    targets: Sequence[str],
    lanes: Sequence[str],
    patterns: Sequence[str],
    profile: str,
    seed: int,
    timeout: float | None = None,
    ops: Sequence[str] = (),
) -> Plan:
    """Jobs in an order that seldom changes the worker. Every target and lane is opened first."""
    described = {
        (lane, target): supervisor.describe(target, lane) for lane in lanes for target in targets
    }
    offered = (law for subjects in described.values() for each in subjects for law in each["laws"])
    wanted = set(matching(patterns, [*all_laws(), *offered]))
    homes: dict[str, str] = {}
    libraries = {}
    batches = []
    for lane in lanes:
        for target in targets:
            batch = []
            for subject in described[lane, target]:
                name, own_target = subject["name"], subject["target"]
                if homes.setdefault(name, own_target) != own_target:
                    raise UsageError(f"{homes[name]} and {own_target} have the same name")
                libraries[name] = subject["libraries"]
                laws = [law for law in subject["laws"] if law in wanted]
                batch += [
                    Job(own_target, name, law, lane, profile, seed, timeout, (*ops,))
                    for law in laws
                ]
            batches.append(batch)
    jobs = list(dict.fromkeys(job for batch in batches for job in batch))
    if not jobs:
        raise UsageError(
            f"no law that matches {', '.join(patterns)} applies to {', '.join(homes)} "
            f"on {', '.join(lanes)}"
        )
    return Plan(jobs, libraries)
