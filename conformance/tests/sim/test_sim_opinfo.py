"""OpInfo results on sim agree with the CPU's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.lanes("sim")

LACKS = {"sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"}  # as docs/sim.md says


def ops_that_agree(dtype, *options):
    """Their number. The others must be those that sim is known to lack."""
    script = Path(__file__).with_name("sim_opinfo.py")
    command = [sys.executable, script, f"--dtype={dtype}", *options]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    faults = {row["op"]: row["fault"] for row in rows if row["fault"]}
    assert faults.keys() == LACKS & {row["op"] for row in rows}, faults
    assert all("NotImplementedError" in fault for fault in faults.values()), faults
    return sum(row["agreed"] > 0 for row in rows)


def test_a_sample_of_the_ops_agrees():
    assert ops_that_agree("float32", "--samples=2", "--every=16") > 30


@pytest.mark.sweep
def test_every_op_agrees_or_is_listed(profile):
    if profile == "quick":
        assert ops_that_agree("float32", "--samples=3") > 300
        return
    assert ops_that_agree("float32") > 300
    for dtype in ("float32", "bfloat16", "complex64", "int64", "bool"):
        assert ops_that_agree(dtype, "--samples=8", "--watched") > 300


@pytest.mark.parametrize("number", [True, 3, 2**40 + 1, 0.1, 1e300, 1j])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.half, torch.double])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_numbers_promote_as_torch_says(device, number, dtype, shape):
    """Numbers lose their special rank on the way into a Python kernel, and sim must restore it."""
    torch.ones(1).to(device, non_blocking=True)  # from here on CPU ops pass through Python too
    for place in (device, "cpu"):
        x = torch.ones(shape, dtype=dtype, device=place)
        expected = torch.result_type(x, number)
        assert (x * number).dtype == expected
        if not expected.is_complex and expected != torch.bool and number < 128:
            assert torch.remainder(x, number).dtype == expected
        if dtype == torch.double:
            assert (x * number).flatten()[0].item() == number
