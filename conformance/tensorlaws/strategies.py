"""Hypothesis strategies for the arguments of a law. Each draws what the subject accepts."""

import functools
from typing import Any

import torch
from hypothesis import assume
from hypothesis import strategies as st

from tensorlaws._core.errors import UsageError
from tensorlaws._core.trial import Trial
from tensorlaws._inputs import calls as _calls
from tensorlaws._inputs import catalog as _catalog
from tensorlaws._inputs import drawn_tensors as _drawn
from tensorlaws._inputs.arguments import drawing_for
from tensorlaws._inputs.operands import DTYPES, LAYOUTS, Layout, Shape

__all__ = ["calls", "models", "tensors", "views", "writes"]

_LAYOUT_NAMES = ("any", "contiguous", *LAYOUTS)
_TORCH_LAYOUTS = {
    torch.strided: None,
    torch.contiguous_format: "contiguous",
    torch.channels_last: "channels-last",
    torch.channels_last_3d: "channels-last",
}


def tensors(
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] | None = None,
    shape: Any = None,
    layout: Any = None,
) -> st.SearchStrategy[torch.Tensor]:
    """Plain tensors with finite values. Each option is a value or a strategy.

    ``layout`` is "contiguous", "transposed", "channels-last", "with gaps", "at an offset",
    "expanded", "overlapping", "lazily negated", "lazily conjugated" or "any". By default it is
    whatever plain torch can write to or refuses to, or contiguous if the subject waives strides.
    """
    checks = (_checked_dtype, _checked_shape, _checked_layout)
    options = [
        given.map(check) if isinstance(given, st.SearchStrategy) else st.just(check(given))
        for given, check in zip((dtype, shape, layout), checks, strict=True)
    ]
    return _tensors(*options)


@st.composite
def _tensors(draw: st.DrawFn, dtypes: Any, shapes: Any, layouts: Any) -> torch.Tensor:
    trial, layout_name = drawing_for.get(), draw(layouts)
    own_shapes, own_dtype = _own_form(trial)
    given_dtype, given_shape = draw(dtypes), draw(shapes)
    dtype = given_dtype or draw(st.sampled_from([own_dtype] * 3 * len(DTYPES) + [*DTYPES]))
    shape = draw(_drawn.shapes_near(tuple(own_shapes))) if given_shape is None else given_shape
    values = draw(_drawn.value_kinds), draw(_drawn.seeds)
    if layout_name is None and trial and "strides" in trial.adapter.waives:
        layout_name = "contiguous"
    # What was not given gives way to what the subject takes, so that few draws are wasted.
    at_own_ranks = [(*shape, *[1] * len(own))[: len(own)] for own in own_shapes]
    sizes = [shape, *at_own_ranks, *own_shapes, (2, 3, 4, 4)] if given_shape is None else [shape]
    for size in sizes:
        for kind in [dtype] if given_dtype else [dtype, own_dtype, torch.complex64]:
            dense = _drawn.Seeded(size, kind, values=values[0], seed=values[1])
            fits = layout_name not in LAYOUTS or LAYOUTS[layout_name](dense)
            if fits and (trial is None or trial.adapter._takes(torch.ones(size, dtype=kind))):
                layout, remark = draw(_layout_of(dense, layout_name))
                tensor = _drawn.tensor_of(dense.laid_out(layout, remark))
                assume(trial is None or trial.adapter._takes(tensor))
                return tensor
    return draw(st.nothing())


def _layout_of(dense: _drawn.Seeded, name: str | None) -> st.SearchStrategy[Any]:
    if name in LAYOUTS:
        return st.just((LAYOUTS[name](dense), name))
    if name == "contiguous":
        return st.just((Layout(), ""))
    drawn = _drawn.layouts(dense.shape, may_overlap=name == "any")
    return drawn.map(lambda layout: (layout, _drawn.remark_on(layout)))


def _own_form(trial: Trial[Any] | None) -> tuple[list[Shape], torch.dtype]:
    if trial is None or not trial.side.wraps_tensors:
        return [(4, 6)], torch.float32
    if "own form" not in trial.cache:
        trial.cache["own form"] = trial.adapter._fitting(trial.device)
    return trial.cache["own form"]  # type: ignore[no-any-return]


def _checked_dtype(dtype: Any) -> torch.dtype | None:
    if not (dtype is None or isinstance(dtype, torch.dtype)):
        raise UsageError(f"tensors() takes a dtype such as torch.float32, not {dtype!r}")
    return dtype


def _checked_shape(shape: Any) -> Shape | None:
    shape = (shape,) if type(shape) is int else shape
    if shape is None:
        return None
    if not (isinstance(shape, list | tuple) and all(type(n) is int and n >= 0 for n in shape)):
        raise UsageError(f"tensors() takes a shape such as (4, 6), not {shape!r}")
    return tuple(shape)


def _checked_layout(layout: Any) -> str | None:
    if isinstance(layout, torch.layout | torch.memory_format) and layout in _TORCH_LAYOUTS:
        return _TORCH_LAYOUTS[layout]
    if layout is None:
        return None
    for name in _LAYOUT_NAMES:
        if isinstance(layout, str) and layout.replace("_", "-") == name.replace(" ", "-"):
            return name
    if layout not in _LAYOUT_NAMES:
        raise UsageError(f"tensors() takes a layout from {_LAYOUT_NAMES}, not {layout!r}")
    return str(layout)


@functools.cache
def views() -> st.SearchStrategy[Any]:
    """Functions that give a view of a tensor of any shape, as in ``view(x)``."""
    return st.sampled_from(_calls.on_any_tensor(_catalog.VIEWS))


@functools.cache
def writes() -> st.SearchStrategy[Any]:
    """Functions that change the values of a tensor of any shape, as in ``write(x)``."""
    return st.sampled_from(_calls.on_any_tensor(_catalog.WRITES))


@st.composite
def calls(draw: st.DrawFn) -> Any:
    """Calls of ops that write nothing, with operands of their own, of which the first is wrapped.

    ``call()`` makes the call, and ``call(x)`` puts ``x`` in the first operand's place.
    """
    trial = _trial_of("calls")
    if not trial.side.wraps_tensors:
        raise UsageError("calls() is for laws on tensors")
    shapes, dtype = _own_form(trial)
    lines = [*_catalog.COMMON, *_catalog.COMPUTING, *_catalog.COPIES, *_catalog.VIEWS]
    line = draw(st.sampled_from([*lines, *trial.adapter.calls]))
    call = _calls.build(line, draw(st.sampled_from(shapes)), dtype)
    assume(not call.writes and _calls.plain_result(call) is not None)
    return call


@st.composite
def models(draw: st.DrawFn) -> Any:
    """Small models that take ``subject.batch()``.

    For a tensor, their weights are wrapped. For an offload engine, the engine manages them.
    """
    trial = _trial_of("models")
    return draw(trial.side.models(trial))


def _trial_of(name: str) -> Trial[Any]:
    trial = drawing_for.get()
    if trial is None:
        raise UsageError(f"{name}() needs a subject, so it draws only for a law")
    return trial
