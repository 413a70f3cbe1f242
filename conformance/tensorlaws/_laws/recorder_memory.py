"""Laws on the memory that a recorder uses, and on what it does when there is none."""

import gc
import itertools
import weakref
from collections.abc import Iterator

from tensorlaws._allocation import allocated, out_of_memory, own_garbage
from tensorlaws._core.findings import Crash, Refused, Unfit
from tensorlaws._lanes import ACCELERATORS, WITH_DATA
from tensorlaws._law import Cases, Trial, law
from tensorlaws._recorder import cases
from tensorlaws._recorder.cases import BIG
from tensorlaws._recorder.memory import SLACK, held_bytes, reachable, reads_of, spanned_bytes
from tensorlaws._recorder.notes import FORM, STRIDES, difference, notes, tensors
from tensorlaws._recorder.recording import Inputs, Recording
from tensorlaws._subjects.recorder import RecorderSubject

RecorderTrial = Trial[RecorderSubject]
_MEDIUM = "torch.zeros(100_000, device=device)"


def _spans(trial: RecorderTrial) -> Iterator[Cases]:
    sources = {
        "slice": [f"{BIG}[:2]", f"{BIG}[-2:]", f"{BIG}[5:5]"],
        "expanded": [
            "torch.zeros(1, device=device).expand(2_000_000)",
            f"{_MEDIUM}.unfold(0, 8, 1)",
        ],
        "shared": [f"x = {_MEDIUM}\n(x, x)", f"x = {_MEDIUM}\n(x[1:], x[:-1], x.view(100, -1))"],
    }
    return (Cases(op, cases.of(listed, ["all"])) for op, listed in sources.items())


@law("recorder.keeps_span", RecorderSubject, _spans, lanes=WITH_DATA)
def keeps_span(trial: RecorderTrial, case: Inputs) -> None:
    """A recording holds at most the bytes that the views span, before and after a replay."""
    recording = Recording(trial, case)
    span, empty = spanned_bytes(tensors(recording.inputs)), held_bytes(recording.recorder)
    for then, call in (("", recording.put), (", then get()", recording.get)):
        call()
        if (held := held_bytes(recording.recorder) - empty) > span + SLACK:
            own = any(_holds(recording, t.untyped_storage()) for t in tensors(recording.inputs))
            cause = "the recording refers to the inputs" if own else "more than the span is kept"
            problem = f"{then}: the recorder holds {held:,} bytes; the views span {span:,}"
            raise recording.wrong(problem, cause)


def _holds(recording: Recording, storage: object) -> bool:
    return any(value is storage for value in reachable(recording.recorder))


def _without_values(trial: RecorderTrial) -> Iterator[Cases]:
    sources = (_MEDIUM, f"{_MEDIUM}.view(100, -1).t()[1:]", f"{_MEDIUM}.requires_grad_()")
    yield Cases("none", cases.of([*sources, f"{_MEDIUM}.long()"], ["none"]))
    yield Cases("integers", cases.of([*sources, f"({cases.X}, {_MEDIUM})"], ["integers"]))


@law("recorder.copies_nothing", RecorderSubject, _without_values, lanes=WITH_DATA)
def copies_nothing(trial: RecorderTrial, case: Inputs) -> None:
    """Recording a tensor without its values neither copies nor holds any data."""
    recording = Recording(trial, case)
    empty = held_bytes(recording.recorder)
    not_kept = [
        t for t in tensors(recording.inputs) if case.keep == "none" or t.is_floating_point()
    ]
    with reads_of(not_kept) as ops:
        recording.put()
    if ops:
        raise recording.wrong(f": {ops[0]} read the data; nothing should", "data is copied")
    if (held := held_bytes(recording.recorder) - empty) > SLACK:
        problem = f": the recorder holds {held:,} bytes; it should hold no data"
        raise recording.wrong(problem, "data is held")


