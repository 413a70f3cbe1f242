"""Laws on what a recorder gives back."""

from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from tensorlaws._core.findings import Unfit
from tensorlaws._lanes import WITH_DATA
from tensorlaws._law import Cases, Trial, law
from tensorlaws._recorder import cases
from tensorlaws._recorder.cases import KEEPS
from tensorlaws._recorder.memory import reachable
from tensorlaws._recorder.notes import FORM, STRIDES, difference, notes, tensors, walk
from tensorlaws._recorder.recording import Inputs, Recording, or_clear_refusal, round_trip
from tensorlaws._subjects.recorder import RecorderSubject

RecorderTrial = Trial[RecorderSubject]
_WHOLE, _FRACTIONAL = (torch.int64, torch.bool, torch.int8), (torch.float32, torch.bfloat16)


def _kept(trial: RecorderTrial) -> Iterator[Cases]:
    whole = [*cases.SPECIAL_VALUES[:2], *cases.of_dtypes(cases.INTEGERS), cases.VIEWS[0]]
    dense = [*cases.SPECIAL_VALUES, *cases.of_dtypes(cases.INTEGERS + cases.FLOATS)]
    yield Cases("dense", cases.of([*dense, *cases.GRADIENTS[:2]], ["all"]))
    yield Cases("integers", cases.of(whole, ["integers"]))
    yield Cases("views", cases.of([*cases.VIEWS, *cases.BITS, *cases.SHARING], ["all"]))
    yield Cases("layouts", cases.drawn_layouts("all", _WHOLE + _FRACTIONAL), examples=150)
    yield Cases("shared", cases.drawn_sharing(["all", "integers"]), examples=60)


@law("recorder.values", RecorderSubject, _kept, lanes=WITH_DATA)
def values(trial: RecorderTrial, case: Inputs) -> None:
    """Values that are kept come back bit for bit, from any layout; bool counts as an integer."""
    round_trip(trial, case, "values")


