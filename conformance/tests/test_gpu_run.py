"""The GPU workflow and its script, rehearsed with sim in the place of cuda."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensorlaws._core.subject import Subject
from tensorlaws_impl import subjects

ROOT = Path(__file__).parents[2]
WORKFLOW = (ROOT / ".github" / "workflows" / "gpu.yml").read_text()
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


def gpu_run(*arguments, cwd):
    command = [sys.executable, ROOT / "scripts" / "gpu_run.py", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def read(path):
    return json.loads(path.read_text())


def test_no_pull_request_starts_the_workflow():
    triggers = re.search(r"^on:\n(.*?)\n\n", WORKFLOW, re.MULTILINE | re.DOTALL)[1]
    assert re.findall(r"^  (\w+):", triggers, re.MULTILINE) == ["push", "workflow_dispatch"]


@pytest.mark.lanes("sim")
def test_the_workflows_commands_finish_on_sim(tmp_path):
    judge, test, merge = re.findall(r"run: \S+python scripts/gpu_run.py (.*)", WORKFLOW)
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
def test_it_goes_on_past_a_part_that_hangs_and_keeps_earlier_parts(tmp_path):
    (tmp_path / "slow one.py").write_text("import time\ntime.sleep(600)\n")
    hanging = ["targets", "ranks", "--target", "slow one.py", "--minutes=0.01"]
    assert gpu_run(*hanging, "--device=sim", cwd=tmp_path).returncode == 1
    done = gpu_run("bench", "--workload=hooks.evicting.forward", "--device=sim", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert read(tmp_path / "gpu-results" / "bench.json")["machine"]["hardware"] == NO_GPU
    parts = read(tmp_path / "gpu-results" / "summary.json")["parts"]
    assert {name: part["outcome"] for name, part in parts.items()} == {
        "targets": "out of time",
        "ranks": "not run: it needs two GPUs",
        "bench": "passed",
    }


@pytest.mark.lanes("sim")
def test_a_rehearsal_is_not_mixed_into_the_results_of_a_gpu(tmp_path):
    earlier = json.dumps({"machine": {"hardware": "a GPU"}, "parts": {}})
    (tmp_path / "summary.json").write_text(earlier)
    done = gpu_run("--device=sim", "--out=.", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "summary.json").read_text()) == (2, earlier)
    assert "results of other hardware" in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_runs(tmp_path):
    done = gpu_run(cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "lane cuda is absent" in done.stderr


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
def test_bad_arguments(tmp_path, arguments, message):
    done = gpu_run(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr


def test_missing_packages_are_named(tmp_path):
    command = [sys.executable, "-I", "-S", ROOT / "scripts" / "gpu_run.py"]  # no site-packages
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert re.search(r"lacks expecttest, .*pytest, .*torch", done.stderr)
