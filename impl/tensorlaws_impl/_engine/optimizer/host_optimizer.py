"""Runs any optimizer on the host's copy of the parameters."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, optim

from tensorlaws_impl._engine.optimizer.masters import Master
from tensorlaws_impl._engine.optimizer.stand_ins import StandIn, mark_stale, share_of
from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in
from tensorlaws_impl._private.engine import (
    no_subclass_torch_function,
    prepare_exchange,
    step_without_hooks,
)

T = TypeVar("T")

# These treat each element by itself, so a rank can step any slice of a parameter.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.ASGD, optim.RMSprop, optim.Rprop),
)
# These do nothing to a parameter but write to it, and only in a step for which it has a gradient.
_KNOWN = (*_ELEMENTWISE, optim.Adafactor, optim.Muon, optim.SparseAdam)


def host_optimizer(
    kind: Any, params: Iterable[Any], master_dtype: torch.dtype | None, options: dict[str, Any]
) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, optim.Optimizer)):
        raise TypeError(f"expected an optimizer class, such as torch.optim.AdamW, not {kind!r}")
    if master_dtype is not None and not isinstance(master_dtype, torch.dtype):
        raise TypeError(
            f"master_dtype must be a dtype, such as torch.float32, not {master_dtype!r}"
        )
    if master_dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"master_dtype must be torch.float32 or torch.float64, not {master_dtype}")
    return _on_host(kind)(params, master_dtype, options)  # type: ignore[arg-type]  # a class is hashable


@functools.cache
def _on_host(kind: type[optim.Optimizer]) -> Any:
    return type(kind.__name__, (HostOptimizer, kind), {"_kind": kind})


class HostOptimizer(optim.Optimizer):
    """From outside it holds the model's parameters. The class it is mixed into sees stand-ins.

    A class that is not torch's own may know a parameter by its identity, from an option or from the
    model. So while its code runs, each parameter object itself has the stand-in's contents.
    """

    _kind: Any

    def __init__(
        self, params: Iterable[Any], master_dtype: torch.dtype | None, options: dict[str, Any]
    ) -> None:
        self._master_dtype = master_dtype
        self._stand_ins: dict[Tensor, StandIn] = {}
        self._originals: dict[Tensor, Tensor] = {}
        self._exchanges: list[Callable[[bool], None]] = []
        self.param_groups, self.state = [], defaultdict(dict)
        groups = [self._with_stand_ins(each) for each in params]
        if self._kind not in _ELEMENTWISE and any(map(share_of, self._stand_ins)):
            warnings.warn(
                f"{self._kind.__name__} is not known to treat each element by itself, so every "
                "rank keeps all of its state, and gathers all parameters for each step",
                stacklevel=4,
            )
        stand_ins = list(self._stand_ins.values())  # some optimizers make their state now
        self._seeing(stand_ins, False, lambda: self._kind.__init__(self, groups, **options))
        # If true, GradScaler leaves the unscaling to `step`. It refuses to unscale float16 itself.
        self._step_supports_amp_scaling = master_dtype is not None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        # GradScaler sets these for one call. A fused step must not find them, or it unscales again.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if found_inf is not None:
            self.grad_scale = self.found_inf = None
            if found_inf:
                return None
        stand_ins = self._all_stand_ins()

        def evaluate() -> Any:
            assert closure is not None
            self._leave(stand_ins)
            loss = closure()
            self._enter(stand_ins, to_step=True)
            return loss

        def work() -> Any:
            if scale is not None:
                factor = scale.double().reciprocal().float().cpu()
                for grad in (each.tensor.grad for each in stand_ins):
                    if grad is not None:
                        grad.mul_(factor.reshape(()))
            return step_without_hooks(self._kind)(self, *([evaluate] if closure else []))

        return self._seeing(stand_ins, True, work)

    def state_dict(self) -> dict[str, Any]:
        """With the shapes of whole parameters, on any number of ranks, and with the masters."""
        saved = super().state_dict()
        state = dict(saved["state"])
        for key, stand_in in self._by_key(saved):
            entries = dict(state.get(key, {}))
            if stand_in.master is not None and stand_in.master.values is not None:
                entries[Master.KEY] = stand_in.master.values
            if entries:
                state[key] = {name: stand_in.whole_state(name, v) for name, v in entries.items()}
        return {**saved, "state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, masters = dict(state_dict["state"]), {}
        for key, stand_in in self._by_key(state_dict):
            if key in state:
                state[key] = {name: stand_in.own_state(name, v) for name, v in state[key].items()}
            if stand_in.master is not None:
                values = state.get(key, {}).pop(Master.KEY, None)
                dtype = stand_in.master.dtype
                masters[stand_in.master] = (
                    None if values is None else values.to("cpu", dtype, copy=True)
                )
            elif self._kind in _KNOWN and Master.KEY in state.get(key, ()):
                raise ValueError(
                    "the saved optimizer has master weights, and this one would lose them: "
                    f"make it with master_dtype={state[key][Master.KEY].dtype}"
                )
        load = functools.partial(super().load_state_dict, {**state_dict, "state": state})
        self._seeing(self._all_stand_ins(), False, load)  # torch moves state to its parameter
        for master, values in masters.items():
            master.values = values

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a host optimizer cannot be copied or pickled: save its state_dict()")

    def _with_stand_ins(self, value: Any) -> Any:
        """A parameter, a named one or a group, as the optimizer's own code is to see it."""
        if isinstance(value, dict):
            params = value["params"]
            if isinstance(params, set):
                return value  # let torch raise its own error
            params = [params] if isinstance(params, Tensor) else params
            return {**value, "params": [self._with_stand_ins(each) for each in params]}
        if isinstance(value, tuple):
            return value[0], self._with_stand_ins(value[1])
        if not isinstance(value, Tensor):
            return value
        stand_in = self._stand_in(value)
        return stand_in.tensor if self._kind in _KNOWN else value

    def _stand_in(self, param: Tensor) -> StandIn:
        if param not in self._stand_ins:
            stand_in = StandIn(param, self._kind in _ELEMENTWISE, self._master_dtype)
            self._originals[stand_in.tensor] = param
            self._stand_ins[param] = stand_in
        return self._stand_ins[param]

    def _all_stand_ins(self) -> list[StandIn]:
        return [self._stand_in(param) for group in self.param_groups for param in group["params"]]

    def _by_key(self, saved: dict[str, Any]) -> Iterable[tuple[Any, StandIn]]:
        keys = (key for group in saved["param_groups"] for key in group["params"])
        return zip(keys, self._all_stand_ins(), strict=False)  # torch checks the lengths

    def _seeing(self, stand_ins: list[StandIn], to_step: bool, work: Callable[[], T]) -> T:
        """Run `work` while the optimizer holds the stand-ins."""
        try:
            self._enter(stand_ins, to_step)
            result = work()
            self._leave(stand_ins)
        except BaseException:  # a `finally` could itself be interrupted
            self._leave(stand_ins)
            raise
        return result

    def _enter(self, stand_ins: list[StandIn], to_step: bool) -> None:
        with no_subclass_torch_function(), torch.no_grad():
            entered = []
            for stand_in in stand_ins:
                if self._kind not in _KNOWN or (to_step and stand_in.param.grad is not None):
                    stand_in.enter(with_grad=to_step)
                    entered.append(stand_in)
                elif not to_step:
                    stand_in.show_shape()
            # Again, since making a copy of one tensor may have fetched the chunk of another.
            for stand_in in entered if any(map(share_of, self._stand_ins)) else ():
                mark_stale(stand_in.param)
                mark_stale(stand_in.param.grad)
        if self._kind in _KNOWN:
            return self._show({stand_in.param: stand_in.tensor for stand_in in stand_ins})
        torch.clear_autocast_cache()  # torch swaps no tensor that it refers to
        self._exchanges = [prepare_exchange(s.param, s.tensor) for s in dict.fromkeys(stand_ins)]
        for exchange in self._exchanges:
            exchange(True)

    def _leave(self, stand_ins: list[StandIn]) -> None:
        """This can be run twice, and after any part of `_enter`."""
        for exchange in self._exchanges:
            exchange(False)
        self._exchanges = []
        self._show(self._originals)
        with no_subclass_torch_function(), torch.no_grad():
            if self._kind not in _KNOWN:
                for stand_in in stand_ins:
                    stand_in.part_from_old_data(self.state.get(stand_in.param, {}))
            for stand_in in stand_ins:
                stand_in.leave(may_do_anything=self._kind not in _KNOWN)
            inner = (each for stand_in in stand_ins for each in chunk_tensors_in(stand_in.param))
            for residency in {each._segment.residency for each in inner}:
                if residency and residency.lease and not residency.lease.is_on:
                    residency.lease.resume(residency)

    def _show(self, others: dict[Tensor, Tensor]) -> None:
        for group in self.param_groups:
            group["params"] = [others.get(each, each) for each in group["params"]]
        self.state = defaultdict(dict, {others.get(k, k): v for k, v in self.state.items()})
