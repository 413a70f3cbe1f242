"""Run everything that needs a GPU: the laws on the reference, the tests and the benchmarks.

It uses the Python and the torch that run it, needs no network, and goes on past failures.
The GPU workflow takes its commands from here too.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]

# The most informative first.
PARTS = {
    "engine": "the laws on the engine, the recorder and the state holder",
    "tests": "the tests of the lane, which also hold sim's rules against the hardware",
    "bench": "the benchmarks",
    "targets": "the laws on each --target",
    "ranks": "the laws on several ranks, over NCCL; needs two GPUs",
    "tensors": "the laws on the tensor subclasses that have data",
    "dataless": "the laws on those that have none",
}
WORKFLOW_PARTS = {
    "reference": "engine, tensors and dataless in one run",
    "merge": "join the shards in --out into report.json and report.html; needs no GPU",
}
SECONDS_TO_STOP = 20  # from the interrupt of a part until it is killed
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

received_signals: list[int] = []  # a handler that raised could cut a part's clean-up short


def parse(argv: list[str] | None) -> argparse.Namespace:
    parts = PARTS | WORKFLOW_PARTS
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:10} {words}" for name, words in parts.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: the first seven, in order")
    add("--target", action="append", default=[], help="a subject of your own, as for `check`")
    add("--out", type=Path, default=Path("gpu-results"), help="the folder (default: %(default)s)")
    add("--device", choices=["cuda", "sim"], default="cuda", help="sim rehearses with no GPU")
    add("--minutes", type=float, default=7, help="the limit for each part (default: 7)")
    add("-n", type=int, dest="workers", help="processes (default: one for each core, up to 8)")
    add("--shard", metavar="I/N", help="run one share of the laws, for `merge` to join")
    add("--summary", type=Path, metavar="FILE", help="where `merge` appends its Markdown summary")
    add = parser.add_argument_group("to run less").add_argument
    add("--law", action="append", default=[], metavar="GLOB", help="as for `check`")
    add("--op", action="append", default=[], metavar="GLOB", help="as for `check`")
    add("--workload", action="append", default=[], metavar="GLOB", help="as for `bench`")
    add("-k", metavar="EXPRESSION", help="as for pytest")
    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"unknown part {unknown[0]!r}: choose from {', '.join(parts)}")
    if args.target and args.parts and "targets" not in args.parts:
        parser.error("--target is used by the part `targets`, which is not among those named")
    if "merge" in args.parts and len(args.parts) > 1:
        parser.error("run `merge` by itself, once all shards are there")
    if not 0 < args.minutes <= 1440:
        parser.error("--minutes must be above 0 and at most 1440")
    if args.workers is not None and args.workers < 1:
        parser.error("-n must be at least 1")
    if args.shard and not re.fullmatch(r"\d+/\d+", args.shard):
        parser.error("--shard must be I/N, such as 1/2")
    if missing := missing_packages():
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. See docs/development.md")
    args.workers = args.workers or min(os.cpu_count() or 1, 8)
    args.parts = args.parts or [name for name in PARTS if name != "targets" or args.target]
    args.out = args.out.resolve()
    return args


def missing_packages() -> list[str]:
    """Of the project's dependencies. The tests can do without pytest-xdist."""
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")  # Python 3.10 has no tomllib
    listed = project.partition("\ndependencies = [")[2].partition("\n]")[0]
    names = set(re.findall(r'^ +"([\w-]+)', listed, re.MULTILINE)) - {"pytest-xdist"}
    return sorted(name for name in names if not importlib.util.find_spec(name.replace("-", "_")))


