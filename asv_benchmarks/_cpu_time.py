"""Run a command, and print the CPU seconds that it and all its descendants took. Linux only.

`time` misses a process that nobody waits for, such as a worker that is killed with its parent.
"""

import contextlib
import ctypes
import os
import subprocess
import sys

_PR_SET_CHILD_SUBREAPER = 36  # orphans become this process's children


def main(command: list[str]) -> int:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "this process cannot adopt orphans")
    status = subprocess.run(command, stdout=sys.stderr).returncode
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    times = os.times()
    print(f"{times.children_user + times.children_system:.2f}")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
