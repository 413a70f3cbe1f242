"""The reference conforms on every lane, and admits no bug."""

import pytest

from tensorlaws import _targets
from tensorlaws._core.lane import LANES
from tensorlaws._core.law import all_laws
from tensorlaws._report.text import describe_failures
from tensorlaws._run.jobs import Job
from tensorlaws._run.supervisor import supervisor

SUBJECTS = _targets.load("tensorlaws_impl.subjects")


@pytest.mark.parametrize(
    ("target", "law"),
    [
        pytest.param(target, law.id, id=f"{subject.name}-{law.id}", marks=pytest.mark.lanes(*lanes))
        for target, subject in SUBJECTS.items()
        for law in all_laws().values()
        if (lanes := [lane for lane in LANES if law.applies(subject, lane)])
    ],
)
def test_reference_conforms(target, law, device, profile):
    results = supervisor.run(Job(target, SUBJECTS[target].name, law, device.type, profile))
    assert not any(result.fails for result in results), describe_failures(results)
    assert [result for result in results if "unwrap(wrap(x))" in result.message] == []


def test_reference_admits_no_bug_and_widens_no_tolerance():
    for subject in SUBJECTS.values():
        assert not subject.known
        assert not getattr(subject, "tolerance", None)
