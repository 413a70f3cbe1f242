"""The ``tensorlaws`` command."""

import argparse
import io
import itertools
import math
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.law import all_laws
from tensorlaws._core.profile import PROFILES
from tensorlaws._core.result import Result
from tensorlaws._lanes import LANES
from tensorlaws._report import files, markdown
from tensorlaws._report.merge import merge
from tensorlaws._report.model import Report, Shard, installed_versions, tally
from tensorlaws._report.publish import Publisher
from tensorlaws._report.text import printable
from tensorlaws._run.jobs import Job
from tensorlaws._run.plan import plan
from tensorlaws._run.session import run_jobs

_OUTPUTS = {
    "--json": "write the report as JSON",
    "--save-baseline": "write the verdicts alone, as a small file to commit",
    "--html": "write the report as one web page",
    "--summary": "append a summary in Markdown, as to $GITHUB_STEP_SUMMARY",
}


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def _workers(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 86400")
    return seconds


def _file(text: str) -> Path:
    if not os.path.basename(text):  # Path would drop the slash, or take "" for "."
        raise argparse.ArgumentTypeError(f"{text!r} names no file")
    return Path(text)


def _add_reporting(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reports").add_argument
    for option, words in _OUTPUTS.items():
        add(option, type=_file, metavar="FILE", dest=option, help=words)
    add("--baseline", type=_file, metavar="FILE", help="fail only on new faults and lost support")
    add("--strict-baseline", action="store_true", help="also fail if a fault of it is gone")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorlaws",
        description="Check tensor subclasses, recorders and offload engines against plain torch.",
        epilog="exit status: 0 conforms, 1 faults, 2 wrong usage, 3 a bug in tensorlaws",
    )
    version = f"tensorlaws {installed_versions()['tensorlaws']}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, words: str) -> argparse.ArgumentParser:
        # An abbreviation in somebody's CI would stand in the way of a new option.
        return commands.add_parser(name, help=words, description=words, allow_abbrev=False)

    check = command("check", "judge subjects against plain torch")
    check.set_defaults(run=_check)
    add = check.add_argument
    add("targets", nargs="+", metavar="TARGET", help="file.py or package.module, and maybe :name")
    add("--device", action="append", choices=LANES, help="a lane to run on (default: cpu)")
    add("--profile", choices=list(PROFILES), default="quick", help="how hard to try")
    add("--law", action="append", metavar="GLOB", help="run only the laws that match")
    add("--op", action="append", default=[], metavar="GLOB", help="run only the ops that match")
    add("--seed", type=int, default=0, metavar="N", help="picks the cases (default: 0)")
    add("--timeout", type=_seconds, metavar="SECONDS", help="the time that one case may take")
    add("-n", type=_workers, default=1, dest="workers", metavar="WORKERS", help="processes to use")
    add("--shard", type=_shard, metavar="I/N", help="run the I-th of N parts, for `merge` to join")
    _add_reporting(check)

    merging = command("merge", "join the JSON reports of shards, and judge them as one")
    merging.set_defaults(run=_merge)
    merging.add_argument("reports", nargs="+", type=_file, metavar="REPORT", help="from --json")
    _add_reporting(merging)

    laws = command("laws", "list every law")
    laws.set_defaults(run=_laws)
    laws.add_argument("--markdown", action="store_true", help="as tables, with lanes and promises")
    return parser


def _publisher(args: argparse.Namespace, inputs: Mapping[Path, str]) -> Publisher:
    paths = {option: path for option in _OUTPUTS if (path := getattr(args, option))}
    return Publisher(paths, inputs, args.baseline, args.strict_baseline)


def _check(args: argparse.Namespace) -> int:
    places = [_targets.split(target)[0] for target in args.targets]
    publisher = _publisher(args, {Path(p): "a target" for p in places if p.endswith(".py")})
    lanes = list(dict.fromkeys(args.device or ["cpu"]))
    laws = args.law or ["*"]
    whole = plan(args.targets, lanes, laws, args.profile, args.seed, args.timeout, args.op)
    jobs = whole.shard(*args.shard) if args.shard else whole.jobs
    finished = itertools.count(1)

    def progress(job: Job, results: list[Result]) -> None:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in tally(results).items())
        line = f"[{next(finished)}/{len(jobs)}] {job.subject}  {job.law}  {job.lane}: {counts}"
        print(printable(line), file=sys.stderr, flush=True)

    results = run_jobs(jobs, args.workers, progress)
    print(file=sys.stderr)
    shard = Shard(args.shard[0], args.shard[1], whole.digest()) if args.shard else None
    report = Report(
        results, args.seed, args.profile, lanes, shard, libraries=whole.libraries, laws=laws
    )
    return publisher.publish(report, files.without_machine_paths(report, (j.target for j in jobs)))


def _merge(args: argparse.Namespace) -> int:
    publisher = _publisher(args, dict.fromkeys(args.reports, "a report to merge"))
    report = merge(args.reports)
    return publisher.publish(report, report)


def _laws(args: argparse.Namespace) -> int:
    if args.markdown:
        print(markdown.law_reference(), end="", flush=True)
    else:
        width = max(map(len, all_laws()))
        lines = (f"{law.id:{width}}  {law.statement}" for law in all_laws().values())
        print("\n".join(lines), flush=True)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a message's letters
    try:
        return int(args.run(args))
    except UsageError as error:
        print(f"tensorlaws: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:  # Python's own status would be 1, which blames the subject
        traceback.print_exc()
        print("tensorlaws: this is a bug in tensorlaws, not in the subject", file=sys.stderr)
        return 3
