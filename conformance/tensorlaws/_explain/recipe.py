"""The gaps that torch's usual recipe for a wrapper subclass leaves, and the lines that close each.

A fault is put down to a gap if its case uses the feature, and the simplest use of that fails too.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorlaws._core.case import Case
from tensorlaws._core.judge import remembered
from tensorlaws._core.trial import Failure, Trial
from tensorlaws._explain import features
from tensorlaws._explain.location import Location
from tensorlaws._explain.source import construction_line, method_line
from tensorlaws._inputs.operands import Layout, Operand
from tensorlaws._kinds.tensor.traits import traits_of
from tensorlaws._private.explain import foreach_add_
from tensorlaws._private.tensor import has_torch_dispatch, version_of


def _copies_a_negated_view(negated: Tensor) -> Iterator[Any]:
    yield negated.is_neg()
    yield negated.clone()


def _assigns_data(x: Tensor, y: Tensor) -> Iterator[Any]:
    x.data = y
    yield x


def _resizes_out(x: Tensor, empty: Tensor) -> Iterator[Any]:
    torch.neg(x, out=empty)
    yield empty


def _writes_to_a_list(x: Tensor) -> Iterator[Any]:
    before = version_of(x)
    foreach_add_([x], 1)
    yield version_of(x) > before


def _views_in_inference_mode(x: Tensor) -> Iterator[Any]:
    with torch.inference_mode():
        yield x.detach()


@dataclass(frozen=True)
class Gap:
    feature: str
    simplest_use: Callable[..., Any]
    method: str | None  # that lacks the lines; None for the class itself
    where: str
    lines: str  # {inner} is the attribute that holds the plain tensor, and {op} the hook's argument


GAPS = (
    Gap(
        features.LAZY_BITS,
        _copies_a_negated_view,
        "__new__",
        "give each new wrapper the lazy bits of the tensor that it holds",
        "torch._C._set_conj(self, self.{inner}.is_conj())\n"
        "torch._C._set_neg(self, self.{inner}.is_neg())",
    ),
    Gap(
        features.DATA,
        _assigns_data,
        None,
        "`x.data = y` is never dispatched, so add to the class",
        "def __setattr__(self, name, value):\n"
        "    super().__setattr__(name, value)\n"
        '    if name == "data":\n'
        "        vars(self).update(vars(value))",
    ),
    Gap(
        features.RESIZED_OUT,
        _resizes_out,
        "__torch_dispatch__",
        "in __torch_dispatch__, once the op has run, add",
        "for out in (kwargs or {{}}).values():\n"
        "    if isinstance(out, cls) and out.shape != out.{inner}.shape:\n"
        "        out.data = cls(out.{inner})",
    ),
    Gap(
        features.FOREACH_VERSION,
        _writes_to_a_list,
        "__torch_dispatch__",
        "in __torch_dispatch__, once the op has run, add",
        "name = {op}.overloadpacket.__name__\n"
        'if name.startswith("_foreach_") and name.endswith("_"):\n'
        "    torch.autograd.graph.increment_version(args[0])",
    ),
    Gap(
        features.INFERENCE_VIEW,
        _views_in_inference_mode,
        "__new__",
        "a view of a normal tensor must be a normal tensor, so in __new__ make the wrapper inside",
        "with torch.inference_mode({inner}.is_inference()):",
    ),
)


def gap_behind(
    trial: Trial[Any], failure: Failure, mistake: str, used: Callable[[], set[str]]
) -> Location | None:
    """``used`` gives the features of the failing case."""
    kind = traits_of(trial).kind
    if not has_torch_dispatch(kind) or trial.adapter.unwrap is None:
        return None
    for gap in GAPS:
        if gap.feature in used() and _may_cause(gap, failure, mistake) and _is_open(trial, gap):
            blame = (
                construction_line(kind)
                if gap.method == "__new__"
                else method_line(kind, gap.method)
            )
            return Location(gap.feature, blame, advice=_advice(trial, gap), is_certain=True)
    return None


def _may_cause(gap: Gap, failure: Failure, mistake: str) -> bool:
    if gap.feature == features.INFERENCE_VIEW:
        return mistake == "error" and "inference" in failure.finding.message.lower()
    if gap.feature == features.FOREACH_VERSION:
        return mistake in ("no error", "flag") or "version" in failure.finding.message.lower()
    return True


def _is_open(trial: Trial[Any], gap: Gap) -> bool:
    shapes, dtype = trial.adapter._fitting(trial.device)
    x = Operand(shapes[0], dtype)
    operands = {"x": x, "y": x, "empty": Operand((0,), dtype)}
    operands["negated"] = Operand(x.shape, layout=Layout(neg=True))
    inputs = {name: operands[name] for name in inspect.signature(gap.simplest_use).parameters}
    failure = remembered(trial, Case(inputs, tuple(inputs), program=gap.simplest_use))
    return failure is not None and failure.is_fault


def _advice(trial: Trial[Any], gap: Gap) -> str:
    traits = traits_of(trial)
    hook = inspect.unwrap(traits.kind.__torch_dispatch__)
    op = next(iter(inspect.signature(hook).parameters), "func")
    lines = textwrap.indent(gap.lines.format(inner=_inner_name(trial), op=op), "    ")
    return f"torch's recipe for a wrapper leaves this gap; {gap.where}\n{lines}"


def _inner_name(trial: Trial[Any]) -> str:
    """The attribute that holds the largest tensor."""
    if "inner name" not in trial.cache:
        shapes, dtype = trial.adapter._fitting(trial.device)
        with trial.adapter.context():
            sample = trial.adapter.wrap(torch.ones(shapes[0], dtype=dtype, device=trial.device))
        sizes = {name: t.numel() for name, t in vars(sample).items() if isinstance(t, Tensor)}
        trial.cache["inner name"] = max(sizes, key=sizes.__getitem__, default="inner")
    return str(trial.cache["inner name"])
