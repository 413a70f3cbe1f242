"""A baseline from one version of a subclass, against a real run of the next."""

import functools
import itertools
from pathlib import Path

import pytest

import gated_subject
from report_builders import run_of
from tensorlaws import _cli
from tensorlaws._core.lane import open_lane
from tensorlaws._core.law import all_laws
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.trial import Trial
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._run.results import results_of

OWN_SHAPES, PROGRAMS = "--law=dispatch.own_shapes", "--law=programs.op_then_op"
SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Check the subject that an expression makes, for the status and all that was printed."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def check(subject, *options):
        adapter = Path(f"adapter{next(numbers)}.py")
        adapter.write_text(f"from gated_subject import *\n\nsubject = {subject}\n")
        status = _cli.main(["check", str(adapter), "--no-scripts", "-n1", *options])
        return status, "".join(capsys.readouterr())

    return check


@pytest.fixture
def gate(check):
    def gate(old, new, *options, later=()):
        assert check(old, *options, "--save-baseline=baseline")[0] in (0, 1)
        return check(new, *options, *later, "--baseline=baseline")

    return gate


@functools.cache
def report_with(traits):
    """In this process, which is quick enough to try every version."""
    subject = gated_subject.quantized(*traits)
    trial = Trial(
        subject, "", TensorSide, open_lane("cpu"), PROFILES["quick"], 0, ["addmm", "copy_"]
    )
    law = all_laws()["dispatch.own_shapes"]
    return run_of(*results_of(law, trial, [], scripts=False), ops=["addmm", "copy_"])


BUGS = ["copy_ forgets the scale", "copy_ zeroes", "drops beta", "negates", "widens"]


@pytest.mark.parametrize("bug", BUGS)
def test_adding_a_bug_to_any_version_is_red_and_mending_it_is_green(bug):
    others = [other for other in BUGS if other != bug]
    for kept in itertools.chain(*(itertools.combinations(others, n) for n in range(3))):
        better, worse = (report_with(frozenset(traits)) for traits in (kept, (*kept, bug)))
        assert judge(better, Baseline.of(worse)).passes, kept
        # Zeros hide any scale, and a result that is negated is as far off with beta as without.
        hidden_by = {"copy_ forgets the scale": "copy_ zeroes", "drops beta": "negates"}
        if hidden_by.get(bug) not in kept:
            assert judge(worse, Baseline.of(better)).failing, kept


def test_a_distance_that_comes_from_new_memory_is_not_kept():
    symptoms = [r.symptoms for r in report_with(frozenset(["reads new memory"])).results if r.fails]
    assert symptoms == [{}]


def test_a_second_bug_in_the_same_cases_is_new(gate):
    old, new = "quantized('drops beta')", "quantized('drops beta', 'scales up')"
    status, out = gate(old, new, OWN_SHAPES, "--op=addmm")
    assert (status, "went much further off" in out) == (1, True)


def test_a_new_op_that_is_right_is_no_fault_and_mends_nothing(gate):
    old, new = "quantized('clone doubles')", "quantized('clone doubles', 'has neg')"
    status, out = gate(old, new, PROGRAMS, "--op=clone", "--op=neg", later=["--strict-baseline"])
    assert (status, "MENDED" in out) == (0, False)
    assert "reached an old bug" in out


def test_an_op_in_known_may_not_get_worse(gate):
    known = "known={'dispatch.own_shapes[addmm]': 'reported'}"
    old, new = f"quantized('drops beta', {known})", f"quantized('drops beta', 'widens', {known})"
    status, out = gate(old, new, OWN_SHAPES, "--op=addmm")
    assert (status, "wrong in a new way (dtype)" in out) == (1, True)


def test_narrowing_accepts_loses_its_passes_with_any_seed(gate, check):
    narrow, law = "passing(accepts=lambda t: t.ndim == 0)", "--law=dispatch.keyword_arguments"
    status, out = gate("passing()", narrow, law, later=["--seed=1"])
    assert (status, "accepts no longer takes float32 (4, 6)" in out) == (1, True)
    assert gate(narrow, "passing()", law, later=[])[0] in (0, 1)


def test_a_pass_that_is_now_inherited_is_lost(gate):
    status, out = gate("copying()", "copying('no __deepcopy__')", "--law=lifecycle.deepcopy")
    assert (status, "was pass, now inherited" in out) == (1, True)


def test_a_baseline_of_another_subject_is_wrong_usage(gate):
    status, out = gate("passing()", "passing('mm', name='new')", OWN_SHAPES, "--op=mm")
    assert (status, "lacks the subject new, and has p" in out) == (2, True)


def test_another_seed_is_green_where_it_picks_a_refused_dtype(gate):
    subject = "passing('erfinv', 'cumprod')"
    status, out = gate(subject, subject, "--law=dispatch.dtypes", "--op=add", later=["--seed=1"])
    assert (status, "made with seed 0 (now 1)" in out) == (0, True)
