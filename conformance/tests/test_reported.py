"""The faults rebuilt from public reports are real, and the laws that caught them still do."""

import glob
import importlib
import sys
from pathlib import Path

import pytest
import torch

from tensorlaws._run.pool import SuiteError, Worker

sys.path.append(str(Path(__file__).parents[1] / "reported"))
reporting = importlib.import_module("reporting")
REPORTS = list(reporting.all_reports())


def each(reports):
    params = [pytest.param(r, id=r.faulty.name, marks=pytest.mark.lanes(r.lane)) for r in reports]
    return pytest.mark.parametrize("report", params)


# Once the reference engine has run in a process, it answers the op that this class refuses.
[NEEDS_A_NEW_PROCESS] = [r for r in REPORTS if r.faulty.name == "module_to_in_inference_mode"]


@each(report for report in REPORTS if report is not NEEDS_A_NEW_PROCESS)
def test_the_check_passes_on_the_sound_class_and_fails_on_the_faulty_one(report, device):
    report.check(report.sound, device)
    with pytest.raises(Exception):  # noqa: B017 (each fault has an error of its own)
        report.check(report.faulty, device)


def _check(which):
    yield NEEDS_A_NEW_PROCESS.check(getattr(NEEDS_A_NEW_PROCESS, which), torch.device("cpu"))


def test_the_check_that_needs_a_new_process_tells_the_faulty_class_from_the_sound_one():
    with Worker("tensorlaws") as worker:
        list(worker.call(_check, "sound"))
        if torch.__version__ < (2, 13):
            pytest.skip("this torch does not dispatch the op that the faulty class refuses")
        with pytest.raises(SuiteError, match="no handler for aten"):
            list(worker.call(_check, "faulty"))


@pytest.mark.sampled(4)
@each(report for report in REPORTS if report.caught)
def test_a_law_fails_on_the_faulty_class_and_not_on_the_sound_one(report):
    law, op = report.caught
    assert reporting.catches(report, law, report.lane, ops=(glob.escape(op),))
