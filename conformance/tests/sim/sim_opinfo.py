"""Run torch's OpInfo samples on sim and on the CPU, and print the outcome of each entry as JSON.

It is a program of its own because importing OpInfo changes the state of a process.
"""

import argparse
import fnmatch
import itertools
import json
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensorlaws import sim
from tensorlaws._private.tensor import op_db, tree_leaves

UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")
# CUDA takes these on the CPU only, and so does sim.
STAYS_ON_THE_HOST = {"tensor_split": 1}


class Mover:
    """Rebuilds a sample's tensors on a device, with their layouts and shared storages."""

    def __init__(self, device):
        self.device = device
        self.storages = {}
        self.tensors = []

    def __call__(self, value):
        if isinstance(value, torch.Size):
            return value
        if isinstance(value, list | tuple):
            return type(value)(map(self, value))
        if isinstance(value, dict):
            return {k: self.device if k == "device" else self(v) for k, v in value.items()}
        if not isinstance(value, torch.Tensor):
            return self.device if isinstance(value, str) and value == "cpu" else value
        if value.layout != torch.strided:
            return value.detach().to(self.device)
        storage = value.untyped_storage()
        if storage not in self.storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            self.storages[storage] = whole.to(self.device, copy=True).untyped_storage()
        tensor = torch.empty(0, dtype=value.dtype, device=self.device)
        tensor.set_(self.storages[storage], value.storage_offset(), value.shape, value.stride())
        tensor = tensor.conj() if value.is_conj() else tensor
        self.tensors.append(tensor.requires_grad_(value.requires_grad))
        return tensor


def call(entry, function, sample, device, **options):
    move = Mover(device)
    given = (sample.input, *sample.args)
    stays = STAYS_ON_THE_HOST.get(entry.name)
    args = [arg if position == stays else move(arg) for position, arg in enumerate(given)]
    options |= move(sample.kwargs)
    if entry.is_factory_function:
        options["device"] = device
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH):  # the only one that sim has
        return function(*args, **options), move.tensors


def forward_and_backward(entry, sample, device):
    result, inputs = call(entry, entry.op, sample, device)
    results = tree_leaves(result)
    outputs = [t for t in results if isinstance(t, torch.Tensor) and t.requires_grad]
    leaves = [t for t in inputs if t.requires_grad]
    if outputs and leaves:
        total = sum(t.abs().sum() for t in outputs)
        results += torch.autograd.grad(total, leaves, allow_unused=True)
    return results + inputs


def in_place(entry, sample, device):
    with torch.no_grad():
        return tree_leaves(call(entry, entry.inplace_variant, sample, device))


def into_empty_out(entry, sample, device):
    with torch.no_grad():
        like, _ = call(entry, entry.op, sample, "cpu")
        outs = [torch.empty(0, dtype=t.dtype, device=device) for t in tree_leaves(like)]
        call(entry, entry.op, sample, device, out=outs[0] if torch.is_tensor(like) else outs)
        return outs


def compare(entry, actual, expected, device):
    for got, wanted in zip(actual, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted or wanted != wanted, f"{got} is not {wanted}"
            continue
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), "shape or dtype differs"
        assert got.device == device or entry.name in ("to", "cpu"), f"a result is on {got.device}"
        if not entry.name.startswith(UNINITIALISED):
            torch.testing.assert_close(got.cpu(), wanted, equal_nan=True)


def judge(entry, dtype, count, device):
    """The number of calls that agreed, and what went wrong in the first that did not."""
    variants = [forward_and_backward]
    if entry.inplace_variant is not None:
        variants.append(in_place)
    if entry.supports_out:
        variants.append(into_empty_out)
    has_grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = entry.sample_inputs_func(entry, "cpu", dtype, has_grad)
    agreed = 0
    for sample, variant in itertools.product(itertools.islice(samples, count), variants):
        try:
            expected = variant(entry, sample, torch.device("cpu"))
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError):
            continue  # not every sample suits every variant
        try:
            compare(entry, variant(entry, sample, device), expected, device)
        except Exception as error:
            return agreed, f"{variant.__name__}: {type(error).__name__}: {error}"[:400]
        agreed += 1
    return agreed, None


def is_comparable(entry, dtype):
    # In half precision, torch chooses this op's accuracy by the name of the device.
    if dtype.itemsize == 2 and "linear_cross_entropy.chunked" in entry.full_name:
        return False
    return dtype in entry.supported_dtypes("cpu") and "jiterator" not in entry.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, help="for each entry (default: all)")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each Nth entry")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--op", default="*", metavar="GLOB")
    parser.add_argument("--watched", action="store_true", help="check CPU ops for races too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device, dtype = sim.install(), getattr(torch, options.dtype)
    if options.watched:
        torch.ones(1).to(device, non_blocking=True)
    for entry in list(op_db())[:: options.every]:
        if is_comparable(entry, dtype) and fnmatch.fnmatch(entry.full_name, options.op):
            agreed, fault = judge(entry, dtype, options.samples, device)
            print(json.dumps({"op": entry.full_name, "agreed": agreed, "fault": fault}), flush=True)


if __name__ == "__main__":
    main()
