"""Runs that end early, and machines that are slow, small or oddly set up."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tensorlaws import _cli
from tensorlaws._report import console
from tensorlaws._run import machine, pool

SUBJECTS = Path(__file__).with_name("command_subjects.py")
TWO_LAWS = ["--law=recorder.flags", "--law=recorder.identity", "-n1"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_ends_the_run_with_a_partial_report(number, monkeypatch, capsys, request):
    def say(words):
        if words.startswith("WRONG"):  # as soon as it is found
            os.kill(os.getpid(), number)

    earlier = signal.signal(number, signal.default_int_handler)  # a shell may have it ignored
    request.addfinalizer(lambda: signal.signal(number, earlier))
    monkeypatch.setattr(console, "say", say)
    targets = f"{SUBJECTS}:clones", f"{SUBJECTS}:hangs"
    outputs = "--json=report", "--html=page", "--save-baseline=baseline"
    assert _cli.main(["check", *targets, *TWO_LAWS, *outputs]) == 128 + number
    out, report = capsys.readouterr().out, json.loads(Path("report").read_text())
    assert out.endswith(f"FAULTS: 1 cause; PARTIAL: stopped early by {number.name}\n")
    assert report["partial"] == number.name
    [fault] = [row for row in report["results"] if row["fails"]]
    assert Path(fault["repro"]).exists()
    assert ("PARTIAL" in Path("page").read_text(), Path("baseline").exists()) == (True, False)
    assert _cli.main(["merge", "report"]) == 1


def test_x_stops_at_the_first_fault_that_fails_the_run(capsys):
    clones = ["check", f"{SUBJECTS}:clones", *TWO_LAWS]
    assert _cli.main([*clones, "-x"]) == 1
    out = capsys.readouterr().out
    assert "reproduce: python" in out
    assert out.endswith("FAULTS: 1 cause; PARTIAL: stopped early by -x\n")
    assert _cli.main([*clones, "--save-baseline=baseline", "--no-scripts"]) == 1
    assert _cli.main([*clones, "--baseline=baseline", "--no-scripts", "-x"]) == 0


@pytest.mark.parametrize(
    ("name", "options"), [("stalls_once", ["--timeout=1"]), ("killed_once", [])]
)
def test_a_stall_or_a_kill_that_does_not_repeat_is_no_crash(name, options):
    assert _cli.main(["check", f"{SUBJECTS}:{name}", "--law=recorder.flags", *options]) == 0
    assert Path("happened").exists()


def test_the_time_in_which_the_supervisor_stood_still_does_not_count(monkeypatch):
    with pool.Worker(str(SUBJECTS)) as worker:
        worker.poll()
        now = pool.time.monotonic
        monkeypatch.setattr(pool.time, "monotonic", lambda: now() + 10 * pool.IDLE_SECONDS)
        assert worker.poll() == ([], False)


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform == "win32", reason="its pipes have no path")
def test_a_long_tmpdir_works_and_is_left_empty(tmp_path):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    command = [sys.executable, "-m", "tensorlaws", "check", f"{SUBJECTS}:right", TWO_LAWS[1]]
    ending = subprocess.run(command, env={**os.environ, "TMPDIR": str(folder)}, capture_output=True)
    assert (ending.returncode, list(folder.iterdir())) == (0, []), ending.stderr


GIB = 2**30


@pytest.mark.parametrize(
    ("groups", "files", "workers"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "50000 100000"}, 1),
        ("0::/job", {"job/memory.max": str(4 * GIB)}, 2),
        ("0::/", {"memory.max": str(GIB)}, 1),
        ("2:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "2", "cpu/cpu.cfs_period_us": "1"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, 8),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": str(6 * GIB)}, 4),
        ("0::/", {"../../../proc/meminfo": "MemAvailable: 8000000 kB"}, 5),
    ],
)
def test_the_default_number_of_workers(groups, files, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    texts = {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable: 99000000 kB"}
    for name, text in (texts | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        path = Path(os.path.normpath(tmp_path / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert machine.default_workers(["cpu", "sim"], tmp_path) == workers
    assert machine.default_workers(["cpu", "cuda"], tmp_path) == 1
