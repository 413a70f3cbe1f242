"""The laws inside a user's own pytest run."""

import pytest

from tensorlaws import TensorSubject, parametrize_with_laws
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


PLAIN = TensorSubject(name="plain", wrap=lambda t: t, unwrap=lambda t: t)


@pytest.mark.parametrize(
    ("subjects", "options", "message"),
    [
        (["plain"], {}, "takes subjects"),
        ([], {}, "no law applies"),
        (PLAIN, {"laws": "nothing.*"}, "no law matches"),
        (PLAIN, {"devices": "tpu"}, "unknown lane"),
        (PLAIN, {"profile": "slow"}, "unknown profile"),
    ],
)
def test_bad_arguments_are_named(subjects, options, message):
    with pytest.raises(UsageError, match=message):
        parametrize_with_laws(subjects, **options)
