"""Run the jobs on every tensor subject of the field trials and the reference, and print the table.

The reports go to reports/works-with. Each library has a process of its own, as in run.py.
"""

import subprocess
import sys
from pathlib import Path

from tensorlaws._kinds.tensor.subject import JOBS
from tensorlaws._report import files, works_with

HERE = Path(__file__).parent
REPORTS = Path("reports", "works-with")
TARGETS = {
    path.name.removesuffix("_subjects.py"): str(path)
    for path in sorted(HERE.glob("*_subjects.py"))
    if "TensorSubject" in path.read_text(encoding="utf-8")
} | {"reference": "tensorlaws_impl.subjects"}
MARKS = {"works": "yes", "blocked": "no", "wrong": "**wrong**", "crash": "**crash**"}


def main() -> None:
    REPORTS.mkdir(parents=True, exist_ok=True)
    print(f"| subject | {' | '.join(JOBS)} |\n{'|---' * (len(JOBS) + 1)}|")
    for name in sys.argv[1:] or TARGETS:
        report = REPORTS / f"{name}.json"
        report.unlink(missing_ok=True)
        command = [sys.executable, "-m", "tensorlaws", "check", TARGETS[name], "--no-scripts"]
        command += [*(f"--law=works_with.{job}" for job in JOBS), f"--json={report}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if "applies to" in done.stderr:  # no job does, since its subjects hold no data
            continue
        if done.returncode > 1:
            sys.exit(done.stderr)
        for (subject, _), rows in works_with.table(files.read_report(report)).items():
            marks = {row.job: MARKS.get(row.status, row.status) for row in rows}
            print(f"| {subject} | {' | '.join(marks.get(job, '') for job in JOBS)} |", flush=True)


if __name__ == "__main__":
    main()
