"""From targets, lanes and law patterns to the list of jobs."""

from collections.abc import Sequence

from tensorlaws._law import matching
from tensorlaws._run.supervisor import Job, supervisor
from tensorlaws._settings import UsageError


def plan(
    targets: Sequence[str],
    lanes: Sequence[str],
    patterns: Sequence[str],
    profile: str,
    seed: int,
    timeout: float | None = None,
) -> list[Job]:
    """Jobs in an order that seldom changes the worker. Every target and lane is opened first."""
    wanted = matching(patterns)
    homes: dict[str, str] = {}
    batches = []
    for lane in lanes:
        for target in targets:
            batch = []
            for subject in supervisor.describe(target, lane):
                name, own_target = subject["name"], subject["target"]
                if homes.setdefault(name, own_target) != own_target:
                    raise UsageError(f"{homes[name]} and {own_target} have the same name")
                laws = [law for law in wanted if law in subject["laws"]]
                batch += [Job(own_target, name, law, lane, profile, seed, timeout) for law in laws]
            batches.append(batch)
    jobs = list(dict.fromkeys(job for batch in batches for job in batch))
    if not jobs:
        raise UsageError(
            f"no law that matches {', '.join(patterns)} applies to {', '.join(homes)} "
            f"on {', '.join(lanes)}"
        )
    return jobs
