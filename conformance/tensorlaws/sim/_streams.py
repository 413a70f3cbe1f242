"""Streams, events, and which stream is current."""

import bisect
import itertools
import threading
import time
import weakref
from typing import Any, NamedTuple

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim import _in_flight, _poison, _recording
from tensorlaws.sim._costs import Cost
from tensorlaws.sim._ordering import Access, Moment, Timeline, everything, finish, lock

_ids = itertools.count()
_timelines: "weakref.WeakValueDictionary[int, Timeline]" = weakref.WeakValueDictionary()


def check_device(device: Any) -> None:
    """Accept any spelling of the one sim device."""
    if device is None:
        return
    if not isinstance(device, int):
        device = torch.device(device)
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index or 0
    if device > 0:
        raise RuntimeError(f"invalid device ordinal {device}: sim has one device, sim:0")


def block_host(why: str, moment: Moment | None) -> None:
    """The host waits for a moment, or without one, for all streams."""
    _poison.check()
    with lock:
        for recording in _recording.active:
            recording.host_waits(why, moment)
        finish(everything() if moment is None else moment.batches)
        _in_flight.land_finished()


def charge(access: Access, cost: Cost) -> None:
    """Tell the modelled clock what a launched op costs."""
    for recording in _recording.active:
        recording.charge(access, cost)


def _wait(timeline: Timeline, moment: Moment) -> None:
    timeline.wait(moment)
    for recording in _recording.active:
        recording.stream_waits(timeline, moment)


class _Progress:
    """Answers ``query()``. Work is unfinished when first asked about and finished the next time.

    So both branches of the caller's code run, and a polling loop ends.
    """

    def __init__(self) -> None:
        self._asked = Moment()

    def query(self, moment: Moment) -> bool:
        block_host("query", self._asked)
        self._asked = moment
        return moment.batches.are_finished()


