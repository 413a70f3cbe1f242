"""For how many mutants does one planted bug give one cause, and two unrelated bugs give two?

    python scripts/cause_share.py [GROUP...]

Each mutant of a sound class meets its own law, and every other on cpu but those on the compiler and
on ranks. A tensor is asked for its own op and for a sample of others.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

TESTS = Path(__file__).parents[1] / "conformance" / "tests"
sys.path.append(str(TESTS))

import mutant_pairs  # noqa: E402
from mutation import all_mutants  # noqa: E402
from tensorlaws import TensorSubject  # noqa: E402
from tensorlaws._run.jobs import Job  # noqa: E402
from tensorlaws._run.supervisor import supervisor  # noqa: E402

OTHER_OPS = ("", "__getitem__", "add", "clone", "copy", "linear", "to", "deepcopy", "pickle")
SLOW_LAWS = ("compile.", "distributed.", "lifecycle.compile", "offload.compile")
# The other files of mutants start from classes that have faults of their own.
GROUPS = ("tensor", "wrapper", "recorder", "state", "offload", "offload_feature", "pairs")


def planted(group: str) -> Iterator[tuple[str, Sequence[Any]]]:
    """The target of each subject in the group, with one mutant for each bug that it has."""
    if group == "pairs":
        for subject, pair in zip(mutant_pairs.SUBJECTS, mutant_pairs.PAIRS, strict=True):
            yield f"{TESTS / 'mutant_pairs.py'}:{subject.name}", pair
    for target, mutant in all_mutants():
        if f"{group}_mutants.py:" in target and mutant.lane == "cpu":
            yield target, [mutant]


def causes_of(target: str, mutants: Sequence[Any]) -> set[str]:
    """The entries that a report on the subject would have."""
    [subject] = supervisor.describe(target, "cpu")
    own = {mutant.law: mutant.op for mutant in mutants}
    is_tensor = isinstance(mutants[0].subject, TensorSubject)
    sample = (*OTHER_OPS, *(mutant.op or "" for mutant in mutants)) if is_tensor else ()
    causes = set()
    for law in subject["laws"]:
        if law in own or not law.startswith(SLOW_LAWS):
            ops = () if law in own and own[law] is None else sample
            results = supervisor.run(
                Job(target, subject["name"], law, "cpu", ops=ops, scripts=False)
            )
            causes |= {str(result.cause) for result in results if result.fails}
    return causes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(GROUPS)} (default: all)")
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}")
    for group in groups:
        outcomes = []
        for target, mutants in planted(group):
            causes = causes_of(target, mutants)
            outcomes.append(len(causes) == len(mutants))
            mark = "ok  " if outcomes[-1] else "MISS"
            print(mark, target.rpartition(":")[2], sorted(causes), flush=True)
        print(
            f"{group}: {sum(outcomes)} of {len(outcomes)} give one cause for each bug", flush=True
        )


if __name__ == "__main__":
    main()
