"""The ``tensorlaws`` command. Exit status: 0 conforms, 1 faults, 2 wrong usage."""

import argparse
import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tensorlaws._lanes import LANES
from tensorlaws._law import all_laws
from tensorlaws._report import files, text
from tensorlaws._report.model import Report
from tensorlaws._result import VERDICTS, Result
from tensorlaws._run.plan import plan
from tensorlaws._run.repro import write_scripts
from tensorlaws._run.session import run_jobs
from tensorlaws._run.supervisor import Job
from tensorlaws._settings import PROFILES, UsageError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorlaws", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = commands.add_parser("check", help="judge subjects against plain torch")
    check.set_defaults(run=_check)
    add = check.add_argument
    add("targets", nargs="+", metavar="TARGET", help="file.py or package.module, and maybe :name")
    add("--device", action="append", choices=LANES, help="a lane to run on (default: cpu)")
    add("--profile", choices=list(PROFILES), default="quick", help="how hard to try")
    add("--law", action="append", metavar="GLOB", help="run only the laws that match")
    add("--seed", type=int, default=0, metavar="N", help="picks the cases (default: 0)")
    add("--timeout", type=float, metavar="SECONDS", help="the time that one case may take")
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("-n", type=int, default=1, dest="workers", metavar="WORKERS", help="processes to use")
    commands.add_parser("laws", help="list every law").set_defaults(run=_laws)
    return parser


def _check(args: argparse.Namespace) -> int:
    lanes = list(dict.fromkeys(args.device or ["cpu"]))
    jobs = plan(args.targets, lanes, args.law or ["*"], args.profile, args.seed, args.timeout)
    finished = itertools.count(1)

    def progress(job: Job, results: list[Result]) -> None:
        counts = Counter(result.verdict for result in results)
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
        line = f"[{next(finished)}/{len(jobs)}] {job.subject}  {job.law}  {job.lane}: {tally}"
        print(line, file=sys.stderr, flush=True)

    report = Report(run_jobs(jobs, args.workers, progress), args.seed, args.profile, lanes)
    print(f"\n{text.describe(report)}")
    write_scripts(report.results)
    if args.json:
        files.write_json(report, args.json)
    return 0 if report.conforms else 1


def _laws(args: argparse.Namespace) -> int:
    width = max(map(len, all_laws()))
    for law in all_laws().values():
        print(f"{law.id:{width}}  {law.statement}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except UsageError as error:
        print(f"tensorlaws: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
