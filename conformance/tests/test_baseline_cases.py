"""A baseline knows how each case ended, and a run in which nothing passed does not conform."""

import difflib
import itertools
import json
import random
from dataclasses import replace

import pytest

from report_builders import VERDICT_OF, cases, failing, run_of
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws
from tensorlaws._core.result import Result
from tensorlaws._report import baseline_file, text
from tensorlaws._report.baseline import Baseline, _digest
from tensorlaws._report.judgement import judge
from tensorlaws._report.model import Shard

FINE = cases("..", "t", law="a.fine")
OLD_BUG = cases("W.", "to", "old", law="a.old")


@pytest.fixture
def compare(tmp_path):
    """Judge one list of results against another's baseline, by way of its file."""

    def compare(old, new, strict=False, then=None, write=saved, **fields):
        path = tmp_path / "baseline.json"
        path.write_text(write(run_of(FINE, *old, **(then or {}))))
        return judge(run_of(FINE, *new, **fields), baseline_file.read(path), strict)

    return compare


def saved(report):
    return baseline_file.to_json(Baseline.of(report))


def as_format_2(report):
    """As the last release wrote it, with causes in other words."""
    laws = {}
    for law, results in itertools.groupby(report.results, lambda result: result.law):
        results = list(results)
        ids = [f"{result.op}:{case}" for result in results for case in result.outcomes]
        causes = [f"once {cause}" for result in results for cause in result.causes]
        laws[law] = {"cases": _digest(ids), "causes": causes}
        for result in (result for result in results if result.verdict != "unsupported"):
            letters = "".join(LETTER_OF[verdict] for verdict in result.outcomes.values())
            ops = laws[law].setdefault(result.verdict, {})
            ops[result.op] = f"{_digest(result.outcomes)} {letters}"
    return json.dumps({"format": 2, "seed": report.seed, "subjects": {"s": {"cpu": laws}}})


LETTER_OF = {verdict: letter for letter, verdict in VERDICT_OF.items()}
FORMATS = pytest.mark.parametrize("write", [saved, as_format_2])
# Ways in which the suite comes to pick other cases, as fields of the later run.
OTHER_PICKS = pytest.mark.parametrize("other", [{"seed": 1}, {"suite": "later"}], ids=str)


@FORMATS
@pytest.mark.parametrize(("was", "now"), list(itertools.product(VERDICT_OF, repeat=2)))
def test_every_step_of_one_case_by_a_new_cause(compare, write, was, now):
    """The table of docs/reports.md."""
    worse = {".": "WCiu-", "i": "WC", "u": "WC", "-": "WC", "C": "W", "W": ""}
    if write is as_format_2:  # another release may have other rules for what it can judge
        worse["."] = "WCiu"
    judgement = compare([cases(f".{was}")], [cases(f".{now}", cause="fresh")], write=write)
    assert judgement.passes == (now not in worse[was])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("values/1/0.2", "values/1/0.3", "much further off"),
        ("values/1/0.2", "values/1/1e+09", "much further off"),
        ("values/1/1e+09", "values/1/inf", "much further off"),
        ("values/1/0.2", "values/2/0.21", "wrong in more of its results"),
        ("values/1/0.2", "dtype,values/1/0.2", "wrong in a new way (dtype)"),
        ("values/1/0.2", "shape/1/-", "wrong in a new way (shape)"),
        ("strides/1/-", "strides,values/1/0.1", "wrong in a new way (values)"),
        ("values/1/0.2", "error,values/2/0.2", "wrong in a new way (error)"),
        ("strides/1/-", "error/1/-", "wrong in a new way (error)"),
        ("error/1/-", "error/2/-", "wrong in more of its results"),
        ("error/1/-", "death/0/-", "on to hang or to kill the process"),
        ("values/1/0.2", "death/0/-", "on to hang or to kill the process"),
        ("values/1/0.2", "values/1/0.28", None),
        ("values/1/inf", "values/1/inf", None),
        ("values/1/1e+09", "values/1/4", None),
        ("dtype,values/1/0.2", "values/1/0.2", None),
        ("shape/1/-", "values/1/3", None),
        ("error,values/2/0.2", "values/2/0.9", None),
        ("values/1/0.2", "error/1/-", None),
        ("death/0/-", "error/1/-", None),
        ("refusal,values/2/0.2", "values/2/0.9", None),
    ],
)
def test_each_change_of_a_symptom(compare, old, new, words):
    judgement = compare([failing(old)], [failing(new)])
    assert judgement.passes == (words is None)
    assert words is None or f"1 case went {words}" in text.describe(judgement)
    assert compare([failing(old)], [failing(new)], seed=1).passes  # on other values


