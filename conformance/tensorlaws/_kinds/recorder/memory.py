"""Laws on what a recorder holds, found without knowing how it is built, and on running out."""

import gc
import sys
import types
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from tensorlaws._core.case import Case
from tensorlaws._core.checking import ON_DEVICE, Expression
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import Wrong
from tensorlaws._core.lane import ACCELERATORS, WITH_DATA
from tensorlaws._kinds.recorder import inputs as given
from tensorlaws._kinds.recorder.cases import EVERYTHING, Builder, Checks
from tensorlaws._kinds.recorder.isolation import MEDIUM, holding_inputs
from tensorlaws._kinds.recorder.replays import giving_ones
from tensorlaws._kinds.recorder.side import Recorders, RecorderTrial
from tensorlaws._laws import law
from tensorlaws._private.watching import ReadsOf

SLACK = 4096  # bytes, for alignment and bookkeeping


def reachable(root: Any) -> list[Any]:
    """Each object that ``root`` keeps alive, short of classes, modules and globals."""
    seen, stack = {}, [root]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FrameType):
            continue
        seen[id(value)] = value
        is_function = isinstance(value, types.FunctionType)
        stack += [value.__closure__, value.__defaults__] if is_function else gc.get_referents(value)
        if torch.is_tensor(value) and value.layout == torch.strided:
            stack.append(value.untyped_storage())
        elif type(value).__module__ == "numpy":
            stack.append(getattr(value, "base", None))
    return list(seen.values())


def held_bytes(recorder: Any) -> int:
    """The size of the storages that a recorder holds, and of any other large buffer."""
    total = 0
    for value in reachable(recorder):
        if isinstance(value, torch.UntypedStorage):
            total += value.nbytes() * (value.device.type != "meta")
        elif not torch.is_tensor(value) and sys.getsizeof(value) > SLACK:
            total += sys.getsizeof(value)
    return total


def at_most(limit: int, nbytes: int) -> None:
    if nbytes > limit:
        raise Wrong(f"found {nbytes:,} bytes; it should find at most {limit:,}")


def _excess(trial: RecorderTrial) -> Builder:
    return Builder(trial, cause="needless memory is taken", simpler=(holding_inputs(trial),))


def _spans(trial: RecorderTrial) -> Iterator[Case]:
    big = f"torch.zeros(2_000_000, {ON_DEVICE})"
    for op, source, span in (
        *(("slice", f"{big}[{rows}]", span) for rows, span in ((":2", 8), ("-2:", 8), ("5:5", 0))),
        ("expanded", f"torch.zeros(1, {ON_DEVICE}).expand(2_000_000)", 4),
        ("expanded", f"{MEDIUM}.unfold(0, 8, 1)", 400_000),
        ("shared", f"x = {MEDIUM}\n(x, x)", 400_000),
        ("shared", f"x = {MEDIUM}\n(x[1:], x[:-1], x.view(100, -1))", 400_000),
    ):
        yield _excess(trial).one(op, source, "all", span=span)


@law("recorder.keeps_span", _spans, lanes=WITH_DATA, kind="recorder")
def keeps_span(make: Any, build: Any, span: int) -> None:
    """A recording holds at most the bytes that the views span, before and after a replay."""
    recorder = make()
    empty = held_bytes(recorder)
    inputs = build()
    recorder.put(inputs)
    at_most(span + SLACK, held_bytes(recorder) - empty)
    recorder.get()
    at_most(span + SLACK, held_bytes(recorder) - empty)


def _without_values(trial: RecorderTrial) -> Iterator[Case]:
    floats = [MEDIUM, f"{MEDIUM}.view(100, -1).t()[1:]", f"{MEDIUM}.requires_grad_()"]
    whole, last = (Expression(path, ("inputs",)) for path in ("inputs", "inputs[-1]"))
    simpler = holding_inputs(trial), giving_ones(trial)
    cases = replace(_excess(trial), program=copies_nothing, simpler=simpler)
    yield from cases.each("none", [*floats, f"{MEDIUM}.long()"], ["none"], not_kept=whole)
    yield from cases.each("integers", floats, ["integers"], not_kept=whole)
    mixed = cases.one("integers", f"({given.X}, {MEDIUM})", "integers", not_kept=last)
    yield replace(mixed, simpler=lambda: [cases.one(None, MEDIUM, "integers", not_kept=whole)])


