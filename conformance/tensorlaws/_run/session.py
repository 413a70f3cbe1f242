"""The pytest session under ``tensorlaws check``: jobs go in, results come out."""

import contextlib
import dataclasses
import io
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from tensorlaws._core.errors import UsageError
from tensorlaws._core.result import Result
from tensorlaws._run.supervisor import Job, supervisor

_TEST_FILE = """\
from tensorlaws._run.session import pytest_generate_tests, test_job
"""


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    jobs = json.loads((metafunc.config.rootpath / "jobs.json").read_text(encoding="utf-8"))
    metafunc.parametrize("job", [Job(**fields) for fields in jobs])


def test_job(job: Job, record_property: Callable[[str, object], None]) -> None:
    # Properties are what xdist carries back from its processes.
    record_property("job", dataclasses.asdict(job))
    try:
        record_property("results", [dataclasses.asdict(r) for r in supervisor.run(job)])
    except UsageError as error:
        record_property("usage", str(error))
        raise


class _Collector:
    def __init__(self, progress: Callable[[Job, list[Result]], None]) -> None:
        self.progress = progress
        self.results: dict[Job, list[Result]] = {}
        self.usage: str | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        found: dict[str, Any] = dict(report.user_properties) if report.when == "call" else {}
        self.usage = self.usage or found.get("usage")
        if "results" in found:
            job = Job(**found["job"])
            self.results[job] = [Result(**fields) for fields in found["results"]]
            self.progress(job, self.results[job])


def run_jobs(
    jobs: Sequence[Job], workers: int, progress: Callable[[Job, list[Result]], None]
) -> list[Result]:
    """Run the jobs under a pytest that none of the user's settings or plugins reach."""
    collector, output = _Collector(progress), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        root = Path(folder)
        test_file = root / f"test_{root.name}.py"
        test_file.write_text(_TEST_FILE)
        (root / "pytest.ini").write_text("[pytest]\n")
        (root / "jobs.json").write_text(json.dumps([dataclasses.asdict(job) for job in jobs]))
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        patch.delenv("PYTEST_PLUGINS", raising=False)
        options = [str(test_file), "-c", str(root / "pytest.ini"), "--confcutdir", folder]
        options += ["-xqs", "-p", "no:cacheprovider", "--import-mode=importlib"]
        if workers > 1:
            options += ["-p", "xdist.plugin", "-n", str(workers), "--dist", "worksteal"]
            supervisor.stop()
        with contextlib.redirect_stdout(output):
            status = pytest.main(options, plugins=[collector])
    if collector.usage is not None:
        raise UsageError(collector.usage)
    if len(collector.results) < len(jobs):
        if status == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in output.getvalue():
            raise KeyboardInterrupt
        raise RuntimeError(f"pytest did not finish the run:\n{output.getvalue()}")
    return [result for job in jobs for result in collector.results[job]]
