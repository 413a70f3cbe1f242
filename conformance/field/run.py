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

_COPIES = "lifecycle.to_* lifecycle.clone_and_detach lifecycle.deepcopy lifecycle.pickle"
_FILES = "lifecycle.save lifecycle.state_dict lifecycle.set_*"

# Each file of adapters, and the laws of its fast part.
TRIALS = {
    "torchao": "dispatch.round_trip dispatch.keyword_arguments layout.copies_do_not_alias "
    "lifecycle.to_dtype autograd.frozen_operand",
    "quanto": f"dispatch.own_shapes dispatch.in_place programs.op_then_op {_FILES}",
    "bitsandbytes": "lifecycle.*",
    "torch": "layout.conj_and_neg_bits layout.computed_values autograd.bookkeeping",
    "dtensor": "dispatch.own_shapes layout.reshape_in_place",
    "deepspeed_tensor": f"dispatch.whole_results {_COPIES} {_FILES}",
    "deepspeed_recorder": "recorder.*",
    "colossalai_tensor": "devices.* dispatch.own_shapes layout.view_* layout.reshape_in_place "
    "layout.conj_and_neg_bits lifecycle.module_to lifecycle.deepcopy",
    "colossalai_state": "state.*",
    "accelerate": "offload.layers",
    "fsdp2": "offload.layers offload.backward",
    "dtensor_ranks": "ranks.single_process",
}


def run(name: str, fast: bool, update: bool) -> bool:
    command = [sys.executable, "-m", "tensorlaws", "check", str(HERE / f"{name}_subjects.py")]
    command += ["--json", str(REPORTS / f"{name}.json"), "--html", str(REPORTS / f"{name}.html")]
    if fast or update:
        command += [f"--law={law}" for law in TRIALS[name].split()]
        baseline = str(HERE / "baselines" / f"{name}.json")
        command += ["--save-baseline"] if update else ["--strict-baseline", "--baseline"]
        command.append(baseline)
    print(f"\n== {name}", flush=True)
    return subprocess.run(command).returncode in ((0,) if fast and not update else (0, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(TRIALS)} (default: all)")
    parser.add_argument("--fast", action="store_true", help="check the fast part only")
    parser.add_argument("--update", action="store_true", help="save the fast part's baselines")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in TRIALS]:
        parser.error(f"no trial is named {unknown[0]}")
    REPORTS.mkdir(parents=True, exist_ok=True)
    failed = [name for name in args.names or TRIALS if not run(name, args.fast, args.update)]
    if not (args.names or args.fast or args.update):
        print("\n== docs/findings.md", flush=True)
        if subprocess.run([sys.executable, str(HERE / "confirm.py")]).returncode:
            failed.append("docs/findings.md")
    print(f"\nFailed: {', '.join(failed)}" if failed else f"\nThe reports are in {REPORTS}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
