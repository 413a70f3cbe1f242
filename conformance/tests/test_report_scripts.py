"""The folder of scripts: their names, and which files a run may remove."""

import os
import re
import shutil
from pathlib import Path

import pytest

from report_builders import cases, run_of
from tensorlaws._report import baseline_file, files, scripts
from tensorlaws._report.baseline import Baseline
from tensorlaws._report.publish import Publisher
from tensorlaws._report.scripts import FOLDER

FINE = cases("..", "abs")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fault(op="add", cause="bug", letters="W.", **more):
    return cases(letters, op, cause, script=f"print({op!r})\n", **more)


def run(*results):
    results = scripts.attach(list(results))
    scripts.write(results)
    return results


def names():
    return sorted(path.name for path in FOLDER.glob("*.py"))


def test_a_cause_has_one_file_which_is_that_of_its_head():
    results = run(
        fault("pow", complexity=5), fault("mul", letters="C"), fault("t", "another"), FINE
    )
    assert names() == ["s-a.one-mul-cpu.py", "s-a.one-t-cpu.py"]
    assert results[0].repro == results[1].repro == "tensorlaws-repro/s-a.one-mul-cpu.py"
    assert all(Path(result.repro).read_text() == result.script for result in results[:3])
    assert results[0].script == "print('mul')\n"
    assert results[3] == FINE
    assert run(*results) == results  # as when `merge` reads them again


def test_any_subjects_get_distinct_and_safe_names():
    subjects = ["int8 (sym)", "int8 [sym]", "x" * 300, "x" * 301, "a\nb", "../up", "Q", "q", "量"]
    results = run(*(fault("é" * 300, subject=name) for name in subjects))
    assert len({name.lower() for name in names()}) == len(subjects)
    assert all(re.fullmatch(r"\w[\w.-]{,200}", name, re.ASCII) for name in names())
    assert sorted(Path(result.repro).name for result in results) == names()


def test_a_run_removes_the_scripts_of_the_last_and_nothing_else():
    old, edited = (Path(result.repro) for result in run(fault("old", "1"), fault("edited", "2")))
    shutil.copy(old, FOLDER / "copy.py")
    mine = edited.read_text().replace("print", "breakpoint(); print")
    edited.write_text(mine)
    (FOLDER / "notes.py").write_bytes(b"\xff")
    (FOLDER / "folder.py").mkdir()
    name, text = "s-a.one-add-cpu.py", "print()\n"  # as the last release wrote it
    signature = f"# abcdef-{scripts._checksum(name, text)}: the next run removes this file\n"
    (FOLDER / name).write_text(text + signature)
    [again] = run(fault("edited", "2"))
    assert again.repro == "tensorlaws-repro/s-a.one-edited-cpu-2.py"
    run(FINE)
    assert names() == ["copy.py", "folder.py", "notes.py", edited.name]
    assert edited.read_text() == mine


def test_a_narrow_run_removes_only_the_scripts_that_it_has_tried_again():
    others = (
        fault(cause="3", law="b.one"),
        fault(cause="4", subject="t"),
        fault("t", "5", lane="sim"),
    )
    run(fault("mm", "1"), fault("mul", "2"), *others)
    before = names()
    scripts.write(scripts.attach([cases("..", "mm"), FINE]), all_ops=False)
    assert set(before) - set(names()) == {"s-a.one-mm-cpu.py"}
    run(FINE)
    assert set(before) - set(names()) == {"s-a.one-mm-cpu.py", "s-a.one-mul-cpu.py"}


def test_a_run_without_faults_makes_no_folder():
    run(FINE)
    scripts.write_for_test([FINE])
    assert os.listdir() == []


def test_the_tests_of_one_pytest_run_share_the_folder():
    old, not_run = run(fault("old", "mended"), fault(cause="other", law="c.one"))
    for result in (old, not_run):
        os.utime(result.repro, (0, 0))
    [first] = scripts.write_for_test([fault()])
    [same, other] = scripts.write_for_test([fault(law="b.one"), fault("t", "2", law="b.one")])
    scripts.write_for_test([FINE])
    assert (same.repro, same.script) == (first.repro, first.script)
    assert names() == [Path(result.repro).name for result in (first, other, not_run)]


def test_a_cause_that_got_worse_has_the_script_of_what_is_new():
    baseline = Path("baseline")
    baseline.write_text(baseline_file.to_json(Baseline.of(run_of(fault(), cases("..", "pow")))))
    report = run_of(fault(), fault("pow", complexity=5))
    assert Publisher({"--json": Path("report")}, {}, baseline).publish(report) == 1
    assert names() == ["s-a.one-pow-cpu.py"]
    assert {Path(r.repro).name for r in files.read_report(Path("report")).results} == {*names()}