def environment() -> dict[str, str]:
    """The parts run in a folder of their own, and import what this process would."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if not importlib.util.find_spec("tensorlaws"):
        paths += [str(ROOT / "conformance"), str(ROOT / "impl")]
    search_path = os.pathsep.join(dict.fromkeys([*paths, os.getcwd()]))
    return os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}


def command_of(part: str, args: argparse.Namespace, probe: dict[str, Any]) -> list[str] | str:
    """The arguments to Python that run a part, or why it cannot run."""
    lane, subjects = ["--device", args.device], probe["subjects"]
    report = ["--json", str(report_of(part, args))]
    if part == "tests":
        command = ["-m", "pytest", str(ROOT / "impl/tests"), str(ROOT / "conformance/tests")]
        # It runs every law on the reference, as the other parts do.
        command += ["--ignore", str(ROOT / "conformance/tests/test_reference.py")]
        # The checkout's own packages stay off the path, so that the tests see what the laws see.
        command += ["-o", "pythonpath=conformance/tests", "-p", "no:cacheprovider", "-v", *lane]
        if args.workers > 1 and importlib.util.find_spec("xdist"):
            command += ["-n", str(min(args.workers, 4))]
        return command + (["-k", args.k] if args.k else [])
    if part == "bench":
        targets = subjects["engine"] + subjects["tensors"]
        options = [f"--workload={glob}" for glob in args.workload]
        return ["-m", "tensorlaws", "bench", *targets, *lane, *options, *report]
    if part == "ranks" and len(probe["machine"]["gpus"]) < 2:
        return "it needs two GPUs"
    targets = {
        **subjects,
        "reference": subjects["engine"] + subjects["tensors"] + subjects["dataless"],
        "targets": list(map(absolute, args.target)),
    }[part]
    if not targets:
        return "no --target was given"
    workers = 1 if part == "ranks" else args.workers  # each case takes all the GPUs
    options = [f"--law={glob}" for glob in args.law] + [f"--op={glob}" for glob in args.op]
    options += ["--shard", args.shard] if args.shard else []
    return ["-m", "tensorlaws", "check", *targets, *lane, "-n", str(workers), *options, *report]


def absolute(target: str) -> str:
    is_file = target.endswith(".py") or ".py:" in target
    return os.path.join(os.getcwd(), target) if is_file else target


def suffix(args: argparse.Namespace) -> str:
    return f"-{args.shard.replace('/', 'of')}" if args.shard else ""


def report_of(part: str, args: argparse.Namespace) -> Path:
    return args.out / f"{part}{suffix(args)}.json"


def execute(command: list[str], seconds: float, log: Path) -> str:
    """Run Python with these arguments, copy its output to the log, and say how it ended."""
    with (
        tempfile.TemporaryDirectory() as folder,
        log.open("ab", buffering=0) as file,
        subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers can be stopped with it
        ) as process,
    ):
        copier = threading.Thread(target=copy_lines, args=(process.stdout, file), daemon=True)
        copier.start()
        try:
            return outcome_of(process, seconds)
        finally:
            stop(process)
            copier.join(SECONDS_TO_STOP)


def outcome_of(process: subprocess.Popen[bytes], seconds: float) -> str:
    deadline = time.monotonic() + seconds
    while (status := process.poll()) is None:
        if received_signals:
            return f"stopped by {signal.Signals(received_signals[0]).name}"
        if time.monotonic() > deadline:
            return "out of time"
        time.sleep(0.05)
    return "passed" if status == 0 else f"failed with exit status {status}"


@contextlib.contextmanager
def noting_signals() -> Iterator[None]:
    """A part has a session of its own, so it would outlive this process."""
    received_signals.clear()
    earlier = {
        number: signal.signal(number, lambda number, _: received_signals.append(number))
        for number in STOP_SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def copy_lines(source: Any, file: Any) -> None:
    for line in source:
        file.write(line)
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def stop(process: subprocess.Popen[bytes]) -> None:
    """Let it report what it has, then end whatever is left of it."""
    try:
        process.send_signal(signal.SIGINT)
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        print("it did not stop when interrupted, so it is killed", flush=True)
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        return


def run_part(part: str, args: argparse.Namespace, probe: dict[str, Any]) -> dict[str, Any]:
    command, log = command_of(part, args, probe), args.out / f"log{suffix(args)}.txt"
    if isinstance(command, str):
        return {"outcome": f"not run: {command}"}
    line, report = shlex.join(["python", *command]), report_of(part, args)
    heading = f"\n==== {part}, on {probe['machine']['hardware']}\n{line}\n"
    print(heading, flush=True)
    with log.open("a", encoding="utf-8") as file:
        file.write(f"{heading}{json.dumps(probe['machine'])}\n\n")
    report.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    start = time.monotonic()
    outcome = execute(command, 60 * args.minutes, log)
    if report.exists():
        write_json(report, {"machine": probe["machine"], **json.loads(report.read_bytes())})
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "command": line}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def merge(args: argparse.Namespace) -> int:
    shards = sorted(path for path in args.out.glob("*-*of*.json") if "summary" not in path.name)
    if not shards:
        raise refuse(f"{args.out} holds no shard's report")
    command = [sys.executable, "-m", "tensorlaws", "merge", *shards]
    command += ["--json", "report.json", "--html", "report.html"]
    command += ["--summary", args.summary.resolve()] if args.summary else []
    return subprocess.run(command, cwd=args.out, env=environment()).returncode


def refuse(message: str) -> SystemExit:
    print(f"gpu_run.py: {message}", file=sys.stderr)
    return SystemExit(2)


def probe_lane(lane: str) -> dict[str, Any]:
    """In a process of its own, so that this one holds no GPU memory and outlives any crash."""
    command = [sys.executable, str(ROOT / "scripts" / "gpu_probe.py"), lane]
    probed = subprocess.run(command, env=environment(), stdout=subprocess.PIPE)
    if probed.returncode:
        raise refuse(f"lane {lane} does not work here, so nothing was run")
    return json.loads(probed.stdout.splitlines()[-1])


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    if args.parts == ["merge"]:
        return merge(args)
    probe = probe_lane(args.device)
    path = args.out / f"summary{suffix(args)}.json"
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        summary = {"machine": probe["machine"], "parts": {}}
        summary = json.loads(path.read_bytes()) if path.exists() else summary
        if summary["machine"] != probe["machine"]:
            raise refuse(f"{args.out} holds results of other hardware or versions: change --out")
        for part in args.parts:
            if part not in summary["parts"] and (report := report_of(part, args)).exists():
                raise refuse(f"{report} is not of an earlier run of this script: change --out")
        write_json(path, summary)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise refuse(f"cannot use {path} ({error!r}): change --out") from error

    with noting_signals():
        for part in args.parts:
            if received_signals:
                break
            summary["parts"][part] = {"outcome": "did not end"}  # in case this process is killed
            write_json(path, summary)
            summary["parts"][part] = run_part(part, args, probe)
            write_json(path, summary)

    print(f"\nOn {probe['machine']['hardware']}, with torch {probe['machine']['torch']}:")
    for part, result in summary["parts"].items():
        print(f"  {part:10}{result.get('seconds', 0):5} s  {result['outcome']}")
    print(f"The results are in {args.out}")
    if received_signals:
        return 128 + received_signals[0]
    outcomes = {summary["parts"][part]["outcome"].partition(":")[0] for part in args.parts}
    return 0 if outcomes - {"not run"} == {"passed"} else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
