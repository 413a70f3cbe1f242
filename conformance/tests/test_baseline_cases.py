"""A baseline knows how each case ended, and a run in which nothing passed does not conform."""

import random
from dataclasses import replace

import pytest

from report_builders import cases, run_of
from tensorlaws._core.result import Result
from tensorlaws._report import text
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.judgement import judge
from tensorlaws._report.model import Shard

FINE = cases("..", "t", law="a.fine")
OLD_BUG = cases("W.", "to", "old", law="a.old")


@pytest.fixture
def compare(tmp_path):
    """Judge one list of results against another's baseline, by way of its file."""

    def compare(old, new, strict=False, **fields):
        path = tmp_path / "baseline.json"
        path.write_text(Baseline.of(run_of(FINE, *old)).to_json())
        return judge(run_of(FINE, *new, **fields), Baseline.read(path), strict)

    return compare


@pytest.mark.parametrize(
    ("old", "new", "cause", "headline"),
    [
        ("W..", "W..", "bug", "NO NEW FAULTS"),
        ("W..", "WW.", "bug", "NEW FAULTS"),
        ("W..", "WC.", "old", "NEW FAULTS"),
        ("W..", ".W.", "bug", "NEW FAULTS"),
        ("WC.", "WW.", "bug", "NEW FAULTS"),
        ("WW.", "WC.", "bug", "NO NEW FAULTS"),
        ("Wi.", "WW.", "bug", "NEW FAULTS"),
        ("W..", "Wu.", "bug", "LOST SUPPORT"),
        ("...", "..u", "bug", "LOST SUPPORT"),
        ("...", "..-", "bug", "LOST SUPPORT"),
        ("u..", ".u.", "bug", "LOST SUPPORT"),
        # What a new op does, if it is right and if it is not.
        ("uuu", "...", "bug", "NO NEW FAULTS"),
        ("Wuu", "W..", "bug", "NO NEW FAULTS"),
        ("uuu", "W.u", "old", "NO NEW FAULTS"),
        ("u..", "C..", "old", "NO NEW FAULTS"),
        ("Cuu", "CW.", "bug", "NO NEW FAULTS"),
        ("uuu", "W..", "fresh", "NEW FAULTS"),
        ("Wuu", "WW.", "fresh", "NEW FAULTS"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_each_change_of_a_case(compare, old, new, cause, headline, strict):
    judgement = compare([OLD_BUG, cases(old)], [OLD_BUG, cases(new, cause=cause)], strict)
    assert judgement.headline.startswith(headline)
    assert judgement.exit_status == int(headline != "NO NEW FAULTS")
    assert judgement.exit_status or judgement.changes == []


def test_an_old_bug_of_another_subject_excuses_nothing(compare):
    other = replace(OLD_BUG, subject="other")
    assert compare([other, cases("uu")], [other, cases("W.", cause="old")]).exit_status == 1


def test_the_order_of_the_cases_does_not_matter(compare):
    old = cases("W.u")
    new = replace(old, outcomes=dict(reversed(old.outcomes.items())))
    judgement = compare([old], [new], strict=True)
    assert (judgement.passes, judgement.notes) == (True, [])


def test_an_op_that_failed_before_says_what_got_worse(compare):
    shown = text.describe(compare([cases("W..C")], [cases("WWWW")]))
    assert (
        "since the baseline: 2 cases went from pass to wrong, 1 case went from crash to wrong "
        "(cause: bug)"
    ) in shown
    assert "add: was pass, now unsupported in 2 cases" in text.describe(
        compare([cases("W..")], [cases("Wuu")])
    )


def test_one_mend_makes_one_entry_however_many_laws_it_reaches(compare):
    old, new = ([cases(letters, law=f"a.law{i}") for i in range(3)] for letters in ("W.", ".."))
    assert text.describe(compare(old, new)).startswith(
        "MENDED  s  3 laws  cpu\n  add: was wrong, now pass\n  in a.law0, a.law1, a.law2\n\nsubject"
    )


def test_part_of_an_op_is_mended_only_if_a_cause_is_gone(compare):
    two_bugs = replace(cases("WW."), causes={"bug": ["000"], "second": ["001"]})
    assert compare([two_bugs], [cases("W..")], strict=True).headline.startswith("STALE BASELINE")
    judgement = compare([cases("WW.")], [cases("W..")], strict=True)
    assert judgement.passes
    assert judgement.notes[0].startswith("1 case stopped failing, though no cause is gone")


def test_a_known_fault_hides_no_lost_case(compare):
    def known(letters):
        return cases(letters, verdict="known", fails=False)

    assert compare([known("W.")], [known("W.")], strict=True).passes
    assert compare([known("W.")], [cases("W.")], strict=True).passes
    assert not compare([known("W.")], [known("Wu")]).passes


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [("W..", "WW..", True), ("...", "..u", True), ("..u", "..W", False), ("uu", "uuu", True)],
)
def test_other_cases_are_compared_by_verdict_with_a_note(compare, old, new, passes):
    judgement = compare([cases(old)], [cases(new, ids="other")])
    assert judgement.passes == passes
    [note] = judgement.notes
    assert "has other cases for a.one for s on cpu" in note


def test_other_cases_of_one_op_leave_the_rest_exact(compare):
    old, new = [cases("W."), cases("..", "mul")], [cases("WW"), cases("...", "mul")]
    assert compare(old, new).failing == new[:1]


def test_a_law_that_the_baseline_lacks_is_excused_by_no_cause(compare):
    judgement = compare([OLD_BUG], [OLD_BUG, cases("W.", cause="old")])
    assert not judgement.passes
    assert "the baseline lacks a.one for s on cpu" in judgement.notes[0]


def test_a_baseline_of_verdicts_gates_by_them_and_says_how_to_upgrade(compare):
    old = [replace(cases(letters, op), outcomes={}, causes={}) for letters, op in ("Wa", ".b")]
    judgement = compare(old, [cases("WW", "a"), cases("..", "b")])
    assert judgement.passes
    assert "to upgrade it, write it again with --save-baseline" in judgement.notes[0]
    assert not compare(old, [cases("WW", "a"), cases("W.", "b")]).passes


@pytest.mark.parametrize("narrowed", [{"ops": ["add"]}, {"rerun": True}])
def test_ops_that_were_not_asked_for_are_neither_lost_nor_gone(compare, narrowed):
    old = [OLD_BUG, cases("W."), cases("W.", "mul"), cases("..", "neg")]
    judgement = compare(old, [cases("W.")], strict=True, **narrowed)
    assert (judgement.passes, judgement.changes, judgement.partial) == (True, [], True)
    assert not compare(old, [cases("WW")], **narrowed).passes


def test_a_baseline_of_some_ops_does_not_take_the_others_for_refused():
    baseline = Baseline.of(run_of(cases("W."), cases("uu", "exp"), ops=["add", "exp"]))
    assert judge(run_of(cases("W."), cases("W.", "exp")), baseline).passes
    judgement = judge(run_of(cases("W."), cases("W.", "mul")), baseline)
    assert (judgement.passes, "has other cases" in judgement.notes[0]) == (False, True)


def test_a_law_that_the_suite_did_not_finish_is_neither_lost_nor_gone(compare):
    error = Result("s", "a.one", "cpu", None, "not_exercised", suite_error="KeyError")
    judgement = compare([cases("W."), cases("..", "mul")], [error], strict=True)
    assert (judgement.exit_status, judgement.changes, judgement.gaps) == (3, [], [])
    assert ("s", "cpu", "a.one") not in Baseline.of(run_of(cases(".."), error)).jobs


def test_a_baseline_of_50_000_cases_stays_small_and_a_change_touches_few_lines():
    draw = random.Random(0)
    results = []
    for law in range(10):
        for op in range(700):
            letters = "." * 7 if draw.random() < 0.9 else "".join(draw.choices("..uuWC", k=9))
            name = f"{chr(ord('a') + op % 26)}_some_op{op}"
            results.append(cases(letters, name, f"bug {op % 9}", law=f"a.law{law}"))
    before = Baseline.of(run_of(*results)).to_json()
    assert len(before) < 200_000
    assert before.count("\n") < 2_000
    after = Baseline.of(run_of(*results, cases("...", "exp", law="a.law3"))).to_json()
    assert len(set(after.splitlines()) - set(before.splitlines())) == 2


REFUSES = cases("uuu", lane="sim")


def test_a_subject_does_not_conform_on_a_lane_where_nothing_passed():
    for laws in (["*"], ["a.*"]):
        run = run_of(FINE, REFUSES, laws=laws)
        for judgement in (judge(run), judge(run, Baseline.of(run))):
            assert (judgement.exit_status, judgement.gaps) == (1, ["nothing passed for s on sim"])
    assert not judge(run_of(REFUSES, ops=["add"])).passes
    assert not judge(run_of(REFUSES, shard=Shard(1, 1, ""))).passes


def test_neither_known_nor_a_baseline_excuses_a_subject_that_fails_everything():
    run = run_of(cases("WW"))
    assert not judge(run, Baseline.of(run)).passes
    assert not judge(run_of(cases("WW", verdict="known", fails=False))).passes
    assert judge(run_of(cases("W.", verdict="known", fails=False))).passes
    assert judge(replace(run, laws=["a.one"]), Baseline.of(run)).passes


@pytest.mark.parametrize("part", [{"shard": Shard(1, 2, "")}, {"rerun": True}])
def test_a_part_of_a_run_may_have_no_pass_but_does_not_say_that_it_conforms(part):
    judgement = judge(run_of(REFUSES, **part))
    assert (judgement.exit_status, judgement.headline) == (0, "NO FAULTS IN THIS PART")
    assert judgement.notes == ["nothing passed for s on sim"]
