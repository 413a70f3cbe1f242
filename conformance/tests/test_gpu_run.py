"""The GPU workflow and its script, rehearsed with sim in the place of cuda."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scripts import gpu_probe, gpu_run

from tensorlaws import _cli
from tensorlaws._core.subject import Subject
from tensorlaws_impl import subjects

ROOT = Path(__file__).parents[2]
WORKFLOWS = ROOT / ".github" / "workflows"
WORKFLOW = (WORKFLOWS / "gpu.yml").read_text()
NO_GPU = "no GPU (a rehearsal on sim)"

# A law and an op for each kind of subject. The first imports OpInfo, which changes torch's state.
LAWS = {
    "dispatch.errors": "cat",
    "offload.races": "steady_inference",
    "recorder.values": "views",
    "state.move": "to_host",
}
ON_SIM = ["--device=sim", "-n1", "-ktest_lane"]
ON_SIM += [option for law, op in LAWS.items() for option in (f"--law={law}", f"--op={op}")]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The script's exit status on sim. It probes in this process, which has imported torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_run, "probe_lane", gpu_probe.probe)

    def run(*arguments):
        try:
            return gpu_run.main([*arguments, "--device=sim", "-n1"])
        except SystemExit as refusal:
            return refusal.code

    return run


def outcomes():
    parts = read(Path("gpu-results", "summary.json"))["parts"]
    return {name: part["outcome"] for name, part in parts.items()}


def read(path):
    return json.loads(path.read_text())


def test_no_pull_request_starts_the_workflow():
    triggers = re.search(r"^on:\n(.*?)\n\n", WORKFLOW, re.MULTILINE | re.DOTALL)[1]
    assert re.findall(r"^  (\w+):", triggers, re.MULTILINE) == ["push", "workflow_dispatch"]


@pytest.mark.parametrize("path", sorted(WORKFLOWS.glob("*.yml")), ids=lambda path: path.name)
def test_no_run_on_main_is_dropped(path):
    """Of the runs that wait in one group, GitHub keeps only the latest unless told to queue."""
    [block] = re.findall(r"^concurrency:\n(.*?)\n\n", path.read_text(), re.MULTILINE | re.DOTALL)
    if "queue: max" in block:
        assert "cancel-in-progress" not in block  # GitHub refuses the two together
    else:
        assert "|| github.run_id }}" in block


@pytest.mark.sweep
@pytest.mark.lanes("sim")
def test_the_workflows_commands_finish_on_sim(tmp_path):
    judge, test, merge = re.findall(r"run: exec \S+python scripts/gpu_run.py (.*)", WORKFLOW)
    variables = {"PART": "reference", "GITHUB_STEP_SUMMARY": "step.md"}
    for line, shard in [(judge, "1/2"), (judge, "2/2"), (test, ""), (merge, "")]:
        program = [sys.executable, ROOT / "scripts" / "gpu_run.py", *ON_SIM]
        done = subprocess.run(
            ["bash", "-c", f'"$@" {line}', "bash", *program],
            cwd=tmp_path,
            env=os.environ | variables | {"SHARD": shard},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    reports = tmp_path / "reports"
    results = read(reports / "report.json")["results"]
    defined = {value.name for value in vars(subjects).values() if isinstance(value, Subject)}
    assert {r["subject"] for r in results if r["verdict"] == "pass"} == defined - {"sharded"}
    assert {r["device"] for r in results} == {"sim"}
    assert "CONFORMS" in (tmp_path / "step.md").read_text().upper()
    assert " passed" in (reports / "log.txt").read_text()
    for name in ("reference-1of2.json", "summary-2of2.json", "summary.json"):
        assert read(reports / name)["machine"]["hardware"] == NO_GPU


@pytest.mark.lanes("sim")
def test_it_goes_on_past_a_part_that_hangs_and_keeps_earlier_parts(run, monkeypatch):
    Path("slow one.py").write_text("import time\ntime.sleep(600)\n")
    assert run("targets", "ranks", "--target", "slow one.py", "--minutes=0.005") == 1

    def in_this_process(command, seconds, log):
        return "failed" if _cli.main(command[2:]) else "passed"

    probe = gpu_probe.probe("sim")
    probe["subjects"] |= {"engine": ["tensorlaws_impl.subjects:stateful_tensor"], "tensors": []}
    monkeypatch.setattr(gpu_run, "probe_lane", lambda lane: probe)
    monkeypatch.setattr(gpu_run, "execute", in_this_process)
    assert run("bench", "engine", "--workload=payload", "--law=state.move", "--op=to_host") == 0
    for name in ("bench.json", "engine.json"):
        assert read(Path("gpu-results", name))["machine"]["hardware"] == NO_GPU
    assert outcomes() == {
        "targets": "out of time",
        "ranks": "not run: it needs two GPUs",
        "bench": "passed",
        "engine": "passed",
    }


@pytest.mark.lanes("sim")
def test_sigterm_stops_the_part_and_records_it(run, monkeypatch, capfd):
    part = "import os, time; print('pid', os.getpid()); os.kill(os.getppid(), 15); time.sleep(600)"
    monkeypatch.setattr(gpu_run, "command_of", lambda *_: ["-c", part])
    assert run("engine", "bench") == 143
    assert outcomes() == {"engine": "stopped by SIGTERM"}
    with pytest.raises(ProcessLookupError):
        os.kill(int(re.search(r"^pid (\d+)", capfd.readouterr().out, re.MULTILINE)[1]), 0)


def test_the_tests_part_starts_with_the_engine_and_repeats_no_law():
    command = gpu_run.command_of("tests", gpu_run.parse(["tests"]), {"subjects": {}})
    assert Path(command[2]) == ROOT / "impl" / "tests"
    ignored = Path(command[command.index("--ignore") + 1])
    assert "def test_reference_conforms" in ignored.read_text()


@pytest.mark.lanes("sim")
def test_a_rehearsal_is_not_mixed_into_the_results_of_a_gpu(run, capsys):
    earlier = json.dumps({"machine": {"hardware": "a GPU"}, "parts": {}})
    Path("summary.json").write_text(earlier)
    assert (run("--out=."), Path("summary.json").read_text()) == (2, earlier)
    assert "results of other hardware" in capsys.readouterr().err


@pytest.mark.lanes("sim")
def test_a_file_of_the_users_is_not_replaced(run, capsys):
    Path("bench.json").write_text("mine")
    assert (run("--out=."), Path("bench.json").read_text()) == (2, "mine")
    assert "bench.json is not of an earlier run" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_runs(tmp_path, capfd):
    with pytest.raises(SystemExit, match="2"):
        gpu_run.main(["--out", str(tmp_path / "results")])
    assert list(tmp_path.iterdir()) == []
    assert "lane cuda is absent" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["laws"], "unknown part 'laws'"),
        (["engine", "--target", "mine.py"], "--target is used by the part `targets`"),
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["--shard", "2"], "--shard must be I/N"),
        (["merge"], "holds no shard's report"),
    ],
)
def test_bad_arguments(run, capsys, arguments, message):
    assert run(*arguments) == 2
    assert message in capsys.readouterr().err


def test_missing_packages_are_named(tmp_path):
    command = [sys.executable, "-I", "-S", ROOT / "scripts" / "gpu_run.py"]  # no site-packages
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert re.search(r"lacks coverage, expecttest, .*pytest, .*torch", done.stderr)