def test_a_mend_may_move_a_few_cases_further_off_but_hides_no_other_cause(compare):
    def at(*distances, **more):
        return failing(*(f"values/1/{distance}" for distance in distances), **more)

    assert compare([at(2, 2, 1)], [at(1, 1, 2)]).passes
    assert not compare([at(2, 1, 1)], [at(1, 2, 2)]).passes
    second = {"op": "mul", "cause": "second"}
    assert not compare([at(2, 2), at(1, **second)], [at(1, 1), at(2, **second)]).passes


@FORMATS
@OTHER_PICKS
@pytest.mark.parametrize("new", ["uu", "ii", "--", ".W", ".C", "C"])
def test_the_suites_other_cases_do_not_fail_an_unchanged_subject(compare, write, other, new):
    old = [cases("..", seeded=True), cases("..", "mul", seeded=True)]
    results = [cases(new, ids="other", cause="fresh", seeded=True)]
    judgement = compare(old, results, write=write, **other)
    assert judgement.passes
    if results[0].fails:
        assert text.describe(judgement).count("FOUND  s  a.one  cpu") == 1
        assert judgement.headline.endswith("never tried the cases of 1 more)")
        assert compare(old, results, strict=True, write=write, **other).failing == results


@FORMATS
@OTHER_PICKS
def test_a_regression_shows_among_other_cases(compare, write, other):
    def passes(new, ids=""):
        results = [cases(new, ids=ids, cause="fresh", seeded=True)]
        return compare([cases("..", seeded=True)], results, write=write, **other).passes

    assert not any([passes("W."), passes("u."), passes("i."), passes("WW", ids="other")])
    assert write is as_format_2 or not passes("W..")


@FORMATS
def test_cases_and_laws_that_a_release_adds_may_meet_an_old_bug(compare, write):
    laws = [name for name, law in all_laws().items() if law.kind == "recorder"]
    old = [cases("W.", law=law) for law in laws[1:]] + [cases("..", "mul")]
    new = [*old[:-1], cases("..W", "mul"), cases("W.", law=laws[0])]
    judgement = compare(old, new, write=write, suite="later")
    assert (judgement.passes, judgement.untried) == (True, [])
    assert not compare(old[-2:], new[-3:], write=write, suite="later").passes  # it was a part


@pytest.mark.parametrize("other", [{}, {"seed": 1}, {"suite": "later"}], ids=str)
def test_a_pass_is_lost_if_accepts_narrows_and_not_if_it_widens(compare, other):
    def accepting(dtypes):
        return {"accepted": {"s": {"cpu": {"(4, 6)": dtypes}}}}

    old, new = [cases("...", seeded=True)], [cases("..", ids="other", seeded=True)]
    then = accepting("float32 int8")
    judgement = compare(old, new, then=then, **accepting("float32"), **other)
    assert "in 3 cases: accepts no longer takes int8 (4, 6)" in text.describe(judgement)
    assert judgement.headline == "LOST SUPPORT: 1 result"
    assert compare(old, new, then=then, **accepting("float32 int8 bool"), **other).passes


def test_a_pass_that_the_adapter_no_longer_asks_for_is_lost(compare):
    old = [cases("..."), cases("..", "mul"), cases("..", law="b.one")]
    for new in ([cases(".."), *old[1:]], old[::2], old[:2]):
        assert compare(old, new).headline == "LOST SUPPORT: 1 result"
        assert compare(old, new, suite="later").passes


def test_format_2_tells_a_narrowed_subject_from_another_draw(compare):
    def passes(laws, seeded, **fields):
        kept = [cases("..", law=law, seeded=seeded) for law in laws]
        old = [each for r in kept for each in (r, replace(r, op="mm"))]
        return compare(old, kept, write=as_format_2, **fields).passes

    assert not passes(["b.one"], seeded=False, seed=1)
    assert passes(["b.one"], seeded=True)
    assert not passes(["b.one", "b.two", "b.three"], seeded=True)


