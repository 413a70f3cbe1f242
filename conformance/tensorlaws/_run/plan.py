"""From targets, lanes and law patterns to the list of jobs."""

import fnmatch
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws, matching
from tensorlaws._report.model import Accepted
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

# These laws find most for their time, so they run before the others, in this order.
_MOST_TELLING = (
    *("dispatch.round_trip", "dispatch.keyword_arguments", "dispatch.own_shapes"),
    *("lifecycle.to_*", "lifecycle.deepcopy", "lifecycle.pickle", "lifecycle.state_dict"),
    *("layout.view_*", "dispatch.in_place", "autograd.inference_mode", "works_with.*"),
    *("dispatch.opinfo", "programs.*"),
)


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    libraries: dict[str, dict[str, str]]  # the versions of what each subject comes from
    accepted: dict[str, dict[str, Accepted]]
    required: dict[str, list[str]]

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
    unasked = {law.id for law in all_laws().values() if not law.is_asked_for(patterns, profile)}
    homes: dict[str, str] = {}
    whole = Plan([], {}, {}, {})
    for (lane, _), subjects in described.items():
        for subject in subjects:
            name = subject["name"]
            if homes.setdefault(name, subject["target"]) != subject["target"]:
                raise UsageError(f"{homes[name]} and {subject['target']} have the same name")
            if lane in whole.accepted.setdefault(name, {}):  # two targets name it
                continue
            whole.accepted[name][lane] = subject["accepted"]
            whole.libraries[name], whole.required[name] = subject["libraries"], subject["required"]
            whole.jobs.extend(
                Job(subject["target"], name, law, lane, profile, seed, timeout, (*ops,))
                for law in subject["laws"]
                if law in wanted and (law not in unasked or law in subject["must_work"])
            )
    if not whole.jobs:
        raise UsageError(
            f"no law that matches {', '.join(patterns)} applies to {', '.join(homes)} "
            f"on {', '.join(lanes)}"
        )
    return whole


def most_telling_first(jobs: Sequence[Job]) -> list[Job]:
    """The order to run them in. A subject's jobs stay together, and its user's own laws lead."""
    places = {trial: i for i, trial in enumerate(dict.fromkeys(job.trial for job in jobs))}

    def rank(job: Job) -> tuple[int, bool, int]:
        matches = (i for i, glob in enumerate(_MOST_TELLING) if fnmatch.fnmatch(job.law, glob))
        return places[job.trial], job.law in all_laws(), next(matches, len(_MOST_TELLING))

    return sorted(jobs, key=rank)