def _not_kept(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("dense", cases.of(cases.of_dtypes(cases.INTEGERS + cases.FLOATS), ["none"]))
    yield Cases("not_integers", cases.of(cases.of_dtypes(cases.FLOATS), ["integers"]))
    yield Cases("views", cases.of([*cases.VIEWS, *cases.BITS, *cases.SHARING[:4]], ["none"]))
    yield Cases("layouts", cases.drawn_layouts("none", _WHOLE + _FRACTIONAL))


@law("recorder.placeholders", RecorderSubject, _not_kept, lanes=WITH_DATA)
def placeholders(trial: RecorderTrial, case: Inputs) -> None:
    """Values that are not kept come back as ones."""
    recording = Recording(trial, case)
    right = notes(recording.inputs)
    recording.put()
    got = recording.get()
    recording.demand(got, right, [])
    for note in notes(got):
        came = note.facts.get("values")
        if came is not None and not came.tensor.to(torch.complex128).eq(1).all():
            problem = f": get(){note.path} has values {came}; they should be ones"
            raise recording.wrong(problem, "the placeholders are not ones")


def _layouts(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("views", cases.of([*cases.VIEWS, *cases.GRADIENTS[2:], *cases.SHARING]))
    yield Cases("kept", cases.drawn_layouts("all", _WHOLE + _FRACTIONAL), examples=100)
    yield Cases("not_kept", cases.drawn_layouts("none", _WHOLE + _FRACTIONAL), examples=100)


@law("recorder.strides", RecorderSubject, _layouts, promise="strides")
def strides(trial: RecorderTrial, case: Inputs) -> None:
    """Each tensor comes back with its exact strides and storage offset, kept or not."""
    round_trip(trial, case, *STRIDES)


def _flagged(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("dtype", cases.of(cases.of_dtypes(cases.INTEGERS + cases.FLOATS)))
    yield Cases("device", cases.of([f"({cases.X}, torch.arange(3), torch.tensor(2.))"]))
    yield Cases("requires_grad", cases.of([*cases.GRADIENTS, cases.GRID]))
    yield Cases("bits", cases.of(cases.BITS))
    modes = ("torch.no_grad()", "torch.inference_mode()", "torch.device('meta')")
    sources = (cases.LEAF, f"{cases.LEAF} * 2", cases.X)
    yield Cases(
        "modes", [Inputs(s, keep, mode) for mode in modes for s in sources for keep in KEEPS]
    )


@law("recorder.flags", RecorderSubject, _flagged)
def flags(trial: RecorderTrial, case: Inputs) -> None:
    """Shape, dtype, device, requires_grad and the conj and neg bits survive, in any grad mode."""
    round_trip(trial, case, "device", "requires_grad", "conj bit", "neg bit")


def _formats(trial: RecorderTrial) -> Iterator[Cases]:
    volumes = f"{cases.IMAGES}.view(2, 3, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d)"
    yield Cases(None, cases.of([cases.CHANNELS_LAST, volumes, cases.IMAGES]))


@law("recorder.memory_format", RecorderSubject, _formats)
def memory_format(trial: RecorderTrial, case: Inputs) -> None:
    """If a recorder notes a tensor's memory format, it notes the true one."""
    recording = Recording(trial, case)

    def noted() -> set[torch.memory_format]:
        return {v for v in reachable(recording.recorder) if isinstance(v, torch.memory_format)}

    settings = noted()
    recording.put()
    if not noted() - settings:
        raise Unfit("the recorder notes no memory format")
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    right = next(f for f in formats if recording.inputs.is_contiguous(memory_format=f))
    if not noted() & {right, torch.preserve_format}:
        came = ", ".join(sorted(map(str, noted() - settings)))
        raise recording.wrong(f": the record says {came}; it should say {right}", "memory format")


def _shared(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("views", cases.of(cases.SHARING))
    yield Cases("drawn", cases.drawn_sharing(), examples=100)


@law("recorder.aliasing", RecorderSubject, _shared, promise="aliasing")
def aliasing(trial: RecorderTrial, case: Inputs) -> None:
    """Tensors come back sharing a storage exactly when they shared one."""
    round_trip(trial, case, "storage")


def _repeated(trial: RecorderTrial) -> Iterator[Cases]:
    forms = ("(x, x)", "{'query': x, 'rest': [x, x.view(3)]}")
    yield Cases(None, cases.of(f"x = {x}\n{form}" for x in (cases.X, cases.LEAF) for form in forms))


@law("recorder.identity", RecorderSubject, _repeated, promise="aliasing")
def identity(trial: RecorderTrial, case: Inputs) -> None:
    """A tensor that is passed twice comes back as one object, since models test `query is key`."""
    round_trip(trial, case, "identity")


def _containers(trial: RecorderTrial) -> Iterator[Cases]:
    for kind in cases.CONTAINERS:
        yield Cases(kind, cases.of(cases.in_containers(kind), ["all", "none"]))
    yield Cases("drawn", cases.drawn_containers(), examples=80)


@law("recorder.containers", RecorderSubject, _containers)
def containers(trial: RecorderTrial, case: Inputs) -> None:
    """Containers come back with their type, order and plain values, and their tensors recorded."""
    recording = Recording(trial, case)
    right = notes(recording.inputs)
    recording.put()
    got = recording.get()
    recording.demand(got, right, ["values"] if case.keep == "all" else [])
    for (path, came), (_, given) in zip(walk(got), walk(recording.inputs), strict=True):
        if isinstance(came, torch.Tensor) and came is given:
            problem = f": get(){path} is the caller's own tensor; it should be rebuilt"
            raise recording.wrong(problem, "a container is kept by reference")


def _other_layouts(trial: RecorderTrial) -> Iterator[Cases]:
    return (Cases(op, cases.of([source])) for op, source in cases.OTHER_LAYOUTS.items())


@law("recorder.sparse_and_nested", RecorderSubject, _other_layouts, lanes=("cpu", "cuda"))
def sparse_and_nested(trial: RecorderTrial, case: Inputs) -> None:
    """A sparse or nested tensor comes back in the same layout, or is refused clearly."""
    with or_clear_refusal(trial, case):
        round_trip(trial, case, *(["values"] if case.keep == "all" else []))


def _nested_deeply(trial: RecorderTrial) -> Iterator[Cases]:
    return (Cases(op, cases.of(sources, ["all"])) for op, sources in cases.NESTING.items())


@law("recorder.deep_nesting", RecorderSubject, _nested_deeply, lanes=("cpu",))
def deep_nesting(trial: RecorderTrial, case: Inputs) -> None:
    """A container that holds itself or is nested very deep is rebuilt, or is refused clearly."""
    with or_clear_refusal(trial, case):
        round_trip(trial, case, "values")


def _changeable(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("tensors", cases.of([cases.X, *cases.VIEWS[1:4], cases.LEAF, cases.SHARING[1]]))
    yield Cases("containers", cases.of([f"x = {cases.X}\n{{'a': [x, 1], 'b': {{}}, 'c': [2]}}"]))


def _overwrite(inputs: Any) -> None:
    for tensor in tensors(inputs):
        tensor.detach().fill_(9)


def _reshape(inputs: Any) -> None:
    with torch.no_grad():
        for tensor in tensors(inputs):
            tensor.unsqueeze_(0)


def _empty(inputs: Any) -> None:
    for _, value in list(walk(inputs)):
        if isinstance(value, list | deque | MutableMapping):
            value.clear()
            if isinstance(value, dict):
                value["added"] = None


_CHANGES: dict[str, Callable[[Any], None]] = {
    "fill_(9) on": _overwrite,
    "unsqueeze_(0) on": _reshape,
    "emptying the containers of": _empty,
}
_EVERYTHING = (*FORM, *STRIDES, "device", "requires_grad", "values")


def _demand_unaffected(recording: Recording, changed: Callable[[], Any], name: str) -> None:
    """Change something in each way, and demand that the next replay is as the first was."""
    first = notes(recording.get())
    for words, change in _CHANGES.items():
        change(changed())
        if found := difference(notes(recording.get()), first, _EVERYTHING):
            problem = f", then {words} {name}: {found.tell('get()')}"
            raise recording.wrong(problem, f"the recording refers to {name}")


@law("recorder.snapshot", RecorderSubject, _changeable, lanes=WITH_DATA)
def snapshot(trial: RecorderTrial, case: Inputs) -> None:
    """What the caller does to the inputs after `put` does not change the recording."""
    recording = Recording(trial, case)
    recording.put()
    _demand_unaffected(recording, lambda: recording.inputs, "the inputs")


@law("recorder.independent_replays", RecorderSubject, _changeable, lanes=WITH_DATA)
def independent_replays(trial: RecorderTrial, case: Inputs) -> None:
    """Each `get` shares no memory, container or gradient with the caller or with another `get`."""
    recording = Recording(trial, case)
    recording.put()
    first, second = tensors(recording.get()), tensors(recording.get())
    for name, others in (("the inputs", tensors(recording.inputs)), ("an earlier get()", first)):
        if any(a.untyped_storage() is b.untyped_storage() for a in second for b in others):
            problem = f": get() shares memory with {name}; it should share none"
            raise recording.wrong(problem, f"the recording refers to {name}")
    for tensor in (tensor for tensor in second if tensor.requires_grad):
        tensor.sum().backward()
    if any(t.is_leaf and t.grad is not None for t in (*tensors(recording.inputs), *first)):
        problem = ": get().sum().backward() gave a gradient to another tensor; it should not"
        raise recording.wrong(problem, "the replay is attached to the graph")
    _demand_unaffected(recording, recording.get, "an earlier get()")


def _varied(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("tensors", cases.of([*cases.VIEWS, *cases.BITS, *cases.GRADIENTS]))
    sources = (source for kind in cases.CONTAINERS for source in cases.in_containers(kind))
    yield Cases("containers", cases.of(sources, ["none"]))


@law("recorder.inputs_untouched", RecorderSubject, _varied)
def inputs_untouched(trial: RecorderTrial, case: Inputs) -> None:
    """Recording and replaying leave the caller's inputs as they were."""
    recording = Recording(trial, case)
    right = notes(recording.inputs)
    recording.put()
    recording.get()
    if found := difference(notes(recording.inputs), right, _EVERYTHING):
        raise recording.wrong(f", then get(): {found.tell('inputs')}", "the inputs are changed")
