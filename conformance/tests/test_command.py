"""The command from end to end. Most tests call it in this process, to spare a start of torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tensorlaws import _cli
from tensorlaws._core.law import all_laws

SUBJECTS = Path(__file__).with_name("command_subjects.py")
RIGHT, CLONES = f"{SUBJECTS}:right", f"{SUBJECTS}:clones"
THREE_LAWS = ["--law", "recorder.flags", "--law", "recorder.identity", "--law", "*.snapshot"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder, for its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = _cli.main([str(argument) for argument in arguments])
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run


def saved(name):
    return json.loads(Path(name).read_text())


def test_a_right_subject_conforms(run):
    status, out, err = run("check", RIGHT, "--law", "recorder.identity", "--seed", 7)
    assert status == 0
    assert out.endswith("CONFORMS\n")
    assert "seed 7; lanes not run: meta, sim, cuda" in out
    assert "[1/1] right  recorder.identity  cpu: 1 pass" in err
    assert list(Path().iterdir()) == []


def test_a_fault_is_told_and_its_script_runs(run):
    status, out, _ = run("check", CLONES, "--law", "recorder.flags", "--json", "report.json")
    assert status == 1
    assert out.startswith("WRONG  clones  recorder.flags  bits  cpu\n")
    [fault] = [row for row in saved("report.json")["results"] if row["verdict"] != "pass"]
    assert f"reproduce: python {fault['repro']}" in out
    script = subprocess.run([sys.executable, fault["repro"]], capture_output=True, text=True)
    assert script.returncode == 1


def test_a_report_holds_no_path_of_the_checkout(run, tmp_path, monkeypatch):
    monkeypatch.chdir(SUBJECTS.parent)
    monkeypatch.setattr("tensorlaws._report.scripts.write", lambda *arguments: None)
    run("check", CLONES, "--law", "recorder.flags", "--json", tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    assert "from command_subjects import Clones" in text
    assert str(SUBJECTS.parent) not in text


def test_a_seed_repeats_a_run(run):
    for name, seed in (("first", 1), ("other", 2), ("again", 1)):
        run("check", CLONES, "--law", "recorder.strides", "--seed", seed, "--json", name)
    assert Path("first").read_bytes() == Path("again").read_bytes()
    first, other = ([row["cases"] for row in saved(name)["results"]] for name in ("first", "other"))
    assert first != other


def test_shards_merge_into_the_whole_run(run):
    check = ["check", RIGHT, CLONES, *THREE_LAWS]
    whole = run(*check, "--json", "whole")
    statuses = [run(*check, "--shard", f"{i}/4", "--json", i)[0] for i in (1, 2, 3, 4)]
    assert sorted(statuses) == [0, 0, 0, 1]
    merged = run("merge", 3, 1, 4, 2, "--json", "merged", "--html", "page", "--summary", "summary")
    assert merged[:2] == whole[:2]
    assert Path("merged").read_bytes() == Path("whole").read_bytes()
    assert "FAULTS: 1 cause" in Path("page").read_text()
    assert "FAULTS: 1 cause" in Path("summary").read_text()

    run("check", CLONES, RIGHT, *THREE_LAWS, "--shard", "4/4", "--json", 4)
    status, _, err = run("merge", 1, 2, 3, 4)
    assert (status, "differ in their choice of targets" in err) == (2, True)


@pytest.mark.parametrize("save", ["--json", "--save-baseline"])
def test_a_baseline_excuses_old_faults(run, save):
    assert run("check", CLONES, *THREE_LAWS, save, "old")[0] == 1
    status, out, _ = run("check", CLONES, *THREE_LAWS, "--baseline", "old", "--strict-baseline")
    assert status == 0
    assert out.endswith("NO NEW FAULTS (the baseline excuses 1 cause)\n")
    assert "WRONG" not in out


def test_a_baseline_is_replaced_only_by_a_whole_run_that_passes(run):
    run("check", CLONES, *THREE_LAWS, "--json", "old")
    old = Path("old").read_text()
    in_place = ["check", CLONES, "--baseline", "old", "--json", "old"]
    for laws, status in ((THREE_LAWS[:2], 0), ([*THREE_LAWS, "--law", "recorder.strides"], 1)):
        came, _, err = run(*in_place, *laws)
        assert (came, "old is left as it was" in err) == (status, True)
        assert Path("old").read_text() == old
    assert run(*in_place, *THREE_LAWS, "--seed", 5)[0] == 0
    assert saved("old")["seed"] == 5


def test_only_the_ops_or_the_failures_that_are_asked_for_run_again(run):
    def ran(*options):
        status, *_ = run("check", RIGHT, CLONES, *options, "--json", "again")
        rows = saved("again")["results"]
        return status, saved("again")["seed"], {(r["subject"], r["law"], r["op"]) for r in rows}

    run("check", RIGHT, CLONES, *THREE_LAWS, "--seed", 4, "--json", "old")
    failed = {("clones", "recorder.flags", "bits")}
    assert ran("--failed", "old") == (1, 4, failed)
    assert ran("--failed", "again", "--seed", 0) == (1, 0, failed)
    assert ran("--failed", "old", "--baseline", "old", "--strict-baseline") == (0, 4, failed)
    both = failed | {("right", "recorder.flags", "bits")}
    assert ran("--op", "bi?s", "--law", "recorder.flags") == (1, 0, both)

    run("check", RIGHT, *THREE_LAWS, "--json", "clean")
    for options, complaint in [
        ([RIGHT, "--failed", "old"], "which is recorder.flags for clones on cpu"),
        ([CLONES, "--failed", "old", "--op", "x"], "has nothing that failed there"),
        ([CLONES, "--failed", "clean"], "nothing failed in it"),
        ([CLONES, "--failed", "old", "--html", "old"], "overwrite the file given as --failed"),
        ([CLONES, *THREE_LAWS, "--op", "bytes"], "'bytes' matches no op"),
    ]:
        status, out, err = run("check", *options)
        assert (status, out, complaint in err) == (2, "", True), err


def test_a_mistyped_op_is_wrong_usage_that_keeps_the_results_of_the_other_ops(run):
    ops = ["--op", "bits", "--op", "bytes"]
    status, out, err = run("check", RIGHT, *THREE_LAWS, *ops, "--json", "report")
    assert (status, "'bytes' matches no op" in err) == (2, True)
    assert out.rstrip().endswith("NOT CHECKED IN FULL")
    assert [(row["op"], row["verdict"]) for row in saved("report")["results"]] == [("bits", "pass")]


@pytest.mark.sweep
def test_a_mend_turns_the_rerun_green_is_named_and_removes_the_script(run):
    adapter = "from command_subjects import *\nSUBJECTS = RecorderSubject(name='s', make={})"
    Path("old.py").write_text(adapter.format("Clones"))
    Path("new.py").write_text(adapter.format("DeepCopier"))
    run("check", "old.py", "--law", "recorder.flags", "--json", "old")
    [script] = Path("tensorlaws-repro").glob("*.py")
    status, out, _ = run("check", "new.py", "--failed", "old", "--no-scripts")
    assert (status, script.exists()) == (0, True)
    assert "MENDED  s  recorder.flags  cpu\n  bits: was wrong, now pass" in out
    assert "note: mended 1 cause: " in out
    assert run("check", "new.py", "--failed", "old")[0] == 0
    assert list(script.parent.iterdir()) == []


def test_a_subject_that_refuses_everything_does_not_conform(run):
    status, out, _ = run("check", RIGHT, f"{SUBJECTS}:refuses", *THREE_LAWS)
    assert (status, "nothing passed for refuses on cpu" in out) == (1, True)


@pytest.mark.sweep
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_stderr_changes_neither_the_report_nor_the_status(tmp_path):
    command = [sys.executable, "-m", "tensorlaws", "check", RIGHT, "--law", "recorder.identity"]
    with open("/dev/full", "w") as full:
        ending = subprocess.run([*command, "--json", "out"], stderr=full, cwd=tmp_path)
    assert (ending.returncode, saved(tmp_path / "out")["results"][0]["verdict"]) == (0, "pass")


def test_a_run_that_checks_nothing_fails(run):
    status, out, _ = run("check", f"{SUBJECTS}:waiver", "--law", "recorder.strides")
    assert (status, "no case ran" in out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([f"{SUBJECTS}:wrong"], "no subject is named 'wrong' (it has: right, clones"),
        ([RIGHT, "--law", "recoder.*"], "no law matches 'recoder.*'"),
        ([RIGHT, "--law", "state.*"], "no law that matches state.* applies to right"),
        ([f"{SUBJECTS}:broken"], "this wrap is broken"),
        ([RIGHT, *THREE_LAWS, "--shard", "1/4"], "a shard would be empty"),
        ([RIGHT, "--shard", "0/2"], "with I from 1 to N"),
        ([RIGHT, "--shard", "3/2"], "with I from 1 to N"),
        ([RIGHT, "-n", "0"], "at least 1"),
        ([RIGHT, "--timeout", "nan"], "not a number above 0"),
        ([RIGHT, "--device", "tpu"], "invalid choice"),
        ([RIGHT, "--json", "absent/report.json"], "there is no folder"),
        ([RIGHT, "--json", "reports/"], "names no file"),
        ([RIGHT, "--html", "."], "is a folder"),
        ([RIGHT, "--summary", "x" * 300], "cannot be written"),
        ([RIGHT, "--json", "same", "--html", "./same"], "overwrite the file given as --json"),
        (["adapter.py", "--json", "adapter.py"], "overwrite the file given as a target"),
        ([RIGHT, "--baseline", "absent.json"], "baseline absent.json cannot be read"),
        ([RIGHT, "--strict-baseline"], "needs --baseline"),
        (["absent.py"], "there is no file absent.py"),
    ],
)
def test_wrong_usage_is_named_before_any_law_runs(run, arguments, complaint):
    status, out, err = run("check", *arguments)
    assert (status, out) == (2, "")
    assert complaint in err
    assert "[1/" not in err
    assert list(Path().iterdir()) == []


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("name", "options", "death"),
    [
        ("segfaults", [], "killed the process (SIGSEGV)"),
        ("aborts", [], "killed the process (SIGABRT)"),
        ("hangs", ["--timeout", 3], "did not end within 3 s"),
    ],
)
def test_a_death_costs_one_result(run, name, options, death):
    status, out, _ = run("check", f"{SUBJECTS}:{name}", *THREE_LAWS, "--json", "out", *options)
    assert (status, death in out) == (1, True)
    results = saved("out")["results"]
    assert [(r["op"], r["verdict"]) for r in results if r["verdict"] != "pass"] == [
        ("bits", "crash")
    ]
    assert results[-1]["law"] == "recorder.identity"


@pytest.mark.sweep
def test_two_workers_give_the_report_of_one(run):
    check = ["check", CLONES, *THREE_LAWS, "--json"]
    _, out, _ = run(*check, "one")
    command = [sys.executable, "-m", "tensorlaws", *check, "two", "-n", "2"]
    two = subprocess.run(command, capture_output=True, text=True)
    assert (two.returncode, two.stdout) == (1, out), two.stderr
    assert saved("two") == saved("one")


def test_a_bug_of_the_suite_is_not_blamed_on_the_subject(run, monkeypatch):
    monkeypatch.setattr(_cli, "check", lambda *arguments: 1 / 0)
    status, _, err = run("check", RIGHT)
    assert (status, "ZeroDivisionError" in err) == (3, True)


def test_laws_lists_each_law_with_its_statement(run):
    status, out, _ = run("laws")
    assert status == 0
    listed = [tuple(line.split(maxsplit=1)) for line in out.splitlines()]
    assert listed == [(law.id, law.statement) for law in all_laws().values()]


def test_the_reference_of_the_laws_is_current(run):
    page = Path(__file__).parents[2] / "docs" / "laws.md"
    advice = "run: tensorlaws laws --markdown > docs/laws.md"
    assert run("laws", "--markdown")[1] == page.read_text(encoding="utf-8"), advice
