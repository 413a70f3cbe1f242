"""The search: from the command, and in this process on a clock that counts its readings."""

import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tensorlaws import _cli
from tensorlaws._explore.memory import Memory
from tensorlaws._explore.search import Search, Task
from tensorlaws._explore.space import MACHINES
from tensorlaws._run.pool import Worker
from tensorlaws._run.trials import open_trial

SUBJECTS = Path(__file__).with_name("explored_subjects.py")
PLANTED = Path(__file__).parents[1] / "reported" / "planted.py"
CONTROLS = "tensorlaws._kinds.tensor.controls"


@pytest.fixture
def explore(tmp_path, monkeypatch, capsys):
    """Search the rolls of a subject in an empty folder, for the status, output and faults."""
    monkeypatch.chdir(tmp_path)

    def explore(subject, *options, seconds=120):
        given = ["--op=roll", "-n1", "--json=report.json", f"--max-time={seconds}", *options]
        status = _cli.main(["explore", f"{SUBJECTS}:{subject}", *given])
        results = json.loads(Path("report.json").read_text())["results"]
        return status, capsys.readouterr().out, [each for each in results if each["fails"]]

    return explore


@pytest.mark.sweep
def test_a_fault_is_shrunk_kept_gated_and_mended(explore):
    status, out, [fault] = explore("rolls", "--seed=1", "-x")
    assert (status, fault["verdict"], fault["op"]) == (1, "wrong", "roll")
    assert "explored_subjects.py:" in fault["blame"]
    assert fault["script"].count("roll(") == 2  # the one call, and the message
    script = [sys.executable, fault["repro"]]
    assert subprocess.run(script, capture_output=True).returncode == 1

    status, out, [again] = explore("rolls", "--seed=2", "--save-baseline=old.json", seconds=1)
    assert (status, again["cause"]) == (1, fault["cause"])
    source = SUBJECTS.read_text().splitlines()
    assert (
        f"explored_subjects.py: {source.index('        return ' + json.dumps('unreached')) + 1}"
        in out
    )
    status, out, _ = explore("rolls", "--seed=3", "--baseline=old.json", seconds=1)
    assert (status, "NO NEW FAULTS" in out) == (0, True)

    Path("script.py").write_text(fault["script"])
    Path("mended").touch()
    assert subprocess.run([sys.executable, "script.py"]).returncode == 0
    assert explore("rolls", "--seed=4", seconds=2)[0] == 0


@pytest.mark.parametrize(
    ("subject", "words"),
    [("dies", "SIGSEGV"), pytest.param("hangs", "did not end", marks=pytest.mark.sweep)],
)
def test_a_death_is_a_fault(explore, subject, words):
    status, _, [fault] = explore(subject, "--seed=1", "-x", "--timeout=2", "--no-scripts")
    assert (status, fault["verdict"]) == (1, "crash")
    assert words in fault["message"]


@pytest.mark.sweep
def test_a_search_ends_on_time(explore):
    start = time.monotonic()
    status, _, [failure] = explore("hangs", "--seed=1", "--timeout=100", seconds=3)
    assert (status, failure["verdict"]) == (1, "not_exercised")
    assert time.monotonic() - start < 60  # and not after the case's time-out


def _search(target, seconds):
    """Time is what the clock's readings add up to, so the same cases run on any machine."""
    trial, memory, readings = open_trial(target, "cpu", "explore"), Memory(), itertools.count()
    kind = trial.adapter._kind
    task = Task(target, trial.adapter.name, kind, "cpu", (MACHINES[kind].law,), scripts=False)
    for _ in Search(task, trial, memory, clock=lambda: next(readings) / 1000).run(seconds):
        if memory.explained:
            break
    yield memory.cases, [fault.message for fault in memory.faults.values()]


def search(target, seconds):
    with Worker(target) as worker:
        [(cases, faults)] = worker.call(_search, target, seconds)
    return cases, faults


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("NinthWriteIsLost", marks=pytest.mark.sweep),
        pytest.param("HalvesWideGradients", marks=pytest.mark.sweep),
        "RecordsBytesOfRankFive",
        "CopiesWholeBlocks",
    ],
)
def test_each_machine_finds_a_planted_fault(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert search(f"{PLANTED}:{name}", seconds=120)[1]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("target", "seconds"),
    [
        (f"{CONTROLS}:empty_subclass", 2),
        (f"{CONTROLS}:sound_wrapper", 2),
        ("tensorlaws_impl.subjects:offload", 0.1),
        ("tensorlaws_impl.subjects:input_storage", 1),
        ("tensorlaws_impl.subjects:stateful_tensor", 1),
    ],
)
def test_a_sound_subject_gives_no_alarm(target, seconds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases, faults = search(target, seconds)
    assert cases > 10
    assert faults == []
