"""Laws that keep the caller's inputs, the recording and each replay apart."""

import gc
import weakref
from collections import deque
from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from typing import Any

from tensorlaws._core.case import Case
from tensorlaws._core.checking import ON_DEVICE, Statements
from tensorlaws._core.compare import Same
from tensorlaws._core.lane import WITH_DATA
from tensorlaws._kinds.recorder import inputs as given
from tensorlaws._kinds.recorder.cases import EVERYTHING, Builder, Checks, Inputs
from tensorlaws._kinds.recorder.side import RecorderTrial
from tensorlaws._laws import law

MEDIUM = f"torch.zeros(100_000, {ON_DEVICE})"
_CHANGEABLE = {
    "tensors": [given.X, *given.VIEWS[1:4], given.LEAF, given.SHARING[1]],
    "containers": given.over_x("{'a': [x, 1], 'b': {}, 'c': [2]}"),
}


def holding_inputs(trial: RecorderTrial) -> Builder:
    """A recorder that fails these cases fails many other laws for the same reason."""
    cause = "the recording refers to the inputs"
    return Builder(trial, cause=cause, program=releases_inputs, lists_tensors=True)


def _owners(trial: RecorderTrial) -> Iterator[Case]:
    yield from holding_inputs(trial).each("tensors", [MEDIUM, f"{MEDIUM}.long()[:2]"])
    yield from holding_inputs(trial).each("graph", [f"{MEDIUM}.requires_grad_().exp()"])


@law("recorder.releases_inputs", _owners, lanes=WITH_DATA, kind="recorder")
def releases_inputs(put: Any, tensors: Any) -> Checks:
    """A recording keeps neither the caller's tensors nor their autograd graph alive."""
    _recorder, inputs = put()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors(inputs)]
    del inputs
    gc.collect()
    bytes_alive = sum(storage.nbytes() for ref in storages if (storage := ref()) is not None)
    yield Same(bytes_alive, 0)


def _changes(cases: Builder) -> Iterator[Case]:
    """Each input with each way to change it in place: its values, its shapes, its containers."""
    for op, sources in _CHANGEABLE.items():
        for source in sources:
            tensors = Inputs(source).paths()
            emptied = [f"{p}.clear()" for p in Inputs(source).paths(list | deque | MutableMapping)]
            filled = [f"{p}['added'] = None" for p in Inputs(source).paths(dict)]
            for lines in (
                [f"{path}.detach().fill_(9)" for path in tensors],
                ["with torch.no_grad():", *(f"    {path}.unsqueeze_(0)" for path in tensors)],
                *filter(None, [emptied, filled]),
            ):
                yield from cases.each(
                    op, [source], change=Statements("\n".join(lines), ("inputs",))
                )


def _later_changes(trial: RecorderTrial) -> Iterator[Case]:
    return _changes(Builder(trial, EVERYTHING, holding_inputs(trial).cause))


@law("recorder.snapshot", _later_changes, lanes=WITH_DATA, kind="recorder")
def snapshot(put: Any, make: Any, build: Any, change: Any) -> Checks:
    """What the caller does to the inputs after `put` does not change the recording."""
    undisturbed = make()
    others = build()
    undisturbed.put(others)
    recorder, inputs = put()
    change(inputs)
    yield Same(recorder.get(), undisturbed.get())


@law("recorder.independent_replays", lanes=WITH_DATA, kind="recorder")
def independent_replays(trial: RecorderTrial) -> Iterator[Case]:
    """Each `get` shares no memory, container or gradient with the caller or with another `get`."""
    cases = Builder(
        trial, EVERYTHING, "replays are not independent", simpler=(holding_inputs(trial),)
    )
    yield from _changes(replace(cases, program=outlives_a_replay))
    for op, sources in _CHANGEABLE.items():
        yield from replace(cases, program=_shares_nothing, lists_tensors=True).each(op, sources)


def outlives_a_replay(put: Any, make: Any, build: Any, change: Any) -> Checks:
    undisturbed = make()
    others = build()
    undisturbed.put(others)
    recorder, _ = put()
    replay = recorder.get()
    change(replay)
    yield Same(recorder.get(), undisturbed.get())


def _shares_nothing(put: Any, tensors: Any) -> Checks:
    recorder, inputs = put()
    first, second = recorder.get(), recorder.get()
    new, old = tensors(second), tensors(first) + tensors(inputs)
    yield Same(any(a.untyped_storage() is b.untyped_storage() for a in new for b in old), False)
    for tensor in new:
        if tensor.requires_grad:
            tensor.sum().backward()
    yield Same(any(tensor.is_leaf and tensor.grad is not None for tensor in old), False)


def _varied(trial: RecorderTrial) -> Iterator[Case]:
    cases = Builder(trial, EVERYTHING, "the inputs are changed")
    yield from cases.each("tensors", [*given.VIEWS, *given.BITS, *given.GRADIENTS])
    for sources in given.CONTAINERS.values():
        yield from cases.each("containers", sources, ["none"])


@law("recorder.inputs_untouched", _varied, kind="recorder")
def inputs_untouched(put: Any, build: Any) -> Checks:
    """Recording and replaying leave the caller's inputs as they were."""
    recorder, inputs = put()
    recorder.get()
    want = build()
    yield Same(inputs, want)
