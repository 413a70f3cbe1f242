"""Plain tensors on the host that stand for parameters while an optimizer steps."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws_impl._engine.backing.host import Share
from tensorlaws_impl._engine.interrupts import finish
from tensorlaws_impl._engine.layout import HOST, Layout
from tensorlaws_impl._engine.model.classes import plain_class
from tensorlaws_impl._engine.model.gathered import pass_writes_on
from tensorlaws_impl._engine.model.restore import plain_copy
from tensorlaws_impl._engine.optimizer.masters import Master
from tensorlaws_impl._engine.tensors.tensor import ChunkTensor
from tensorlaws_impl._engine.tensors.wrappers import inner_tensors
from tensorlaws_impl._private import engine as private

# State that torch's optimizers keep as one number for a whole parameter.
_SCALARS = ("step", "mu_product", "eta", "mu")


@dataclasses.dataclass
class _Visit:
    """What a stand-in was given, to compare with what the optimizer leaves."""

    weights: Tensor  # the parameter's values, or this rank's share of them
    is_copy: bool  # or else `weights` are the bytes that rest on the host
    data: Tensor  # `weights`, or their master
    version: int
    grad: Tensor | None
    grad_is_copy: bool
    attributes: dict[str, Any]


class StandIn:
    """Lies over the parameter's own bytes on the host where it can, and is otherwise a copy."""

    def __init__(self, param: Tensor, takes_share: bool, master_dtype: torch.dtype | None) -> None:
        if not param.is_leaf:
            raise ValueError("can't optimize a non-leaf Tensor")
        self.param = param
        self.tensor = self._blank()
        self.master = Master.for_parameter(param, master_dtype)
        # The elements that this rank steps, or None for the whole parameter.
        self.share = share_of(param) if takes_share else None
        self._visit: _Visit | None = None

    def show_shape(self) -> None:
        """Look like the parameter, with no values. Memory that is never touched costs nothing."""
        like = self.share.values if self.share else Layout.of(self.param).packed().on_meta()
        dtype = self.master.dtype if self.master else like.dtype
        self.tensor.data = torch.empty_like(like, dtype=dtype, device=HOST)
        self.tensor.requires_grad_(self.param.requires_grad)

    def enter(self, with_grad: bool) -> None:
        """Take on the parameter's values, gradient and attributes."""
        param, tensor = self.param, self.tensor
        if self.share is not None and share_of(param) is None:
            raise RuntimeError("this optimizer has a rank's share of a model that is whole again")
        weights, is_copy = self._on_host(param)
        grad, grad_is_copy = param.grad if with_grad else None, False
        if grad is not None:
            grad, grad_is_copy = self._on_host(grad)
        data = weights
        if self.master is not None:
            data = self.master.follow(weights)
            grad = None if grad is None else grad.to(data.dtype)
        attributes = {}
        if private.is_wrapper(param):
            finish(private.prepare_swap(tensor, data.detach()))
        else:
            tensor.data = data
            attributes = (
                param._attributes() if isinstance(param, ChunkTensor) else dict(vars(param))
            )
            tensor.__dict__ = dict(attributes)
        tensor.requires_grad_(param.requires_grad)
        if grad is not None:
            tensor.grad_dtype = grad.dtype
            tensor.grad = grad
        version = private.version_of(tensor)
        self._visit = _Visit(weights, is_copy, data, version, grad, grad_is_copy, attributes)

    def part_from_old_data(self, state: dict[str, Any]) -> None:
        """If the step assigned `p.data`, make sure that copying the new data in harms nothing."""
        visit = self._visit
        if visit is not None and not private.is_wrapper(self.param) and self._has_new_data(visit):
            self.tensor.data = self.tensor.detach().clone()
            for value in state.values():
                if isinstance(value, Tensor) and private.shares_storage(value, visit.data):
                    value.data = value.detach().clone()

    def leave(self, may_do_anything: bool) -> None:
        """Give the parameter what the optimizer has left. This can be run twice."""
        visit, tensor = self._visit, self.tensor
        if visit is not None:
            self._return_weights(visit)
            if private.version_of(tensor) != visit.version or (
                self.master and visit.grad is not None
            ):
                torch.autograd.graph.increment_version(self.param)
            if may_do_anything:
                self._return_the_rest(visit)
            self._visit = None
        if private.is_wrapper(tensor):
            finish(private.prepare_swap(tensor, self._blank()))
        tensor.requires_grad_(False).grad = None
        tensor.data = tensor.new_empty(0)

    def whole_state(self, name: str, value: Any) -> Any:
        """An entry of the optimizer's state, with the shape of the whole parameter."""
        if not isinstance(value, Tensor) or name in _SCALARS or self.share is None:
            return value
        flat = self.share.join(f"the optimizer's {name}", value, self.param.numel())
        whole = self._shaped(flat)
        if not (value.is_inference() or whole.is_inference()):
            pass_writes_on(whole, value, self._write_to_share)
        return whole

    def own_state(self, name: str, value: Any) -> Any:
        """The inverse of `whole_state`."""
        if not isinstance(value, Tensor) or name in _SCALARS:
            return value
        if (self.share is not None or name == Master.KEY) and value.shape != self.param.shape:
            shapes = f"{tuple(value.shape)}, and its parameter {tuple(self.param.shape)}"
            raise ValueError(f"the optimizer's saved {name} has the shape {shapes}")
        return value if self.share is None else self._own_part(value)

    def _blank(self) -> Tensor:
        kind = plain_class(self.param)
        is_usable = issubclass(kind, nn.Parameter) and not private.is_wrapper(self.param)
        return private.make_subclass(
            kind if is_usable else nn.Parameter, torch.empty(0, device=HOST)
        )

    def _on_host(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The parameter or its gradient, and whether that is a copy."""
        if private.is_wrapper(tensor):
            return plain_copy(tensor, HOST, {}).detach(), True
        if isinstance(tensor, ChunkTensor):
            storage = tensor._segment.expose()
            if storage is None and tensor.is_cpu and tensor._segment.shared is not None:
                storage = tensor._segment.read()
            if self.share is None and storage is not None:
                return Layout.of(tensor).over(storage), False
            if self.share is not None and tensor.stride() == self.param.stride():
                share = share_of(tensor)
                if share is not None and share[:2] == self.share[:2]:
                    mark_stale(tensor)
                    return share.values, False
        copy = tensor.detach().to(HOST, copy=isinstance(tensor, ChunkTensor))
        if self.share is not None:
            return self._own_part(copy), True
        return copy, isinstance(tensor, ChunkTensor) or not tensor.is_cpu

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.param.shape, self.param.stride()).contiguous()

    def _write_to_share(self, own: Tensor, written: Tensor) -> None:
        """`written` is a view of what `whole_state` made of `own`."""
        assert self.share is not None
        flat = own.new_zeros(self.param.numel())
        flat[self.share.first : self.share.last] = own
        whole = self._shaped(flat)
        Layout.of(written).over(whole.untyped_storage()).copy_(written)
        own.copy_(self._own_part(whole))

    def _own_part(self, whole: Tensor) -> Tensor:
        assert self.share is not None
        flat = whole.new_empty(whole.numel())
        flat.as_strided(self.param.shape, self.param.stride()).copy_(whole)
        return flat[self.share.first : self.share.last].clone()

    def _has_new_data(self, visit: _Visit) -> bool:
        is_alias = private.shares_storage(self.tensor, visit.data)
        return not is_alias or Layout.of(self.tensor) != Layout.of(visit.data)

    def _return_weights(self, visit: _Visit) -> None:
        param, tensor = self.param, self.tensor
        if private.is_wrapper(param):
            stepped = inner_tensors(tensor)
            for name, inner in inner_tensors(param).items():
                inner.data.copy_(stepped[name])
            return
        if self._has_new_data(visit):
            if (tensor.shape, tensor.dtype) != (visit.data.shape, visit.data.dtype):
                param.data = tensor.detach().to(param.device)
                return
            visit.data.copy_(tensor)
        if self.master is not None:
            visit.weights.copy_(visit.data)
        if visit.is_copy:
            param.data.copy_(visit.weights)

    def _return_the_rest(self, visit: _Visit) -> None:
        param, tensor = self.param, self.tensor
        if tensor.grad is not visit.grad:
            new = tensor.grad
            param.grad = None if new is None else new.to(param.device, param.grad_dtype)
        elif visit.grad is not None and visit.grad_is_copy and param.grad is not None:
            param.grad.data.copy_(visit.grad)
        param.requires_grad_(tensor.requires_grad)
        if not private.is_wrapper(param):
            for name in visit.attributes.keys() - vars(tensor).keys():
                vars(param).pop(name, None)
            vars(param).update(vars(tensor))


def share_of(tensor: Tensor) -> Share | None:
    """The part of the tensor that this process keeps, or None if it has all."""
    chunk = tensor._segment.chunk if isinstance(tensor, ChunkTensor) else None
    segment: Any = getattr(tensor, "_segment", None)
    return None if chunk is None else chunk.backing.share(segment.start, Layout.of(tensor))


def mark_stale(tensor: Tensor | None) -> None:
    """Tell the engine that the host is about to write the tensor's bytes, or has."""
    if isinstance(tensor, ChunkTensor):
        segment = tensor._segment
        if segment.residency is not None and segment.chunk is not None:
            segment.residency.flush([segment.chunk], to_write=True)
