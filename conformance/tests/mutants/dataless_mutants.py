"""Tensors without data that track a pretended device, each with one fault."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mutation import Mutant, listed
from tensorlaws import TensorSubject


class Pretender(Tensor):
    """A meta tensor that takes the device of its last operand, and lets any devices mix."""

    home = torch.device("cpu")

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        home = [t.home for t in tree_leaves(args) if isinstance(t, cls)][-1]
        if func == Tensor.device.__get__:
            return home
        if func is Tensor.to:
            home = torch.device("cpu" if args[1] == "cpu" else "cuda:0")
            func, args = Tensor.clone, args[:1]

        def placed(tensor):
            tensor = tensor.as_subclass(cls)
            tensor.home = home
            return tensor

        with torch._C.DisableTorchFunctionSubclass():
            return tree_map_only(Tensor, placed, func(*args, **(kwargs or {})))


class Truthy(Pretender):
    def __bool__(self):
        return True


class CopiesViews(Pretender):
    @property
    def T(self):
        return self.t().clone()


def adapt(name, kind=Pretender, keeps_source=False):
    def wrap(plain):
        wrapped = plain.detach().to("meta").as_subclass(kind)
        wrapped.source = plain if keeps_source else None
        return wrapped

    return TensorSubject(name=name, wrap=wrap, unwrap=None)


MUTANTS, SUBJECTS = listed(
    Mutant("devices.propagation", adapt("last_device_wins"), "mul"),
    Mutant("devices.mixing", adapt("mixes_devices"), "add"),
    Mutant("devices.no_data", adapt("always_true", Truthy), "bool"),
    Mutant("devices.releases_data", adapt("keeps_its_source", keeps_source=True)),
    Mutant("devices.profilers", adapt("shows_meta_to_modes"), "memory"),
    Mutant("layout.view_storage", adapt("copies_views", CopiesViews), "T"),
)
