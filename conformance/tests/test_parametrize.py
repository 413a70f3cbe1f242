"""The laws inside a user's own pytest run."""

import os
import subprocess
import sys

import pytest

from tensorlaws import TensorSubject, _cli, parametrize_with_laws
from tensorlaws._core.errors import UsageError

USER_TESTS = """
import random
import sys

import hypothesis
import torch

from tensorlaws import TensorSubject, parametrize_with_laws


class NoBias(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "bias"}
        return super().__torch_function__(func, types, args, kwargs)


def adapt(name, **options):
    unwrap = lambda t: t.as_subclass(torch.Tensor)
    return TensorSubject(name=name, wrap=lambda t: t.as_subclass(NoBias), unwrap=unwrap, **options)


def global_state():
    seeds = torch.get_rng_state().tolist(), random.getstate()
    flags = torch.backends.flags_frozen(), torch.get_num_threads()
    return seeds, flags, repr(hypothesis.settings())


BEFORE = global_state()
LAW = "dispatch.keyword_arguments"
SUBJECTS = [
    adapt("faulty"),
    adapt("admitted", known={LAW: "reported"}),
    adapt("stale", known={LAW: "reported", "layout.wrap_values": "mended since"}),
]


@parametrize_with_laws(SUBJECTS, laws=[LAW, "layout.wrap_values"])
def test_laws(subject, law):
    law(subject)


def test_nothing_leaks():
    assert global_state() == BEFORE
    assert "torch.testing._internal.common_utils" not in sys.modules
"""


def test_a_users_file_gets_each_outcome_and_no_side_effect(pytester):
    pytester.makepyfile(test_user=USER_TESTS)
    run = pytester.runpytest_subprocess("-rA")
    run.assert_outcomes(failed=2, xfailed=2, passed=9)
    run.stdout.fnmatch_lines(["*F.linear(a, x, bias=b) gave *; plain torch gives *"])
    run.stdout.fnmatch_lines(["*known lists 'layout.wrap_values', which does not fail*"])
    assert list(pytester.path.glob("tensorlaws-repro/faulty-*-linear-cpu.py"))


GATED_TESTS = """
from command_subjects import Clones, DeepCopier, Refuses
from tensorlaws import RecorderSubject, parametrize_with_laws

MAKERS = dict(old=Clones, worse={}, lost={})
SUBJECTS = [RecorderSubject(name=name, make=make) for name, make in MAKERS.items()]


@parametrize_with_laws(SUBJECTS, laws=["recorder.flags", "recorder.identity"], baseline="baseline")
def test_laws(subject, law):
    law(subject)
"""


@pytest.mark.sweep
def test_a_baseline_excuses_old_faults_and_a_subject_must_pass_something(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    test_file = pytester.makepyfile(test_gated=GATED_TESTS.format("DeepCopier", "DeepCopier"))
    laws = ["--law", "recorder.flags", "--law", "recorder.identity"]
    assert _cli.main(["check", str(test_file), *laws, "--save-baseline", "baseline"]) == 1

    test_file.write_text(GATED_TESTS.format("Clones", "Refuses"))
    run = pytester.runpytest_subprocess("-v")
    run.assert_outcomes(xfailed=1, failed=4, passed=4)
    run.stdout.fnmatch_lines_random(
        [
            "*old-cpu-recorder.flags* XFAIL*",
            "WRONG  worse  recorder.flags  bits  cpu",
            "LOST  lost  recorder.identity  cpu",
            "nothing passed for lost on cpu",
        ]
    )
    scripts = sorted(pytester.path.glob("tensorlaws-repro/*.py"))
    assert [script.name.partition("-")[0] for script in scripts] == ["old", "worse"]


def test_the_package_and_the_command_start_without_what_they_may_not_need():
    code = "import sys, tensorlaws._cli; print({'pytest', 'rich', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


PLAIN = TensorSubject(name="plain", wrap=lambda t: t, unwrap=lambda t: t)


@pytest.mark.parametrize(
    ("subjects", "options", "message"),
    [
        (["plain"], {}, "takes subjects"),
        ([], {}, "no law applies"),
        (PLAIN, {"laws": "nothing.*"}, "no law matches"),
        (PLAIN, {"devices": "tpu"}, "unknown lane"),
        (PLAIN, {"profile": "slow"}, "unknown profile"),
        (PLAIN, {"baseline": "absent.json"}, "baseline absent.json cannot be read"),
    ],
)
def test_bad_arguments_are_named(subjects, options, message):
    with pytest.raises(UsageError, match=message):
        parametrize_with_laws(subjects, **options)
