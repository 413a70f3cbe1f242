"""`__torch_dispatch__`: every op, those of backward included, gets its result's device here."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorlaws_impl._meta import kernels
from tensorlaws_impl._meta.base import has_data, wrap
from tensorlaws_impl._meta.devices import META, resolve, result_device
from tensorlaws_impl._meta.layouts import tensors_in
from tensorlaws_impl._private.tensors import decompose, no_dispatch, no_torch_function


def run_op(cls: type, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    traits = kernels.traits_of(op)
    with no_torch_function():
        if traits.is_composite:  # inference_mode skips the step that would decompose it
            return decompose(op, args, kwargs)

        with no_dispatch():
            tensors = tensors_in((*args, *kwargs.values()))
            written = tensors_in(
                args[i] if i < len(args) else kwargs.get(name) for i, name in traits.writes
            )
            if any(map(has_data, written)):
                raise RuntimeError(
                    f"{op} cannot write the result of a MetaTensor, which has no data, into a "
                    "real tensor. Wrap that tensor in MetaTensor too."
                )
            device = result_device(op, args, tensors, written)
            if kwargs.get("device") not in (None, META):
                device, kwargs = resolve(kwargs["device"]), {**kwargs, "device": META}
            result = kernels.run(op, args, kwargs, tensors, device)
            if written and isinstance(args[0], list) and traits.writes[0][0] == 0:
                # A foreach op leaves this to its kernel, and meta kernels do not count writes.
                torch.autograd.graph.increment_version(written)
            return _wrap_all(cls, result, device, written)


def _wrap_all(cls: type, result: Any, device: torch.device, written: list[Tensor]) -> Any:
    if isinstance(result, Tensor):
        if written and any(result is each for each in written):
            return result
        if result.layout != torch.strided:
            raise NotImplementedError(f"MetaTensor does not support the layout {result.layout}")
        return wrap(cls, result, device)
    if isinstance(result, (list, tuple)):
        return type(result)([_wrap_all(cls, each, device, written) for each in result])
    return result
