"""Every law can fail, and the script of each failure can be run."""

import pytest

from mutation import all_mutants
from tensorlaws._core.law import all_laws
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

MUTANTS = list(all_mutants())


def test_every_law_has_a_mutant():
    assert set(all_laws()) == {mutant.law for _, mutant in MUTANTS}


def marks_of(mutant):
    """A job's script imports its libraries anew. test_jobs.py has these mutants without scripts."""
    law = all_laws()[mutant.law]
    is_slow = law.slow or law.imports
    return [
        pytest.mark.lanes(mutant.lane),
        pytest.mark.sweep if is_slow else pytest.mark.sampled(10),
    ]


@pytest.mark.parametrize(
    ("target", "mutant"),
    [
        pytest.param(target, m, id=f"{m.law}-{m.subject.name}", marks=marks_of(m))
        for target, m in MUTANTS
    ],
)
def test_mutant_fails_its_law(target, mutant):
    ops = (mutant.op,) if mutant.op else ()
    job = Job(target, mutant.subject.name, mutant.law, mutant.lane, ops=ops)
    results = supervisor.run(job)
    caught = [result for result in results if result.verdict == mutant.verdict]
    assert caught, [(r.op, r.verdict, r.message) for r in results]
    assert caught[0].script