def test_a_pass_that_was_tried_only_for_an_override_may_go_with_it(compare):
    with_extra = cases("...", extra=frozenset(["002"]))
    assert compare([with_extra], [cases("..")], strict=True).passes
    assert not compare([with_extra], [replace(cases("..u"), extra=with_extra.extra)]).passes
    assert not compare([cases("..")], [replace(cases("u.."), extra=with_extra.extra)]).passes
    assert not compare(
        [cases("..")], [replace(cases("u.."), extra=with_extra.extra)], write=as_format_2
    ).passes


def test_what_could_not_be_judged_is_never_excused(compare):
    unjudged = cases("--", fails=True, cause="the compiler is disabled")
    assert compare([unjudged], [unjudged]).failing == [unjudged]


def test_a_slow_law_that_the_run_does_not_name_is_not_lost(compare, monkeypatch):
    law = replace(all_laws()["dispatch.dtypes"], slow=True)
    monkeypatch.setitem(all_laws(), law.id, law)
    assert compare([cases("..", law=law.id)], []).passes
    assert not compare([cases("..", law=law.id)], [], laws=["*", law.id]).passes


def test_a_required_op_that_no_case_fits_fails_a_whole_run():
    run = run_of(FINE, cases("--", "mm"), required={"s": ["mm", "t", "addmm"]})
    assert judge(run).gaps == ["s requires mm, addmm, but no case of that fits it"]
    assert judge(replace(run, laws=["a.*"])).passes


def test_an_explored_run_is_compared_by_its_causes(compare):
    old = cases("W", law="explore.programs", ids="found", cause="old")
    assert compare([OLD_BUG], [old], profile="explore").passes
    assert not compare(
        [OLD_BUG], [cases("W", law=old.law, cause="fresh")], profile="explore"
    ).passes


@pytest.mark.parametrize(
    ("jobs", "complaint"),
    [
        ([("t", "cpu", "a.one")], "lacks the subject t, and has r, s"),
        ([("r", "cpu", "a.one"), ("t", "cpu", "a.one")], "lacks the subject t, and has s"),
        ([("s", "sim", "a.one")], "shares nothing with this run"),
        ([("s", "cpu", "b.one")], "shares nothing with this run"),
    ],
)
def test_a_baseline_that_does_not_fit_is_wrong_usage(jobs, complaint):
    baseline = Baseline.of(run_of(cases("."), cases(".", subject="r")))
    with pytest.raises(UsageError, match=complaint):
        baseline.check_fits(jobs)
    baseline.check_fits([*baseline.jobs, *jobs])


