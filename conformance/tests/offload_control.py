"""The controls among engines. They offload nothing, so they keep every promise but memory's."""

import functools
import json
import warnings
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from safetensors import safe_open

from tensorlaws import OffloadSubject
from tensorlaws._kinds.offload.optimizers import WithMasters

DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "I64": torch.int64}


def map_file(file, writable):
    """Its tensors, over a map of their own each. Only the ``writable`` ones count as memory."""
    found = {}
    try:
        with safe_open(file, "numpy"), open(file, "rb") as opened:  # the first checks the file
            start = 8 + int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(start - 8))
    except Exception as error:
        raise ValueError(f"{file} cannot be read") from error
    header.pop("__metadata__", None)
    for key, entry in header.items():
        first, last = entry["data_offsets"]
        raw = numpy.memmap(file, "u1", "c" if writable(key) else "r", start + first, last - first)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is read-only
            found[key] = torch.from_numpy(raw).view(DTYPES[entry["dtype"]]).view(entry["shape"])
    return found


def from_files(module, device, budget, path, watch=True, map_file=map_file):
    """Fills the module with tensors that are mapped from their files."""
    tensors, found = module.state_dict(keep_vars=True), {}
    frozen = {key for key, p in module.named_parameters() if not p.requires_grad}
    files, index = [Path(path)], Path(path, "model.safetensors.index.json")
    if Path(path).is_dir():
        if index.stat().st_size > 2**20:
            raise ValueError(f"{index} is too large")
        shards = json.loads(index.read_text())["weight_map"].values()
        files = [Path(path, name) for name in sorted(set(shards))]
    for file in files:
        found |= map_file(file, lambda key: key not in frozen)
    values = {}
    for key, tensor in tensors.items():
        first = values.setdefault(tensor, found[key]) if key in found else None
        if first is not None and first is not found[key] and not first.equal(found[key]):
            raise ValueError(f"{key} is tied to a weight with other values")
    for key, tensor in tensors.items():
        if tensor not in values or values[tensor].shape != tensor.shape:
            raise ValueError(f"{key} is not right in {path}")
    for tensor, value in list(values.items()):
        value = value.to(tensor.dtype)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        made = torch.nn.Parameter(value, tensor.requires_grad) if is_parameter else value
        torch.utils.swap_tensors(tensor, made)

    times = [file.stat().st_mtime_ns for file in files]

    def check(*_):
        if times != [file.stat().st_mtime_ns for file in files]:
            raise RuntimeError("a file has changed")

    if watch:
        module.register_forward_pre_hook(check)
    return module.to(device)


on_device = OffloadSubject(
    name="on_device",
    manage=lambda module, device, budget: module.to(device),
    manage_files=from_files,
    master_optimizer=WithMasters,
    waives={"budget": "everything is on the device"},
)


def mean_of_ranks(index, grad):
    total = grad.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def checked_mean_of_ranks(index, grad):
    extremes = torch.tensor([index, -index])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum() != 0:
        raise RuntimeError("the ranks have come to different gradients")
    return mean_of_ranks(index, grad)


def replicate(module, device, budget, reduce=checked_mean_of_ranks, broadcast=True):
    """Data parallelism at its simplest: every rank has every weight."""
    for index, p in enumerate(module.to(device).parameters()):
        if broadcast:
            first = p.detach().contiguous()
            dist.broadcast(first, 0)
            p.detach().copy_(first)
        if p.is_floating_point() or p.is_complex():
            trained = p.requires_grad  # a frozen one may thaw
            p.requires_grad_().register_hook(functools.partial(reduce, index))
            p.requires_grad_(trained)
    return module


def replicate_strictly(module, device, budget):
    """Also refuses to run a model that has other parameters than it was given, or has drifted."""
    known = set(map(id, replicate(module, device, budget).parameters()))

    def check(model, inputs):
        if set(map(id, model.parameters())) != known:
            raise RuntimeError("the model has new parameters")
        tensors = [*model.parameters(), *model.buffers()]
        total = sum(t.detach().real.double().sum().item() for t in tensors)
        extremes = torch.tensor([total, -total], dtype=torch.float64)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum().abs() > 0:
            raise RuntimeError("the ranks have different weights")

    module.register_forward_pre_hook(check)
    return module


replicated = OffloadSubject(
    name="replicated",
    manage=replicate_strictly,
    ranks=[2],
    waives={"sharding": "each rank has it all"},
)
