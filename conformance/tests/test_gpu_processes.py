"""What the pool does for CUDA and NCCL, with stand-ins for both."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tensorlaws._core.case import Rules
from tensorlaws._core.lane import machine_has_gpu
from tensorlaws._run import process, ranks
from tensorlaws._run.pool import Died

WATCHDOG = "[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: "


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
@pytest.mark.parametrize("gpus", [0, 2])
def test_the_template_never_counts_gpus_itself(gpus, monkeypatch, request):
    """Under MIG or without NVML that starts CUDA, which then fails in every fork."""
    counted_here, imported = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counted_here.append(True) or gpus)
    monkeypatch.setattr(process, "importlib", SimpleNamespace(import_module=imported.append))
    machine_has_gpu.cache_clear()
    request.addfinalizer(machine_has_gpu.cache_clear)
    process._preload(["library"])
    assert (counted_here, imported) == ([], [] if gpus else ["library"])


@pytest.mark.parametrize(
    ("report", "may_raise", "is_crash"),
    [
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(", True, False),
        ("NCCL error: remote process exited or there was a network error", True, False),
        ("CUDA error: an illegal memory access was encountered", True, True),
        ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(", False, True),
    ],
)
def test_the_watchdog_ending_a_rank_stands_for_an_error(report, may_raise, is_crash):
    case = SimpleNamespace(rules=Rules(may_raise=may_raise), function=lambda: None)
    death = Died("killed the process (SIGABRT)", output=WATCHDOG + report)
    assert (ranks._failure_of(death, case) is not None) == is_crash