@pytest.mark.parametrize(
    ("old", "new", "cause", "headline"),
    [
        ("W..", "W..", "bug", "NO NEW FAULTS"),
        ("W..", "WW.", "bug", "NEW FAULTS"),
        ("W..", "WC.", "old", "NEW FAULTS"),
        ("W..", ".W.", "bug", "NEW FAULTS"),
        ("WC.", "WW.", "fresh", "NEW FAULTS"),
        ("CC.", "CW.", "bug", "NEW FAULTS"),
        ("WC.", "WW.", "bug", "NO NEW FAULTS"),  # the crash had hidden the old bug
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
    shown = text.describe(compare([cases("W..C")], [cases("WWWW", cause="new")]))
    assert (
        "since the baseline: 2 cases went from pass to wrong, 1 case went from crash to wrong "
        "(cause: new)"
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


def test_a_known_fault_hides_no_case_that_got_worse(compare):
    def known(letters):
        return cases(letters, verdict="known", fails=False)

    assert compare([known("W.")], [known("W.")], strict=True).passes
    assert compare([known("W.")], [cases("W.")], strict=True).passes
    assert not compare([known("W.")], [known("Wu")]).passes
    assert compare([known("W..")], [known("WW.")]).headline == "NEW FAULTS: 1 cause"
    assert not compare([cases("..")], [known("W.")]).passes


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        *[("W..", "WW..", True), ("...", "..u", True), ("uu", "uuu", True)],
        *[("..u", "..W", False), ("..", "uu", False)],
    ],
)
@FORMATS
def test_other_cases_that_the_adapter_asks_for(compare, write, old, new, passes):
    assert compare([cases(old)], [cases(new, ids="other")], write=write).passes == passes


def test_other_cases_of_one_op_leave_the_rest_exact(compare):
    old, new = [cases("W."), cases("..", "mul")], [cases("WW"), cases("...", "mul")]
    assert compare(old, new).failing == new[:1]


def test_a_law_that_the_baseline_lacks_is_excused_by_no_cause(compare):
    judgement = compare([OLD_BUG], [OLD_BUG, cases("W.", cause="old")])
    assert not judgement.passes
    assert "the baseline lacks a.one for s on cpu" in judgement.notes[0]


def test_a_baseline_of_verdicts_gates_by_them_and_says_how_to_upgrade(compare):
    def as_format_1(report):
        verdicts = {"s": {"cpu": {"a.one": {"a": "wrong", "b": "pass"}}}}
        return json.dumps({"format": 1, "seed": 0, "verdicts": verdicts})

    def gate(b, **fields):
        return compare(
            [], [cases("WW", "a"), cases(b, "b", seeded=True)], write=as_format_1, **fields
        )

    assert gate("..").passes
    assert "to upgrade it, write it again with --save-baseline" in gate("..").notes[0]
    assert not any([gate("W.").passes, gate("W.", seed=1).passes, gate("uu").passes])
    assert gate("uu", seed=1).passes


@pytest.mark.parametrize("narrowed", [{"ops": ["add"]}, {"rerun": True}])
def test_ops_that_were_not_asked_for_are_neither_lost_nor_gone(compare, narrowed):
    old = [OLD_BUG, cases("W."), cases("W.", "mul"), cases("..", "neg")]
    judgement = compare(old, [cases("W.")], strict=True, **narrowed)
    assert (judgement.passes, judgement.changes) == (True, [])
    assert not compare(old, [cases("WW")], **narrowed).passes


def test_a_baseline_of_some_ops_does_not_take_the_others_for_refused():
    baseline = Baseline.of(run_of(cases("W."), cases("uu", "exp"), ops=["add", "exp"]))
    assert judge(run_of(cases("W."), cases("W.", "exp")), baseline).passes
    assert not judge(run_of(cases("W."), cases("W.", "mul", "fresh")), baseline).passes


def test_a_law_that_the_suite_did_not_finish_is_neither_lost_nor_gone(compare):
    error = Result("s", "a.one", "cpu", None, "not_exercised", suite_error="KeyError")
    judgement = compare([cases("W."), cases("..", "mul")], [error], strict=True)
    assert (judgement.exit_status, judgement.changes, judgement.gaps) == (3, [], [])
    assert ("s", "cpu", "a.one") not in Baseline.of(run_of(cases(".."), error)).jobs


def mended(result):
    outcomes = dict.fromkeys(result.outcomes, "pass")
    return replace(result, verdict="pass", fails=False, cause=None, causes={}, outcomes=outcomes)


def test_a_baseline_of_50_000_cases_stays_small_and_a_change_touches_few_lines():
    draw = random.Random(0)
    results = []
    for law in range(10):
        for op in range(700):
            letters = "." * 7 if draw.random() < 0.9 else "".join(draw.choices("..uuWC", k=9))
            name = f"{chr(ord('a') + op % 26)}_some_op{op}"
            ids = str(draw.random())
            results.append(cases(letters, name, f"bug {op % 9}", law=f"a.law{law}", ids=ids))
    before = saved(run_of(*results))
    assert len(before) < 250_000
    assert before.count("\n") < 100
    mend = [mended(result) if result.cause == "bug 4" else result for result in results]
    diff = difflib.unified_diff(before.splitlines(), saved(run_of(*mend)).splitlines(), n=0)
    cause, *packed = [line for line in diff if line.startswith(("- ", "+ "))]
    assert cause.startswith('-     "bug 4": "wrong: ')
    assert [line[:10] for line in packed] == ['-   "cpu":', '+   "cpu":']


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