@law("recorder.copies_nothing", _without_values, lanes=WITH_DATA, kind="recorder")
def copies_nothing(make: Any, build: Any, not_kept: Any) -> Checks:
    """Recording a tensor without its values neither copies nor holds any data."""
    recorder = make()
    empty = held_bytes(recorder)
    inputs = build()
    with ReadsOf(not_kept(inputs)) as reads:
        recorder.put(inputs)
    yield Same(set(reads.ops), set())
    at_most(SLACK, held_bytes(recorder) - empty)


def _one_tensor(trial: RecorderTrial) -> Iterator[Case]:
    return _excess(trial).each(None, [f"{MEDIUM}.long()", MEDIUM])


@law("recorder.releases_recording", _one_tensor, lanes=WITH_DATA, kind="recorder")
def releases_recording(make: Any, build: Any) -> None:
    """`clear`, or another `put`, releases the memory of the earlier recording."""
    recorder = make()
    empty = held_bytes(recorder)
    inputs = build()
    recorder.put(inputs)
    recorder.get()
    recorder.clear()
    at_most(SLACK, held_bytes(recorder) - empty)
    recorder.put(inputs)
    recorder.get()
    recorder.put(())
    at_most(SLACK, held_bytes(recorder) - empty)


@law("recorder.host_memory", _one_tensor, lanes=ACCELERATORS, kind="recorder")
def host_memory(subject: Recorders, put: Any) -> None:
    """A recording takes no memory on the device."""
    in_use = subject.allocated()
    recorder, inputs = put()
    recorder.get()
    del inputs
    at_most(0, subject.allocated() - in_use)


def _formats(trial: RecorderTrial) -> Iterator[Case]:
    volumes = f"{given.IMAGES}.view(2, 3, 2, 2, 2)"
    for name, source in {
        "contiguous_format": given.IMAGES,
        "channels_last": given.IMAGES,
        "channels_last_3d": volumes,
    }.items():
        cases = Builder(trial, cause="the memory format is wrong")
        source += f".contiguous(memory_format=torch.{name})"
        yield from cases.each(None, [source], right=Expression(f"torch.{name}"))


@law("recorder.memory_format", _formats, kind="recorder")
def memory_format(subject: Recorders, make: Any, build: Any, right: Any) -> None:
    """If a recorder notes a tensor's memory format, it notes the true one."""
    recorder = make()
    settings = formats_in(recorder)
    inputs = build()
    recorder.put(inputs)
    subject.assume(formats_in(recorder) - settings, "the recorder notes no memory format")
    has_noted(formats_in(recorder), right())


def has_noted(formats: set[torch.memory_format], right: torch.memory_format) -> None:
    if not formats & {right, torch.preserve_format}:
        raise Wrong(f"found only {', '.join(sorted(map(str, formats)))}")


def formats_in(recorder: Any) -> set[torch.memory_format]:
    return {value for value in reachable(recorder) if isinstance(value, torch.memory_format)}


def _shortages(cases: Builder) -> Iterator[Case]:
    """Each op that allocates fails in turn. On an accelerator, so does each allocation."""
    helpers = ["failing_op", *["failing_allocation"] * (cases.trial.lane.name in ACCELERATORS)]
    sources = [given.X, f"({given.X}, {given.VIEWS[1]})"]
    for helper in helpers:
        for after in range(24):
            shortage = Expression(f"subject.{helper}({after})")
            yield from cases.each(None, sources, ["all", "none"], shortage=shortage)


@law("recorder.failed_get", lanes=WITH_DATA, kind="recorder")
def failed_get(trial: RecorderTrial) -> Iterator[Case]:
    """A `get` that runs out of memory raises the error, and the next one is right."""
    return _shortages(Builder(trial, EVERYTHING, "get mishandles running out of memory", _get))


def _get(subject: Recorders, put: Any, shortage: Any) -> Checks:
    recorder, _ = put()
    want = recorder.get()
    try:
        with shortage():
            replay = recorder.get()
    except Exception:
        replay = recorder.get()
    subject.assume(subject.ran_out, "no allocation failed")
    yield Same(replay, want)


@law("recorder.failed_put", lanes=WITH_DATA, kind="recorder")
def failed_put(trial: RecorderTrial) -> Iterator[Case]:
    """A `put` that runs out of memory raises the error, and keeps the earlier recording."""
    return _shortages(Builder(trial, EVERYTHING, "put mishandles running out of memory", _put))


def _put(subject: Recorders, put: Any, shortage: Any) -> Checks:
    recorder, inputs = put()
    want = recorder.get()
    recorder.put("earlier")
    try:
        with shortage():
            recorder.put(inputs)
    except Exception:
        want = "earlier"
    subject.assume(subject.ran_out, "no allocation failed")
    yield Same(bool(recorder.has_data()), True)
    yield Same(recorder.get(), want)
