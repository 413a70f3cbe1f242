"""What installing does to a process. Each test needs a fresh one."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = [
    pytest.mark.lanes("sim"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="its processes are forks"),
]

# Imports torch once. Each fork runs a program, and then ends as a script does.
FORKER = """
import json, os, sys
import torch
from tensorlaws import sim

for line in sys.stdin:
    source, out, err = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    else:
        for number, path in [(1, out), (2, err)]:
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
        exec(source)
        break
"""


@pytest.fixture(scope="module")
def forker():
    command = [sys.executable, "-c", FORKER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as each:
        yield each


@pytest.fixture
def run(forker, tmp_path):
    def run(source):
        out, err = tmp_path / "out", tmp_path / "err"
        request = json.dumps([textwrap.dedent(source), str(out), str(err)])
        print(request, file=forker.stdin, flush=True)
        assert (forker.stdout.readline(), err.read_text()) == ("0\n", "")
        return out.read_text()

    return run


def test_inert_until_installed_and_exits_cleanly_after(run):
    output = run("""
        import threading
        print(hasattr(torch, "sim"), "__new__" in vars(torch.UntypedStorage))
        try:
            torch.device("sim")
        except RuntimeError:
            print("unknown")
        print(sim.install(), sim.install(), torch.accelerator.current_accelerator())

        def work():
            torch.sim.set_stream(torch.sim.Stream())
            x = torch.ones(2, device="sim", requires_grad=True)
            x.sin().sum().backward()
            in_flight.append(x.grad.to("cpu", non_blocking=True))

        in_flight = []
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        work()
    """)
    assert output.split() == ["False", "False", "unknown", "sim:0", "sim:0", "sim"]


@pytest.mark.sampled(1)
@pytest.mark.skipif(sys.platform != "linux", reason="it steers Linux's scheduler")
@pytest.mark.parametrize(
    "work",
    [
        "x.sum().item()",
        "x.sin().sum().backward()",
        "for _ in range(2): torch.autograd.graph.save_on_cpu().__enter__()",
    ],
)
def test_exits_cleanly_when_the_device_thread_lags(run, work):
    """A busy machine gives this order now and then. A thread that waits for the GIL aborts."""
    output = run(f"""
        import atexit, ctypes, os, sys, time

        class ReleasesTheGilInShutdown:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        # Runs after sim's own handler, and sleeps with the GIL held.
        atexit.register(ctypes.PyDLL(None).usleep, 300_000)
        x = torch.ones(2, device=sim.install(), requires_grad=True)
        {work}

        # On one core, the other threads now run only while this one sleeps.
        core = min(os.sched_getaffinity(0))
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, [core])
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        sys.setswitchinterval(60)
        last = ReleasesTheGilInShutdown()
        print(x.device, flush=True)
    """)
    assert output == "sim:0\n"


def test_too_late_after_a_backward_pass(run):
    output = run("""
        x = torch.ones((), requires_grad=True)
        x.backward()
        for _ in range(2):
            try:
                sim.install()
            except RuntimeError as error:
                print(error)
        x.backward()
        print(hasattr(torch, "sim"), x.grad.item())
    """)
    assert output.count("too late to install sim") == 2
    assert output.endswith("False 2.0\n")


def test_another_custom_device_has_the_slot(run):
    output = run("""
        torch.utils.rename_privateuse1_backend("npu")
        try:
            sim.install()
        except RuntimeError as error:
            print(error)
    """)
    assert "'npu' has taken it" in output
