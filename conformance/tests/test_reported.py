"""The faults rebuilt from public reports are real, and the laws that caught them still do."""

import glob
import importlib
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "reported"))
reporting = importlib.import_module("reporting")
REPORTS = list(reporting.all_reports())


def each(reports):
    params = [pytest.param(r, id=r.faulty.name, marks=pytest.mark.lanes(r.lane)) for r in reports]
    return pytest.mark.parametrize("report", params)


@each(REPORTS)
def test_the_check_passes_on_the_sound_class_and_fails_on_the_faulty_one(report, device):
    report.check(report.sound, device)
    if report.faulty.name == "module_to_in_inference_mode" and torch.__version__ < (2, 13):
        pytest.skip("this torch does not dispatch the op that the faulty class refuses")
    with pytest.raises(Exception):  # noqa: B017 (each fault has an error of its own)
        report.check(report.faulty, device)


@each(report for report in REPORTS if report.caught)
def test_a_law_fails_on_the_faulty_class_and_not_on_the_sound_one(report):
    law, op = report.caught
    assert reporting.catches(report, law, report.lane, ops=(glob.escape(op),))
