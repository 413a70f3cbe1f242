"""Laws on what a recorder gives back."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tensorlaws._core.case import Case
from tensorlaws._core.checking import Expression, Statements
from tensorlaws._core.compare import Same
from tensorlaws._core.findings import Wrong
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._kinds.recorder import inputs as given
from tensorlaws._kinds.recorder.cases import FORM, VALUES, Builder, Checks, round_trip
from tensorlaws._kinds.recorder.inputs import BITS, FRACTIONS, SHARING, VIEWS, WHOLE_NUMBERS, X
from tensorlaws._kinds.recorder.isolation import outlives_a_replay, snapshot
from tensorlaws._kinds.recorder.side import Recorders, RecorderTrial
from tensorlaws._laws import law

Cases = Iterator[Case]


@law("recorder.values", lanes=WITH_DATA, kind="recorder")
def values(trial: RecorderTrial) -> Cases:
    """Values that are kept come back bit for bit, from any layout; bool counts as an integer."""
    cases, special = Builder(trial, program=round_trip), given.SPECIAL_VALUES
    dense = [*special, *WHOLE_NUMBERS, *FRACTIONS, *given.GRADIENTS[:2]]
    yield from cases.each("dense", dense, ["all"])
    yield from cases.each("integers", [*special[:2], *WHOLE_NUMBERS, VIEWS[0]], ["integers"])
    yield from cases.each("views", [*VIEWS, *BITS, *SHARING], ["all"])
    yield from cases.drawn("layouts", given.any_layout, 150, ["all"])
    yield from cases.drawn("shared", given.any_sharing, 60, ["all", "integers"])


def giving_ones(trial: RecorderTrial) -> Builder:
    return Builder(trial, VALUES, "the placeholders are wrong", placeholders, lists_tensors=True)


def _not_kept(trial: RecorderTrial) -> Cases:
    cases = giving_ones(trial)
    yield from cases.each("dense", WHOLE_NUMBERS + FRACTIONS, ["none"])
    yield from cases.each("not_integers", FRACTIONS, ["integers"])
    yield from cases.each("views", [*VIEWS, *BITS, *SHARING[:4]], ["none"])
    yield from cases.drawn("layouts", given.any_layout, 25, ["none"])


@law("recorder.placeholders", _not_kept, lanes=WITH_DATA, kind="recorder")
def placeholders(put: Any, tensors: Any) -> Checks:
    """Values that are not kept come back as ones."""
    recorder, inputs = put()
    replay = recorder.get()
    yield Same(tensors(replay), [torch.ones(t.shape).to(t.dtype) for t in tensors(inputs)])


@law("recorder.strides", promise="strides", kind="recorder")
def strides(trial: RecorderTrial) -> Cases:
    """Each tensor comes back with its exact strides and storage offset, kept or not."""
    cases = Builder(trial, replace(FORM, strides=True), program=round_trip)
    yield from cases.each("views", [*VIEWS, *given.GRADIENTS[2:], *SHARING])
    yield from cases.drawn("kept", given.any_layout, 100, ["all"])
    yield from cases.drawn("not_kept", given.any_layout, 100, ["none"])


@law("recorder.flags", kind="recorder")
def flags(trial: RecorderTrial) -> Cases:
    """Shape, dtype, device, requires_grad and the conj and neg bits survive, in any grad mode."""
    cases = Builder(trial, replace(FORM, flags=True), program=round_trip)
    yield from cases.each("dtype", WHOLE_NUMBERS + FRACTIONS)
    yield from cases.each("device", [f"({X}, torch.arange(3), torch.tensor(2.))"])
    yield from cases.each("requires_grad", [*given.GRADIENTS, given.GRID])
    yield from cases.each("bits", BITS)
    for mode in ("torch.no_grad()", "torch.inference_mode()", "torch.device('meta')"):
        in_mode = replace(cases, program=_round_trip_in_mode)
        yield from in_mode.each("modes", [*given.GRADIENTS[:2], X], mode=Expression(mode))


def _round_trip_in_mode(make: Any, build: Any, mode: Any) -> Checks:
    recorder = make()
    inputs = build()
    with mode():
        recorder.put(inputs)
    want = build()
    yield Same(recorder.get(), want)


_SHARING_IS_LOST = "a replay has wrong sharing"


def _shared(trial: RecorderTrial) -> Cases:
    cases = Builder(trial, cause=_SHARING_IS_LOST, lists_tensors=True)
    yield from cases.each("views", SHARING)
    yield from cases.drawn("drawn", given.any_sharing, 100)


@law("recorder.aliasing", _shared, promise="aliasing", kind="recorder")
def aliasing(put: Any, tensors: Any) -> Checks:
    """Tensors come back sharing a storage exactly when they shared one."""
    recorder, inputs = put()
    replay = recorder.get()
    yield Same(pairs_in_one_storage(tensors(replay)), pairs_in_one_storage(tensors(inputs)))


def pairs_in_one_storage(tensors: list[torch.Tensor]) -> set[tuple[int, int]]:
    storages = [tensor.untyped_storage() for tensor in tensors]
    return {(i, j) for j, b in enumerate(storages) for i, a in enumerate(storages[:j]) if a is b}


def _repeated(trial: RecorderTrial) -> Cases:
    forms = ("(x, x)", "{'query': x, 'rest': [x, x.view(3)]}")
    sources = [f"x = {x}\n{form}" for x in (X, given.LEAF) for form in forms]
    return Builder(trial, cause=_SHARING_IS_LOST, lists_tensors=True).each(None, sources)


@law("recorder.identity", _repeated, promise="aliasing", kind="recorder")
def identity(put: Any, tensors: Any) -> Checks:
    """A tensor that is passed twice comes back as one object, since models test `query is key`."""
    recorder, _ = put()
    replay = recorder.get()
    first, second, *others = tensors(replay)
    yield Same(first is second, True)
    yield Same(any(first is other for other in others), False)


def _containers(trial: RecorderTrial) -> Cases:
    cases = Builder(trial, lists_tensors=True)
    for kind, sources in given.CONTAINERS.items():
        yield from cases.each(kind, sources, ["all"])
        yield from replace(cases, rules=FORM).each(kind, sources, ["none"])
    yield from cases.drawn("drawn", given.any_containers, 80, ["all"])


@law("recorder.containers", _containers, kind="recorder")
def containers(put: Any, build: Any, tensors: Any) -> Checks:
    """Containers come back with their type, order and plain values, and their tensors recorded."""
    recorder, inputs = put()
    replay = recorder.get()
    want = build()
    yield Same(replay, want)
    are_new(tensors(replay), tensors(inputs))


_BY_REFERENCE = "a container or an object is kept by reference"


def are_new(replayed: list[torch.Tensor], given: list[torch.Tensor]) -> None:
    if any(a is b for a in replayed for b in given):
        raise Wrong("found the caller's own tensor; it should be rebuilt", _BY_REFERENCE)


@law("recorder.objects", lanes=WITH_DATA, kind="recorder")
def objects(trial: RecorderTrial) -> Cases:
    """A cache comes back as it was at `put`, even if it was empty and the call then filled it."""
    cases = Builder(trial, cause=_BY_REFERENCE, lists_tensors=True)
    full = f"Cache(2).update({X})"
    held = [full, f"ModelOutput({X}, {full})", f"Box(({full}, Cache()))"]
    yield from replace(cases, program=containers).each("cache", held, ["all"])
    for op, program in (("filled_by_call", snapshot), ("filled_by_replay", outlives_a_replay)):
        filling = replace(cases, program=program)
        for cache in ("Cache()", "Cache(2)", "Layer()", full):
            for form, path in (
                ("{}", ""),
                ("dict(cache={})", "['cache']"),
                ("Box({})", ".item"),
            ):
                fill = Statements(f"inputs{path}.update({X})", ("inputs",))
                yield from filling.each(op, [form.format(cache)], change=fill)
    unique = ["threading.Lock()", "torch.relu", "torch.nn.Linear", "torch"]
    by_reference = Builder(trial, cause="an object is replaced", program=_passes_through)
    yield from by_reference.each("not_copyable", [f"[{X}, {value}]" for value in unique])


def _passes_through(subject: Recorders, make: Any, build: Any) -> Checks:
    recorder = make()
    inputs = build()
    with subject.or_clear_refusal():
        recorder.put(inputs)
    yield Same(recorder.get()[1] is inputs[1], True)


def _other_layouts(trial: RecorderTrial) -> Cases:
    for op, source in given.OTHER_LAYOUTS.items():
        for keeps, rules in ((["all"], VALUES), (["integers", "none"], FORM)):
            yield from Builder(trial, rules, "a replay has the wrong layout").each(
                op, [source], keeps
            )


@law("recorder.sparse_and_nested", _other_layouts, lanes=("cpu", "cuda"), kind="recorder")
def sparse_and_nested(subject: Recorders, make: Any, build: Any) -> Checks:
    """A sparse or nested tensor comes back in the same layout, or is refused clearly."""
    recorder = make()
    inputs = build()
    with subject.or_clear_refusal():
        recorder.put(inputs)
        replay = recorder.get()
    yield Same(replay.layout, inputs.layout)
    yield Same(replay.is_nested, inputs.is_nested)
    yield Same(dense_rows(replay), dense_rows(inputs))


def dense_rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    return list((tensor if tensor.is_nested else tensor.to_dense()).unbind())


@law("recorder.deep_nesting", lanes=("cpu",), kind="recorder")
def deep_nesting(trial: RecorderTrial) -> Cases:
    """What holds itself or is nested very deep is rebuilt or refused clearly, without delay."""
    cases = Builder(trial, cause="deep nesting is rebuilt wrongly", program=_cycle)
    for source, first, itself in (
        (f"x = [{X}]\nx.append(x)\nx", "inputs[0]", "inputs[1]"),
        (f"x = {{'a': {X}}}\nx['self'] = (x,)\nx", "inputs['a']", "inputs['self'][0]"),
        (f"x = Box([{X}])\nx.item.append(x)\nx", "inputs.item[0]", "inputs.item[1]"),
    ):
        paths = {"first": Expression(first, ("inputs",)), "itself": Expression(itself, ("inputs",))}
        yield cases.one("cycle", source, "all", **paths)
    deep = replace(cases, program=_deep)
    prompt = replace(cases, program=_prompt, cause="deep nesting takes too long")
    for op, level, inner in (
        ("deep", "[x]", "replay[0]"),
        ("deep_objects", "Box(x)", "replay.item"),
    ):
        nested = f"reduce(lambda x, _: {level}, range({{}}), {X})"
        yield prompt.one(op, nested.format(10_000), "all")
        for depth in (600, 1500):
            unwrap = Expression(inner, ("replay",))
            yield deep.one(op, nested.format(depth), "all", depth=depth, inner=unwrap)


def _cycle(subject: Recorders, make: Any, build: Any, first: Any, itself: Any) -> Checks:
    recorder = make()
    inputs = build()
    with subject.or_clear_refusal():
        recorder.put(inputs)
        replay = recorder.get()
    yield Same(itself(replay) is replay, True)
    yield Same(first(replay), first(inputs))


def _deep(subject: Recorders, make: Any, build: Any, depth: int, inner: Any) -> Checks:
    recorder = make()
    inputs = build()
    with subject.or_clear_refusal():
        recorder.put(inputs)
        replay = recorder.get()
    for _ in range(depth):
        replay = inner(replay)
    yield Same(replay, torch.arange(3))


def _prompt(subject: Recorders, make: Any, build: Any) -> Checks:
    """One pass over 10,000 levels takes a small part of the time allowed; a pass for each, more."""
    recorder = make()
    inputs = build()
    start = time.process_time()
    with suppress(Exception):
        recorder.put(inputs)
    yield Same(time.process_time() - start < 2, True)
    subject.assume(recorder.has_data(), "the recorder refuses such deep nesting, without delay")
