"""Count the OpInfos for which tensors without data predict the real CPU result.

MetaTensor, FakeTensor and plain meta tensors get the same float32 samples in one run. An OpInfo
counts if every output of every sample has the real shape, dtype, strides and storage offset.
Strides that address nothing, those of size-1 dimensions and of empty tensors, are left out.
"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatch
from itertools import islice
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlaws_impl import MetaTensor

Convert = Callable[[torch.Tensor], torch.Tensor]
Contender = tuple[Convert, AbstractContextManager[Any], str]  # and the device that it asks for


def with_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The same values, with the dimensions in `order` in memory, outermost first."""
    if tensor.layout != torch.strided:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def reversed_dims(tensor: torch.Tensor) -> torch.Tensor:
    return with_order(tensor, list(reversed(range(tensor.dim()))))


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    dims = list(range(tensor.dim()))
    return with_order(tensor, dims[:1] + dims[2:] + dims[1:2])


LAYOUTS: dict[str, Convert] = {
    "as given": lambda tensor: tensor,
    "reversed": reversed_dims,
    "channels last": channels_last,
}


def to_plain_meta(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        return tensor.to("meta")
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
    made = torch.empty(0, dtype=tensor.dtype, device="meta")
    return made.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def fake_tensor() -> Contender:
    mode = FakeTensorMode()
    return mode.from_tensor, mode, "cpu"


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "MetaTensor": lambda: (MetaTensor, nullcontext(), "cpu"),
    "FakeTensor": fake_tensor,
    "plain meta": lambda: (to_plain_meta, nullcontext(), "meta"),
}


def describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    if value.layout != torch.strided:
        return tuple(value.shape), value.dtype, value.layout
    sizes = zip(value.shape, value.stride(), strict=True)
    stride = tuple(step if size > 1 and value.numel() else None for size, step in sizes)
    return tuple(value.shape), value.dtype, stride, value.storage_offset()


def outcome(op: Any, call: Any, contender: Contender) -> list[Any] | str:
    """A description of each output, or the error."""
    convert, context, device = contender
    try:
        args, kwargs = tree_map_only(torch.Tensor, convert, call)
        if "device" in kwargs:
            kwargs["device"] = device
        with context:
            return [describe(each) for each in tree_leaves(op(*args, **kwargs))]
    except Exception as error:  # any failure is a result to count
        return f"{type(error).__name__}: {error}".splitlines()[0][:120]


def mismatches(op: Any, layout: str, samples: int) -> Iterator[tuple[str, str]]:
    """A contender's name and what it got wrong, for each sample that runs on real tensors."""
    for sample in islice(op.sample_inputs("cpu", torch.float32), samples):
        call = ((sample.input, *sample.args), dict(sample.kwargs))
        call = tree_map_only(torch.Tensor, LAYOUTS[layout], call)
        before = [describe(t) for t in tree_leaves(call) if isinstance(t, torch.Tensor)]
        got = {name: outcome(op, call, make()) for name, make in CONTENDERS.items()}
        real = outcome(op, call, (lambda tensor: tensor, nullcontext(), "cpu"))
        for name, each in got.items():
            if each != real and not isinstance(real, str):
                yield name, f"for {before} gave {each}, not {real}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5, help="samples of each OpInfo")
    parser.add_argument("--op", action="append", help="only OpInfos that match this pattern")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth OpInfo")
    parser.add_argument("--verbose", action="store_true", help="show MetaTensor's mismatches")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()  # FakeTensor logs a traceback for each op that fails

    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    ops = [op for op in ops if any(fnmatch(op.full_name, each) for each in options.op or "*")]
    ops = ops[:: options.every]
    if not ops:
        parser.error(f"no float32 OpInfo matches {options.op}")
    missed: dict[str, dict[str, set[str]]] = {
        name: {layout: set() for layout in LAYOUTS} for name in CONTENDERS
    }
    refused, unrefused = set(), set()
    for op in ops:
        for layout in LAYOUTS:
            for name, message in mismatches(op, layout, options.samples):
                if name == "MetaTensor":
                    (refused if "NotImplementedError" in message else unrefused).add(op.full_name)
                    if options.verbose and op.full_name not in missed[name][layout]:
                        print(f"{op.full_name} ({layout}) {message}".replace("torch.", ""))
                missed[name][layout].add(op.full_name)

    print(
        f"torch {torch.__version__}: matches of {len(ops)} OpInfos, {options.samples} samples each"
    )
    print(f"{'':12}", *(f"{title:>14}" for title in [*LAYOUTS, "all three"]))
    anywhere = {name: set().union(*by_layout.values()) for name, by_layout in missed.items()}
    for name, by_layout in missed.items():
        columns = [*by_layout.values(), anywhere[name]]
        print(f"{name:12}", *(f"{len(ops) - len(each):14}" for each in columns))
    for title, names in {
        "refused": refused - unrefused,
        "inherited from plain meta": unrefused & anywhere["plain meta"],
        "its own": unrefused - anywhere["plain meta"],
    }.items():
        print(f"MetaTensor's misses, {title}: {len(names)}", *sorted(names))


if __name__ == "__main__":
    main()
