"""For how many tensor mutants does one planted bug give one cause?

    python scripts/cause_share.py

Each mutant of a sound class meets its own law, and every other on cpu but those on the compiler and
on ranks. It is asked for its own op and for a sample of others.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "conformance" / "tests"))

from mutation import all_mutants
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

OTHER_OPS = ("", "__getitem__", "add", "clone", "copy", "linear", "to", "deepcopy", "pickle")
FILES = ("tensor_mutants.py", "wrapper_mutants.py")


def causes_of(target: str, own_law: str, own_op: str | None) -> set[str]:
    [subject] = supervisor.describe(target, "cpu")
    laws = [
        law
        for law in subject["laws"]
        if law == own_law or not law.startswith(("compile", "distributed", "lifecycle.compile"))
    ]
    ops = (*OTHER_OPS, own_op or "")
    jobs = [Job(target, subject["name"], law, "cpu", ops=ops, scripts=False) for law in laws]
    jobs += [Job(target, subject["name"], own_law, "cpu", scripts=False)] * (own_op is None)
    return {cause for job in jobs for result in supervisor.run(job) for cause in result.causes}


def main() -> None:
    counts = []
    for target, mutant in all_mutants():
        if any(file in target for file in FILES) and mutant.lane == "cpu":
            causes = causes_of(target, mutant.law, mutant.op)
            counts.append(len(causes))
            print(mutant.subject.name, sorted(causes), flush=True)
    print(f"{counts.count(1)} of {len(counts)} mutants give one cause")


if __name__ == "__main__":
    main()
