"""A baseline from one version of a subclass, against a real run of the next."""

import functools
import itertools
import random
from pathlib import Path

import pytest
import torch

from gated_subject import WORSE_AND_WORSE, Bare, Copying, as_subclass, quantized, tampered
from report_builders import run_of
from tensorlaws import _cli
from tensorlaws._core.lane import open_lane
from tensorlaws._core.law import all_laws
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.trial import Trial
from tensorlaws._kinds.tensor.side import TensorSide
from tensorlaws._report import text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._run import known
from tensorlaws._run.accepted import accepted_by
from tensorlaws._run.results import results_of

OWN_SHAPES = "dispatch.own_shapes"


def run(subject, *laws, ops=(), seed=0):
    """In this process, which is quick enough to try many versions."""
    trial = Trial(subject, "", TensorSide, open_lane("cpu"), PROFILES["quick"], seed, ops)
    results = (each for law in laws for each in results_of(all_laws()[law], trial, [], False))
    admitted = [known.admit(subject, result) for result in results]
    accepted = {subject.name: {"cpu": accepted_by(subject, trial.device)}}
    return run_of(*admitted, laws=list(laws), ops=list(ops), seed=seed, accepted=accepted)


def gate(old, new, strict=False):
    """Whether the new run passes, and what is printed."""
    judgement = judge(new, Baseline.of(old), strict)
    return judgement.passes, text.describe(judgement)


@functools.cache
def with_bugs(*bugs):
    return run(quantized(*bugs), OWN_SHAPES, "dispatch.in_place", ops=["addmm", "copy"])


BUGS = ["copy_ forgets the scale", "copy_ zeroes", "drops beta", "negates", "widens"]
# Zeros hide any scale, and a result that is negated is as far off with beta as without.
HIDDEN_BY = {"copy_ forgets the scale": "copy_ zeroes", "drops beta": "negates"}


@pytest.mark.parametrize("bug", BUGS)
def test_adding_a_bug_to_any_version_is_red_and_mending_it_is_green(bug):
    others = [other for other in BUGS if other != bug]
    for kept in itertools.chain(*(itertools.combinations(others, n) for n in range(2))):
        better, worse = with_bugs(*kept), with_bugs(*sorted([*kept, bug]))
        assert gate(worse, better)[0], kept
        assert HIDDEN_BY.get(bug) in kept or not gate(better, worse)[0], kept


OPS = ("exp", "neg", "tanh", "sigmoid")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(16))
def test_a_subject_worsened_at_random_is_red_and_improved_is_green(seed):
    def version(stages):
        changes = {op: WORSE_AND_WORSE[stage] for op, stage in stages.items()}
        return run(tampered(changes), OWN_SHAPES, ops=[*OPS, "abs"])

    draw, stages = random.Random(seed), list(WORSE_AND_WORSE)
    others, op = {op: draw.choice(stages) for op in OPS}, draw.choice(OPS)
    steps = sorted(draw.sample(stages, 2), key=stages.index)
    better, worse = (version(others | {op: stage}) for stage in steps)
    assert not gate(better, worse)[0], (others, op, steps)
    assert gate(worse, better)[0], (others, op, steps)
    assert gate(worse, version(others | {op: steps[1]}), strict=True)[0]


def test_a_second_bug_in_the_same_cases_is_named():
    passes, out = gate(with_bugs("drops beta"), with_bugs("drops beta", "scales up"))
    assert (passes, "went much further off" in out) == (False, True)


def test_a_distance_that_comes_from_new_memory_is_not_kept():
    assert [r.symptoms for r in with_bugs("reads new memory").results if r.fails] == [{}]


def test_a_new_op_that_is_right_is_no_fault_and_mends_nothing():
    old, new = (
        run(quantized("clone doubles", *more), "programs.op_then_op", ops=["clone", "neg"])
        for more in ((), ("has neg",))
    )
    passes, out = gate(old, new, strict=True)
    assert (passes, "MENDED" in out, "reached an old bug" in out) == (True, False, True), out


def test_an_op_in_known_may_not_get_worse():
    entry = {f"{OWN_SHAPES}[addmm]": "reported"}
    old, new = (
        run(quantized("drops beta", *more, known=entry), OWN_SHAPES, ops=["addmm"])
        for more in ((), ("widens",))
    )
    passes, out = gate(old, new)
    assert (passes, "wrong in a new way (dtype)" in out, gate(new, old)[0]) == (False, True, True)


def test_a_pass_that_is_now_inherited_is_lost():
    old, new = (run(as_subclass(kind), "lifecycle.deepcopy") for kind in (Copying, Bare))
    passes, out = gate(old, new)
    assert (passes, "was pass, now inherited" in out, gate(new, old)[0]) == (False, True, True)


def test_another_seed_is_green_where_it_picks_a_refused_dtype():
    def only_doubles(result):
        return WORSE_AND_WORSE["right" if result.dtype == torch.float64 else "refuses"](result)

    subject = tampered({"frac": only_doubles})
    runs = [run(subject, "dispatch.dtypes", ops=["frac", "abs"], seed=seed) for seed in range(6)]
    assert {r.verdict for each in runs for r in each.results} == {"pass", "unsupported"}
    assert all(gate(old, new)[0] for old, new in itertools.permutations(runs, 2))
    assert "made with seed 0 (now 1)" in gate(*runs[:2])[1]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Run the command on ``tampered`` with some options, for its status and all that it prints."""
    monkeypatch.chdir(tmp_path)

    def check(options, *flags):
        # With no import at its top, it shares the template process of the other tests.
        Path("adapter.py").write_text(f"s = __import__('gated_subject').tampered({options})")
        status = _cli.main(["check", "adapter.py", "--no-scripts", "-n1", *flags])
        return status, "".join(capsys.readouterr())

    return check


def test_the_command_sees_accepts_narrow_with_any_seed_and_refuses_another_subject(check):
    law, narrow = "--law=dispatch.negative_dims", "accepts=lambda t: t.ndim == 1"
    assert check("", law, "--save-baseline=wide")[0] == 0
    status, out = check(narrow, law, "--seed=1", "--baseline=wide", "--save-baseline=narrow")
    assert (status, "accepts no longer takes float32 (4, 6)" in out) == (1, True)
    assert check("", law, "--baseline=narrow")[0] == 0
    status, out = check("name='new'", law, "--baseline=wide")
    assert (status, "lacks the subject new, and has p" in out) == (2, True)


def test_each_name_in_an_option_that_matches_no_op_is_wrong_usage(check):
    status, out = check(
        "requires=['nn.functional.linear', 'linaer', 'mm', 'fft.fft'], tolerance={'aten.mm': 0.1}, "
        "known={'dispatch.opinfo[sofmax]': 'reported'}"
    )
    assert (status, "[1/" in out, out.count("matches no op")) == (2, False, 4)
    assert "in requires, 'nn.functional.linear' matches no op: did you mean 'linear'?" in out
    assert "in requires, 'linaer' matches no op: did you mean 'linear'?" in out
    assert "in tolerance, 'aten.mm' matches no op: did you mean 'mm'?" in out
    assert "in known, 'sofmax' matches no op: did you mean 'softmax'?" in out
