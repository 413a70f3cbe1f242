"""The ``tensorlaws`` command."""

import argparse
import io
import math
import os
import random
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorlaws import _targets
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import LANES
from tensorlaws._core.law import all_laws
from tensorlaws._core.profile import PROFILES
from tensorlaws._report import console, markdown
from tensorlaws._report.merge import merge
from tensorlaws._report.model import Report, installed_versions, job_of
from tensorlaws._report.publish import Publisher
from tensorlaws._run import rerun, signals
from tensorlaws._run.check import Options, check
from tensorlaws._run.machine import default_workers

_OUTPUTS = {
    "--json": "write the report as JSON",
    "--save-baseline": "write how each case ended, as a small file to commit",
    "--html": "write the report as one web page",
    "--summary": "append a summary in Markdown, as to $GITHUB_STEP_SUMMARY",
}
_BENCH_OUTPUTS = {
    "--json": "write the figures as JSON, which --baseline reads",
    "--html": "plot the ratios on one web page",
    "--trace": "write the overlap timelines for Perfetto",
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


def _add_subjects(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("targets", nargs="+", metavar="TARGET", help="file.py or package.module, and maybe :name")
    add("--device", action="append", choices=LANES, help="a lane to run on (default: cpu)")


def _add_limits(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--timeout", type=_seconds, metavar="SECONDS", help="the time that one case may take")
    add("-n", type=_workers, dest="workers", help="processes to use (default: one for each core)")


def _add_outputs(command: Any, options: Mapping[str, str]) -> None:
    for option, words in options.items():
        command.add_argument(option, type=_file, metavar="FILE", dest=option, help=words)


def _given(args: argparse.Namespace, options: Mapping[str, str]) -> dict[str, Path]:
    return {option: path for option in options if (path := getattr(args, option))}


def _add_reporting(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reports")
    _add_outputs(group, _OUTPUTS)
    add = group.add_argument
    add(
        "--baseline",
        type=_file,
        metavar="FILE",
        help="fail only on what is worse than in this file",
    )
    add("--strict-baseline", action="store_true", help="also fail if a fault of it is gone")
    add("--no-scripts", action="store_true", help="make no scripts, and keep the old ones")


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

    checking = command("check", "judge subjects against plain torch")
    checking.set_defaults(run=_check)
    _add_subjects(checking)
    add = checking.add_argument
    add("--profile", choices=list(PROFILES), help="how hard to try (default: quick)")
    add("--law", action="append", metavar="GLOB", help="run only the laws that match")
    add("--op", action="append", default=[], metavar="GLOB", help="run only the ops that match")
    add("--failed", type=_file, metavar="REPORT", help="run only what failed in this JSON report")
    add("--seed", type=int, metavar="N", help="picks the cases (default: 0)")
    _add_limits(checking)
    add("-x", action="store_true", dest="stops_at_fault", help="stop at the first fault")
    add("--shard", type=_shard, metavar="I/N", help="run the I-th of N parts, for `merge` to join")
    _add_reporting(checking)

    exploring = command("explore", "search for faults until the time is up")
    exploring.set_defaults(run=_explore)
    _add_subjects(exploring)
    add = exploring.add_argument
    add("--max-time", type=_seconds, default=120, metavar="SECONDS", help="in all (default: 120)")
    add("--law", action="append", metavar="GLOB", help="search only the laws that match")
    add("--op", action="append", default=[], metavar="GLOB", help="draw only the ops that match")
    add("--seed", type=int, metavar="N", help="starts the search (default: a new one)")
    _add_limits(exploring)
    add("-x", action="store_true", dest="stops_at_fault", help="stop at the first fault")
    _add_reporting(exploring)

    merging = command("merge", "join the JSON reports of shards, and judge them as one")
    merging.set_defaults(run=_merge)
    merging.add_argument("reports", nargs="+", type=_file, metavar="REPORT", help="from --json")
    _add_reporting(merging)

    bench = command("bench", "time subjects beside plain torch, and count their costs")
    bench.set_defaults(run=_bench)
    _add_subjects(bench)
    add = bench.add_argument
    add("--workload", action="append", metavar="GLOB", help="run only the workloads that match")
    add("--timeout", type=_seconds, metavar="SECONDS", help="the time that one step may take")
    _add_outputs(bench, _BENCH_OUTPUTS)
    add("--baseline", type=_file, metavar="FILE", help="fail if it costs more than in this JSON")

    laws = command("laws", "list every law")
    laws.set_defaults(run=_laws)
    laws.add_argument("--markdown", action="store_true", help="as tables, with lanes and promises")
    return parser


def _publisher(
    args: argparse.Namespace, inputs: Mapping[Path, str], failed: Path | None = None
) -> Publisher:
    given, scripts = _given(args, _OUTPUTS), not args.no_scripts
    return Publisher(given, inputs, args.baseline, args.strict_baseline, scripts, failed)


def _target_files(args: argparse.Namespace) -> dict[Path, str]:
    return dict.fromkeys(map(Path, _targets.files_of(args.targets)), "a target")


def _check(args: argparse.Namespace) -> int:
    publisher = _publisher(args, _target_files(args), args.failed)
    failures = rerun.read_failures(args.failed) if args.failed else None
    usual = failures or Report([], seed=0, profile="quick", lanes=["cpu"])
    asked = Report(
        [],
        usual.seed if args.seed is None else args.seed,
        args.profile or usual.profile,
        list(dict.fromkeys(args.device or usual.lanes)),
        laws=args.law or ["*"],
        ops=args.op,
        rerun=failures is not None,
    )
    workers = args.workers or default_workers(asked.lanes)
    options = Options(
        args.targets, failures, args.shard, args.timeout, workers, args.stops_at_fault
    )
    return check(asked, options, publisher)


def _explore(args: argparse.Namespace) -> int:
    from tensorlaws._explore.command import Options, explore  # only this needs coverage.py

    publisher = _publisher(args, _target_files(args))
    seed = random.randrange(10**6) if args.seed is None else args.seed
    lanes = list(dict.fromkeys(args.device or ["cpu"]))
    asked = Report([], seed, "explore", lanes, laws=args.law or ["*"], ops=args.op)
    workers = args.workers or default_workers(lanes)
    options = Options(args.targets, args.max_time, args.timeout, workers, args.stops_at_fault)
    return explore(asked, options, publisher)


def _merge(args: argparse.Namespace) -> int:
    publisher = _publisher(args, dict.fromkeys(args.reports, "a report to merge"))
    report = merge(args.reports)
    publisher.expect(set(map(job_of, report.results)), report.is_search)
    signals.let_finish()
    return publisher.publish(report)


def _bench(args: argparse.Namespace) -> int:
    from tensorlaws._bench.command import bench  # the other commands need none of it

    lanes = list(dict.fromkeys(args.device or ["cpu"]))
    given = _given(args, _BENCH_OUTPUTS)
    return bench(args.targets, lanes, args.workload or ["*"], args.timeout, given, args.baseline)


def _laws(args: argparse.Namespace) -> int:
    if args.markdown:
        console.show(markdown.law_reference().removesuffix("\n"))
    else:
        width = max(map(len, all_laws()))
        lines = (f"{law.id:{width}}  {law.statement}" for law in all_laws().values())
        console.show("\n".join(lines))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a message's letters
    try:
        with signals.raising_stopped():
            return int(args.run(args))
    except UsageError as error:
        console.say(f"tensorlaws: {error}")
        return 2
    except signals.Stopped as signal:
        return signal.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        console.silence(sys.stdout)
        return 141
    except Exception:  # Python's own status would be 1, which blames the subject
        console.say(traceback.format_exc())
        console.say("tensorlaws: this is a bug in tensorlaws, not in the subject")
        return 3
