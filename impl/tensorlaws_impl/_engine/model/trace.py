"""Finds the order in which a model uses its tensors, by running it on MetaTensors."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.layout import Layout
from tensorlaws_impl._engine.model.classes import members_of
from tensorlaws_impl._engine.tensors.ops import describe
from tensorlaws_impl._engine.tensors.parts import LOOKUPS
from tensorlaws_impl._engine.tensors.wrappers import rewrap
from tensorlaws_impl._inputs import InputStorage
from tensorlaws_impl._meta import MetaTensor, MetaTensorMode
from tensorlaws_impl._private.engine import (
    TorchDispatchMode,
    is_wrapper,
    tree_leaves,
    tree_map_only,
)


class Use(NamedTuple):
    tensor: Tensor
    is_whole: bool  # or else the op takes only a part of it


def order_of_use(model: nn.Module, example_inputs: Any, device: torch.device) -> list[Use]:
    """The model's parameters and buffers, once for each op that reads them."""
    recorder = InputStorage()
    recorder.put(example_inputs)
    inputs = tree_map_only(Tensor, lambda t: MetaTensor(t, device), recorder.get())
    args, kwargs = inputs if type(inputs) in (tuple, list) else (inputs,), {}
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    uses = _Uses(device)
    shadow = uses.shadow(model)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), MetaTensorMode(device), uses:
            shadow(*args, **kwargs)
    except Exception as error:
        if not isinstance(error, NotImplementedError) and "no data" not in str(error):
            raise ValueError(f"the model failed on example_inputs: {error}") from error
        warnings.warn(
            f"the model needs real values to run ({error}), so example_inputs planned only the "
            "part before that. The first step will teach the engine the rest.",
            stacklevel=3,
        )
    return uses.order


class _Uses(TorchDispatchMode):  # type: ignore[misc, valid-type]
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.order: list[Use] = []
        self._device = device
        self._stand_ins: dict[int, Any] = {}
        self._originals: dict[torch.UntypedStorage, Tensor] = {}

    def shadow(self, module: nn.Module) -> nn.Module:
        """A copy that holds MetaTensors, so that nothing the forward sets reaches the model."""
        if id(module) not in self._stand_ins:
            made = self._stand_ins[id(module)] = object.__new__(type(module))
            for name, value in vars(module).items():
                vars(made)[name] = copy.copy(value) if isinstance(value, dict | list) else value
            for name, child in module._modules.items():
                made._modules[name] = None if child is None else self.shadow(child)
            tables: list[dict[str, Any]] = [made._parameters, made._buffers]
            for tensors in tables:
                tensors.update(
                    {n: self._stand_in(t, t) for n, t in tensors.items() if t is not None}
                )
        return self._stand_ins[id(module)]

    def _stand_in(self, tensor: Tensor, original: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            members = {k: self._stand_in(v, original) for k, v in members_of(tensor).items()}
            if is_wrapper(tensor):
                made = rewrap(tensor, members, self._device)
            else:
                made = MetaTensor(Layout.of(tensor).on_meta(), self._device)
                vars(made).update(members, aux_attrs=members)
                self._originals[made.untyped_storage()] = original
            self._stand_ins[id(tensor)] = made
        return self._stand_ins[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(is_wrapper(each) for each in tree_leaves((args, kwargs))):
            return NotImplemented  # the wrapper goes first, and the ops that it runs come here
        op = describe(func)
        if not (op.is_view or op.needs_no_data):
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, MetaTensor) and each.untyped_storage() in self._originals:
                    storage = each.untyped_storage()
                    is_part = op.name in LOOKUPS or 2 * each.nbytes < storage.nbytes()
                    self.order.append(Use(self._originals[storage], not is_part))
        return func(*args, **(kwargs or {}))
