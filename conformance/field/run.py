"""Run the field trials. Their reports go to reports/field.

The libraries have faults, so a whole run fails only if it cannot finish, or if a reproduction in
docs/findings.md no longer holds. The fast part must find exactly the faults of the committed
baselines, which notices a law that has lost its power.
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
REPORTS = Path("reports", "field")

TRIALS = sorted(path.name.removesuffix("_subjects.py") for path in HERE.glob("*_subjects.py"))
ON_SIM = (
    "torchao_offload",
    "diffusers",
    "compressed_tensors",
)  # with one device, these move nothing

# The trials that have a baseline, with the subject (or all, for "") and the laws that it covers.
FAST = {
    "torchao": ("torchao_int8", "dispatch.keyword_arguments lifecycle.to_dtype lifecycle.set_data"),
    "quanto": ("quanto_activation", "dispatch.own_shapes"),
    "bitsandbytes": ("bitsandbytes_4bit", "lifecycle.pickle lifecycle.state_dict"),
    "torch": ("two_tensor", "layout.conj_and_neg_bits"),
    "async_collective": ("", "layout.reshape_in_place"),
    "deepspeed_tensor": ("", "lifecycle.to_device lifecycle.clone_and_detach"),
    "deepspeed_recorder": ("", "recorder.values recorder.snapshot recorder.containers"),
    "colossalai_tensor": ("colossalai_profiler_meta", "devices.propagation layout.view_strides"),
    "colossalai_state": ("", "state.copy_payload"),
    "accelerate": ("", "offload.subclasses"),
}


def check(name: str, subject: str, *options: str) -> int:
    target = str(HERE / f"{name}_subjects.py") + (f":{subject}" if subject else "")
    command = [sys.executable, "-m", "tensorlaws", "check", target, *options]
    command += ["--device", "sim" if name in ON_SIM else "cpu"]
    command += ["--json", str(REPORTS / f"{name}.json"), "--html", str(REPORTS / f"{name}.html")]
    print(f"\n== {name}", flush=True)
    return subprocess.run(command).returncode


def succeeds(name: str, fast: bool, update: bool) -> bool:
    if not (fast or update):
        return check(name, "") in (0, 1)
    subject, laws = FAST[name]
    options = ["--no-scripts", *(f"--law={law}" for law in laws.split())]
    baseline = str(HERE / "baselines" / f"{name}.json")
    if update:
        return check(name, subject, *options, "--save-baseline", baseline) in (0, 1)
    return check(name, subject, *options, "--strict-baseline", "--baseline", baseline) == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--fast", action="store_true", help="check the fast part only")
    parser.add_argument("--update", action="store_true", help="save the fast part's baselines")
    args = parser.parse_args()
    trials = list(FAST) if args.fast or args.update else TRIALS
    if unknown := [name for name in args.names if name not in trials]:
        parser.error(f"{unknown[0]} is not among these trials: {', '.join(trials)}")
    REPORTS.mkdir(parents=True, exist_ok=True)
    failed = [name for name in args.names or trials if not succeeds(name, args.fast, args.update)]
    if not (args.names or args.fast or args.update):
        print("\n== docs/findings.md", flush=True)
        if subprocess.run([sys.executable, str(HERE / "confirm.py")]).returncode:
            failed.append("docs/findings.md")
    print(f"\nFailed: {', '.join(failed)}" if failed else f"\nThe reports are in {REPORTS}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
