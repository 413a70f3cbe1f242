"""What a baseline excuses, and what it does not."""

from dataclasses import replace

import pytest

from tensorlaws._core.result import FAULTS, Result
from tensorlaws._report import text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._report.model import Report, Shard


def result(verdict, op="add", law="a.one", lane="cpu"):
    """A verdict that ends in ! fails the run though it is no fault."""
    fails, verdict = verdict in FAULTS or verdict.endswith("!"), verdict.rstrip("!")
    return Result("s", law, lane, op, verdict, int(verdict != "not_exercised"), fails=fails)


def report(*results, **fields):
    return replace(Report([*results, result("pass", law="a.other")], 0, "quick", ["cpu"]), **fields)


def compare(old, new, strict=False):
    return judge(new, Baseline.of(old), strict)


@pytest.mark.parametrize(
    ("old", "new", "passes", "change"),
    [
        ("pass", "pass", True, None),
        ("pass", "wrong", False, None),
        ("pass", "crash", False, None),
        ("pass", "unsupported", False, "LOST"),
        ("pass", "not_exercised", False, "LOST"),
        ("pass", "inherited", False, "LOST"),
        ("pass", "known", True, None),
        ("wrong", "wrong", True, None),
        ("wrong", "known", True, None),
        ("wrong", "crash", True, "GONE"),
        ("wrong", "not_exercised", True, "GONE"),
        ("wrong", "inherited", True, "GONE"),
        ("wrong", "pass", True, "MENDED"),
        ("wrong", "unsupported", True, "MENDED"),
        ("crash", "crash", True, None),
        ("crash", "wrong", False, None),
        ("crash", "pass", True, "MENDED"),
        ("known", "wrong", True, None),
        ("known", "pass", True, "MENDED"),
        ("known", "pass!", False, None),
        ("inherited", "wrong", False, None),
        ("unsupported", "pass", True, None),
        ("unsupported", "crash", False, None),
        ("unsupported", "unsupported!", False, None),
        ("unsupported!", "unsupported!", True, None),
        ("unsupported!", "crash", False, None),
        ("unsupported!", "pass", True, "MENDED"),
    ],
)
def test_each_change_of_verdict(old, new, passes, change):
    runs = report(result(old)), report(result(new))
    judgement = compare(*runs)
    assert judgement.passes == passes
    assert [each.kind for each in judgement.changes] == ([change] if change else [])
    assert compare(*runs, strict=True).passes == (passes and change is None)


@pytest.mark.parametrize("other", [{"op": "mul"}, {"law": "a.two"}, {"lane": "sim"}])
def test_a_fault_is_excused_only_where_it_was(other):
    new = result("wrong", **other)
    assert compare(report(result("wrong")), report(result("wrong"), new)).failing == [new]


def test_a_new_waiver_loses_every_op_of_its_law():
    waived = replace(result("unsupported", None), cases=0, message="waives strides: packed")
    judgement = compare(report(result("pass"), result("pass", "mul")), report(waived))
    assert judgement.headline == "LOST SUPPORT: 2 results"
    assert "add, mul: was pass, now unsupported: waives strides" in text.describe(judgement)


def test_an_op_that_torch_no_longer_has_is_neither_lost_nor_mended():
    results = result("pass"), result("pass", "mul"), result("wrong", "div")
    old = report(*results, versions={"torch": "2.0"})
    judgement = compare(old, report(result("pass")))
    assert judgement.passes
    assert [(c.kind, c.results[0].op) for c in judgement.changes] == [("GONE", "div")]


def test_a_partial_run_is_judged_on_its_part():
    old = report(result("wrong"), result("pass", lane="sim"))
    judgement = compare(old, report(), strict=True)
    assert (judgement.passes, judgement.changes) == (True, [])
    assert judgement.notes == ["this run leaves out 2 of the baseline's 3 law runs"]


def test_a_law_that_was_asked_for_and_did_not_run_takes_its_faults_along():
    old = report(result("wrong"), result("wrong", law="b.one"))
    judgement = compare(old, report(laws=["a.*"]), strict=True)
    assert judgement.headline == "STALE BASELINE: 1 fault no longer found"
    assert "no longer exist or apply: a.one for s on cpu" in judgement.notes[-1]
    assert "leaves out" not in str(compare(old, report(laws=["*"])).notes)
    assert compare(old, report(laws=["*"], shard=Shard(1, 2, "")), strict=True).passes


def test_other_settings_are_pointed_out():
    old = report(seed=1, versions={"torch": "2.11.0+cpu"})
    [note] = compare(old, report(versions={"torch": "2.13.0+cu130"})).notes
    assert "made with seed 1 (now 0), torch 2.11.0 (now 2.13.0)" in note


def test_a_family_without_cases_fails_unless_it_never_had_any():
    idle = report(result("not_exercised", law="b.one"))
    assert judge(idle).gaps == ["no case of b.* fits s on cpu"]
    assert not judge(idle).passes
    assert judge(replace(idle, shard=Shard(1, 2, ""))).passes
    assert compare(idle, idle).passes
    assert not compare(report(result("wrong", law="b.one")), idle).passes


def test_nothing_excuses_a_run_without_cases():
    empty = report(results=[result("not_exercised")], shard=Shard(1, 2, ""))
    assert not compare(empty, empty).passes