def _owners(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases("tensors", cases.of([_MEDIUM, f"{_MEDIUM}.long()[:2]"]))
    yield Cases("graph", cases.of([f"x = {_MEDIUM}.requires_grad_()\n(x, x.exp())"]))


@law("recorder.releases_inputs", RecorderSubject, _owners, lanes=WITH_DATA)
def releases_inputs(trial: RecorderTrial, case: Inputs) -> None:
    """A recording keeps neither the caller's tensors nor their autograd graph alive."""
    with own_garbage():
        recording = Recording(trial, case)
        storages = [weakref.ref(t.untyped_storage()) for t in tensors(recording.inputs)]
        recording.put()
        del recording.inputs
        gc.collect()
    if alive := sum(storage.nbytes() for ref in storages if (storage := ref()) is not None):
        problem = f", then dropping the inputs: {alive:,} of their bytes are alive; none should be"
        raise recording.wrong(problem, "the recording refers to the inputs")


def _one_tensor(trial: RecorderTrial) -> Iterator[Cases]:
    yield Cases(None, cases.of([f"{_MEDIUM}.long()", _MEDIUM]))


@law("recorder.releases_recording", RecorderSubject, _one_tensor, lanes=WITH_DATA)
def releases_recording(trial: RecorderTrial, case: Inputs) -> None:
    """`clear`, or another `put`, releases the memory of the earlier recording."""
    recording = Recording(trial, case)
    recorder = recording.recorder
    empty = held_bytes(recorder)
    for then, forget in (("clear()", recorder.clear), ("put(())", lambda: recorder.put(()))):
        recording.put()
        recording.get()
        forget()
        if (held := held_bytes(recorder) - empty) > SLACK:
            problem = f", then {then}: the recorder holds {held:,} bytes; it should hold no data"
            raise recording.wrong(problem, "an old recording is kept")


@law("recorder.host_memory", RecorderSubject, _one_tensor, lanes=ACCELERATORS)
def host_memory(trial: RecorderTrial, case: Inputs) -> None:
    """A recording takes no memory on the device."""
    with own_garbage():
        before = allocated(trial.device)
        recording = Recording(trial, case)
        recording.put()
        recording.get()
        del recording.inputs
        if (held := allocated(trial.device) - before) > 0:
            problem = f", then dropping the inputs: {held:,} bytes of {trial.device} are in use"
            raise recording.wrong(f"{problem}; none should be", "the recording is on the device")


def _copied(trial: RecorderTrial) -> Iterator[Cases]:
    sources = (cases.X, f"({cases.X}, {cases.VIEWS[1]})")
    yield Cases(None, cases.of(sources, ["all", "none"]))


@law("recorder.failed_get", RecorderSubject, _copied, lanes=WITH_DATA)
def failed_get(trial: RecorderTrial, case: Inputs) -> None:
    """A `get` that runs out of memory raises the error, and the next one is right."""
    recording = Recording(trial, case)
    recording.put()
    right = notes(recording.get())
    for after in itertools.count():
        with out_of_memory(after) as failed:
            try:
                got, root = recording.get(), "get()"
            except (Crash, Refused):
                got, root = None, "the next get()"
        if not failed:
            break
        if root != "get()":
            got = recording.get()
        if found := difference(notes(got), right, (*FORM, *STRIDES, "device", "values")):
            problem = f", then get() while {failed[0]} runs out of memory: {found.tell(root)}"
            silent = root == "get()"
            raise recording.wrong(
                problem + (", or raise the error" if silent else ""),
                "a failed copy is hidden" if silent else "a failed get loses the recording",
            )
    if after == 0:
        raise Unfit("get() allocates nothing")


@law("recorder.failed_put", RecorderSubject, _copied, lanes=WITH_DATA)
def failed_put(trial: RecorderTrial, case: Inputs) -> None:
    """A `put` that runs out of memory raises the error, and keeps the earlier recording."""
    recording = Recording(trial, case)
    recording.put()
    new = notes(recording.get())
    for after in itertools.count():
        recording.recorder.put("earlier")
        with out_of_memory(after) as failed:
            try:
                recording.put()
                right, cause = new, "a failed copy is hidden"
            except (Crash, Refused):
                right, cause = notes("earlier"), "a failed put loses the recording"
        if not failed:
            break
        then = f" after put('earlier'), while {failed[0]} runs out of memory"
        if not recording.recorder.has_data():
            raise recording.wrong(f"{then}: has_data() is False; it should be True", cause)
        if found := difference(notes(recording.get()), right, (*FORM, *STRIDES, "values")):
            raise recording.wrong(f"{then}: {found.tell('get()')}", cause)
    if after == 0:
        raise Unfit("put() allocates nothing")
