"""What a recorder holds, and what it reads, found without knowing how it is built."""

import contextlib
import gc
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tensorlaws._private.intercept import intercept
from tensorlaws._recorder.notes import tensors

SLACK = 4096  # bytes, for alignment and bookkeeping
_READS_NO_DATA = re.compile(r"aten::(\w+_like|new_\w+|set_|is_\w+|sym_\w+|record_stream)\b")


def reachable(root: Any) -> list[Any]:
    """Each object that ``root`` keeps alive, short of classes, modules and globals."""
    seen: dict[int, Any] = {}
    stack = [root]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FrameType):
            continue
        seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            stack += [value.__closure__, value.__defaults__]
            continue
        stack += gc.get_referents(value)
        if isinstance(value, Tensor) and value.layout == torch.strided:
            stack.append(value.untyped_storage())
        elif type(value).__module__ == "numpy":
            stack.append(getattr(value, "base", None))
    return list(seen.values())


def held_bytes(recorder: Any) -> int:
    """The size of the storages that a recorder holds, and of any other large buffer."""
    total = 0
    for value in reachable(recorder):
        if isinstance(value, torch.UntypedStorage):
            total += 0 if value.device.type == "meta" else value.nbytes()
        elif not isinstance(value, Tensor) and (size := sys.getsizeof(value)) > SLACK:
            total += size
    return total


def spanned_bytes(views: list[Tensor]) -> int:
    """For each storage, the bytes from the first that a view reaches to the last."""
    spans: dict[int, tuple[int, int]] = {}
    for view in filter(Tensor.numel, views):
        reach = sum((n - 1) * stride for n, stride in zip(view.shape, view.stride(), strict=True))
        start = int(view.storage_offset()) * view.itemsize
        end = start + (reach + 1) * view.itemsize
        low, high = spans.get(id(view.untyped_storage()), (start, end))
        spans[id(view.untyped_storage())] = min(low, start), max(high, end)
    return sum(high - low for low, high in spans.values())


@contextlib.contextmanager
def reads_of(watched: list[Tensor]) -> Iterator[list[str]]:
    """Yields a list that fills with the ops that read the tensors' data into other memory."""
    storages = {id(tensor.untyped_storage()) for tensor in watched}
    ops: list[str] = []

    def among(value: Any) -> list[bool]:
        with_data = [t for t in tensors(value) if t.layout == torch.strided and not t.is_meta]
        return [id(t.untyped_storage()) in storages for t in with_data if t.numel()]

    def handler(op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if any(among((args, kwargs))) and not all(among(result)):
            ops.extend([] if _READS_NO_DATA.match(op.name()) else [op.name()])
        return result

    with intercept(handler):
        yield ops
