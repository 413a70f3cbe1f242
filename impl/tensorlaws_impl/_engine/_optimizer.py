"""Runs any optimizer on the host's copy of the parameters."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, optim

from tensorlaws_impl._engine._twins import Twin, enter_host, is_sharded, leave_host
from tensorlaws_impl._private.engine import step_without_hooks

# These treat each element by itself, so a rank can step any slice of a parameter.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.ASGD, optim.RMSprop, optim.Rprop),
)


def host_optimizer(kind: Any, params: Iterable[Any], options: dict[str, Any]) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, optim.Optimizer)):
        raise TypeError(f"expected an optimizer class, such as torch.optim.AdamW, not {kind!r}")
    return _on_host(kind)(params, options)  # type: ignore[arg-type]  # a class is hashable


@functools.cache
def _on_host(kind: type[optim.Optimizer]) -> Any:
    return type(kind.__name__, (_HostOptimizer, kind), {"_kind": kind})


class _HostOptimizer(optim.Optimizer):
    """From outside it holds the model's parameters. The class it is mixed into sees their twins."""

    _kind: Any

    def __init__(self, params: Iterable[Any], options: dict[str, Any]) -> None:
        self._twins: dict[Tensor, Twin] = {}
        self._originals: dict[Tensor, Tensor] = {}
        groups = [self._with_twins(each) for each in params]
        if self._kind not in _ELEMENTWISE and any(map(is_sharded, self._twins)):
            warnings.warn(
                f"{self._kind.__name__} is not known to treat each element by itself, so every "
                "rank keeps all of its state, and gathers all parameters for each step",
                stacklevel=4,
            )
        enter_host(self._twins.values(), to_step=False)  # some optimizers make their state now
        self._kind.__init__(self, groups, **options)
        leave_host(self._twins.values())
        self._show(self._originals)
        # Or GradScaler would leave the unscaling to a fused step, with factors on the device.
        self._step_supports_amp_scaling = False

    def _with_twins(self, value: Any) -> Any:
        """A parameter, a named one or a group, as the optimizer's own code is to see it."""
        if isinstance(value, dict):
            params = value["params"]
            if isinstance(params, set):
                return value  # torch has the words for this
            params = [params] if isinstance(params, Tensor) else params
            return {**value, "params": [self._with_twins(each) for each in params]}
        if isinstance(value, tuple):
            return value[0], self._with_twins(value[1])
        return self._twin(value).tensor if isinstance(value, Tensor) else value

    def _twin(self, param: Tensor) -> Twin:
        if param not in self._twins:
            twin = self._twins[param] = Twin(param, sliced=self._kind in _ELEMENTWISE)
            self._originals[twin.tensor] = param
        return self._twins[param]

    def _show(self, others: dict[Tensor, Tensor]) -> None:
        for group in self.param_groups:
            group["params"] = [others.get(each, each) for each in group["params"]]
        self.state = defaultdict(dict, {others.get(k, k): v for k, v in self.state.items()})

    def _all_twins(self) -> list[Twin]:
        return [self._twin(param) for group in self.param_groups for param in group["params"]]

    @contextlib.contextmanager
    def _seeing(self, twins: list[Twin], to_step: bool) -> Iterator[None]:
        try:
            enter_host(twins, to_step)
            self._show({twin.param: twin.tensor for twin in twins})
            yield
        finally:
            self._show(self._originals)
            leave_host(twins)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        twins = self._all_twins()

        def evaluate() -> Any:
            assert closure is not None
            self._show(self._originals)
            leave_host(twins)
            loss = closure()
            enter_host(twins, to_step=True)
            self._show({twin.param: twin.tensor for twin in twins})
            return loss

        with self._seeing(twins, to_step=True):
            return step_without_hooks(self._kind)(self, *([evaluate] if closure else []))

    def state_dict(self) -> dict[str, Any]:
        """With the shapes of whole parameters, on any number of ranks."""
        saved = super().state_dict()
        return self._converted(saved, Twin.whole_state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = self._converted(state_dict, Twin.own_state)
        with self._seeing(self._all_twins(), to_step=False):  # torch moves state to its parameter
            super().load_state_dict(own)

    def _converted(self, saved: dict[str, Any], convert: Any) -> dict[str, Any]:
        keys = (key for group in saved["param_groups"] for key in group["params"])
        state = dict(saved["state"])
        for key, twin in zip(keys, self._all_twins(), strict=False):  # torch checks the lengths
            if key in state and twin.range is not None:
                state[key] = {name: convert(twin, name, v) for name, v in state[key].items()}
        return {**saved, "state": state}

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a host optimizer cannot be copied or pickled: save its state_dict()")