class Event:
    """A point in a stream's queue, like ``torch.cuda.Event``."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("sim events cannot be shared between processes")
        self._timed = enable_timing
        self._time: float | None = None
        self._moment = Moment()
        self._progress = _Progress()

    @private.hide_from_compiler
    def record(self, stream: "Stream | None" = None) -> None:
        self._moment = (timeline_of(stream) if stream else current_timeline()).now()
        self._time = time.perf_counter()

    @private.hide_from_compiler
    def wait(self, stream: "Stream | None" = None) -> None:
        _wait(timeline_of(stream) if stream else current_timeline(), self._moment)

    @private.hide_from_compiler
    def query(self) -> bool:
        return self._progress.query(self._moment)

    @private.hide_from_compiler
    def synchronize(self) -> None:
        block_host("Event.synchronize", self._moment)

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds of host time between the two records."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


class Stream(torch.Stream):
    """A queue of work, like ``torch.cuda.Stream``. None waits for another unless told to."""

    _timeline: Timeline
    _progress: _Progress
    _entered: threading.local
    priority: int

    def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
        check_device(device)
        number = next(_ids)
        identity = {"stream_id": number, "device_index": 0}
        self = super().__new__(cls, **identity, device_type=private.device_type_number())
        self._timeline = Timeline(f"stream {number}" if number else "the default stream")
        self._progress = _Progress()
        self._entered = threading.local()
        self.priority = priority
        _timelines[number] = self._timeline
        return self

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        _wait(self._timeline, timeline_of(stream).now())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        return self._progress.query(self._timeline.now())

    def synchronize(self) -> None:
        block_host("Stream.synchronize", self._timeline.now())

    def __enter__(self) -> "Stream":
        context = StreamContext(self)
        vars(self._entered).setdefault("contexts", []).append(context)
        context.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.contexts.pop().__exit__()

    def __repr__(self) -> str:
        return f"<torch.sim.Stream device=sim:0 stream_id={self.stream_id}>"


def timeline_of(stream: torch.Stream) -> Timeline:
    if not isinstance(stream, torch.Stream) or stream.device.type != "sim":
        raise TypeError(f"expected a sim stream, not {stream!r}")
    return _timelines[stream.stream_id]


DEFAULT = Stream()


class _Choice(NamedTuple):
    stream: Stream
    backward_id: int  # the backward pass in which it was made, or -1


_CHOICE = "tensorlaws.sim.stream"


class _ForwardLog:
    """Which stream was current when each autograd node was made, so its backward can run there."""

    LIMIT = 100_000  # changes of stream; older nodes run on the stream that calls backward

    def __init__(self) -> None:
        self.first_nodes: list[int] = []
        self.streams: list[Stream] = []

    def note(self, stream: Stream) -> None:
        # Each thread numbers its nodes from 0, so only one thread's numbers can be kept.
        if threading.current_thread() is not threading.main_thread():
            return
        node = private.next_node_number()
        if self.first_nodes and self.first_nodes[-1] == node:
            del self.first_nodes[-1], self.streams[-1]
        if stream is not (self.streams[-1] if self.streams else DEFAULT):
            self.first_nodes.append(node)
            self.streams.append(stream)
        if len(self.streams) > 2 * self.LIMIT:
            del self.first_nodes[: self.LIMIT], self.streams[: self.LIMIT]

    def stream_of(self, node: int) -> Stream:
        index = bisect.bisect_right(self.first_nodes, node)
        return self.streams[index - 1] if index else DEFAULT


_forward = _ForwardLog()
_ACCUMULATES = 2**64 - 1  # the number of every node that accumulates a leaf's gradient


def _current_and_caller() -> tuple[Stream, Stream]:
    """The current stream, and the one that called backward where that is another."""
    choice = private.get_inherited(_CHOICE)
    caller = choice.stream if choice else DEFAULT
    if _forward.streams:
        node = private.running_node_number()
        chosen_here = choice and choice.backward_id == private.backward_id()
        if node is not None and node != _ACCUMULATES and not chosen_here:
            current = _forward.stream_of(node)
            if current is not caller:
                current.wait_stream(caller)  # see launch()
            return current, caller
    return caller, caller


def current_timeline() -> Timeline:
    return _current_and_caller()[0]._timeline


def launch(op: str) -> Access:
    """Queue an op on the current stream.

    CUDA's autograd engine orders a node on another stream with its producers and consumers. Here
    the node waits for the stream that called backward, which in turn waits for the node's ops.
    """
    _poison.check()
    current, caller = _current_and_caller()
    if current is caller:
        access = current._timeline.queue(op)
    else:
        access = current._timeline.queue(op, (current._timeline, caller._timeline))
    for recording in _recording.active:
        recording.launch(access)
    if current is not caller:
        caller.wait_stream(current)
    return access


@private.hide_from_compiler
def current_stream(device: Any = None) -> Stream:
    check_device(device)
    return _current_and_caller()[0]


def default_stream(device: Any = None) -> Stream:
    check_device(device)
    return DEFAULT


def _choose(choice: _Choice | None) -> None:
    private.set_inherited(_CHOICE, choice)
    _forward.note(choice.stream if choice else DEFAULT)


@private.hide_from_compiler
def set_stream(stream: Stream | None) -> None:
    if stream is None:
        return
    if timeline_of(stream) is DEFAULT._timeline:
        stream = DEFAULT
    backward_id = private.backward_id()
    _choose(None if stream is DEFAULT and backward_id == -1 else _Choice(stream, backward_id))


class StreamContext:
    """Makes a stream current. With None it does nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._before: list[_Choice | None] = []

    @private.hide_from_compiler
    def __enter__(self) -> None:
        before = private.get_inherited(_CHOICE)
        set_stream(self.stream)
        self._before.append(before)

    @private.hide_from_compiler
    def __exit__(self, *exception: Any) -> None:
        before = self._before.pop()
        if self.stream is not None:
            _choose(before)


@private.hide_from_compiler
def synchronize(device: Any = None) -> None:
    check_device(device)
    block_host("synchronize", None)
