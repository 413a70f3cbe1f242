"""A recorder and a state holder that owe nothing to the reference, and are right.

They are built in other ways on purpose: a law that they fail asks for more than it states.
"""

import copy
import gc
import types

import torch

from tensorlaws import RecorderSubject, StateSubject


def tensors(inputs):
    """The tensors in any containers and objects."""
    found, seen, stack = [], set(), [inputs]
    while stack:
        value = stack.pop()
        if id(value) not in seen and not (callable(value) or isinstance(value, types.ModuleType)):
            seen.add(id(value))
            if torch.is_tensor(value):
                found.append(value)
            else:
                stack += gc.get_referents(value)
    return found


def reach(tensor):
    """The bytes of its storage that a tensor spans."""
    if tensor.numel() == 0:
        return 0, 0
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset()
    return start * tensor.itemsize, (start + last + 1) * tensor.itemsize


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Described:
    """Stands for a tensor. A deep copy of it is the tensor again."""

    def __init__(self, tensor, memory):
        self.memory, self.dtype, self.requires_grad = memory, tensor.dtype, tensor.requires_grad
        self.window = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.conj, self.neg = tensor.is_conj(), tensor.is_neg()

    def on(self, storage):
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.window)

    def __deepcopy__(self, memo):
        tensor = self.on(copy.deepcopy(self.memory, memo))
        tensor = tensor.conj() if self.conj else tensor
        tensor = torch._neg_view(tensor) if self.neg else tensor
        return tensor.requires_grad_(self.requires_grad)


class Memory:
    """Stands for a storage, likewise."""

    def __init__(self, views, keeps):
        self.device, self.size = views[0].device, max(reach(view)[1] for view in views)
        self.ones = [Described(view, None) for view in views if not keeps(view)]
        spans = [reach(view) for view in views if keeps(view) and view.numel()]
        self.start = min((start for start, _ in spans), default=0)
        end = max((end for _, end in spans), default=0)
        whole = as_bytes(views[0].untyped_storage())
        self.kept = whole[self.start : end].to("cpu", copy=True) if end else None

    def __deepcopy__(self, memo):
        whole = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        for view in self.ones:
            view.on(whole.untyped_storage()).fill_(-1 if view.neg else 1)
        if self.kept is not None:
            whole[self.start : self.start + len(self.kept)] = self.kept
        return whole.untyped_storage()


class DeepCopier:
    def __init__(self, keep_int_input_tensors, keep_all_input_tensors):
        self.integers, self.everything = keep_int_input_tensors, keep_all_input_tensors
        self.recorded = []

    def keeps(self, tensor):
        whole = not (tensor.is_floating_point() or tensor.is_complex())
        return not tensor.is_meta and (self.everything or (self.integers and whole))

    def put(self, inputs):
        sharing, memo = {}, {}
        for tensor in tensors(inputs):
            if tensor.is_nested or tensor.layout != torch.strided:
                raise ValueError("dense tensors only")
            sharing.setdefault(tensor.untyped_storage(), []).append(tensor)
        for views in sharing.values():
            memory = Memory(views, self.keeps)
            memo |= {id(view): Described(view, memory) for view in views}
        try:
            self.recorded = [copy.deepcopy(inputs, memo)]
        except RecursionError:
            raise ValueError("the inputs are nested beyond the recursion limit") from None
        except TypeError as error:
            raise ValueError("the inputs cannot be copied") from error

    def get(self):
        if not self.recorded:
            raise RuntimeError("nothing is recorded")
        return copy.deepcopy(self.recorded[0])

    def has_data(self):
        return bool(self.recorded)

    def clear(self):
        self.recorded = []


class Slot:
    """Has its own names, strings for states, and few methods."""

    def __init__(self, tensor):
        self.tensor, self.phase = None, "empty"
        if tensor is not None:
            self.replace(tensor)

    def replace(self, tensor):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError("expected a tensor")
        self.tensor, self.phase = tensor, "idle"

    def enter(self, phase):
        if not isinstance(phase, str):
            raise TypeError("expected a string")
        if phase not in ("empty", "idle", "busy") or self.tensor is None:
            raise ValueError(f"cannot go from {self.phase} to {phase}")
        self.tensor, self.phase = None if phase == "empty" else self.tensor, phase

    def move_to(self, device):
        if self.phase != "idle":
            raise ValueError(f"cannot move while {self.phase}")
        self.tensor = self.tensor.detach().to(device)


deep_copier = RecorderSubject(name="deep_copier", make=DeepCopier)
slot = StateSubject(
    name="slot",
    make=Slot,
    states={"FREE": "empty", "HOLD": "idle", "COMPUTE": "busy"},
    methods={
        "state": "phase",
        "payload": "tensor",
        "trans_state": "enter",
        "reset_payload": "replace",
        "set_null": lambda slot: slot.phase == "empty" or slot.enter("empty"),
        **dict.fromkeys(["copy_payload", "is_null", "torch_tensor", "data_ptr"]),
        **dict.fromkeys(["device", "dtype", "shape"]),
    },
)
