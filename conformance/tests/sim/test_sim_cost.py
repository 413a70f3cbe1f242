"""sim's own work grows in step with the number of ops. It is counted in lines of Python run."""

import sys

import pytest
import torch

pytestmark = pytest.mark.lanes("sim")


def two_streams_write_elements(x, count):
    streams = torch.sim.Stream(), torch.sim.Stream()
    for number in range(count):
        with streams[number % 2]:
            x[0, number].fill_(1)


def two_streams_write_columns(x, count):
    streams = torch.sim.Stream(), torch.sim.Stream()
    for number in range(count):
        with streams[number % 2]:
            x[:, number].fill_(1)


def a_stream_for_each_element(x, count):
    for number in range(count):
        with torch.sim.Stream():
            x[0, number].copy_(x[1, 0])


def a_stream_for_each_step(x, count):
    main = torch.sim.current_stream()
    for number in range(count):
        side, step = torch.sim.Stream(), x.sum()
        side.wait_stream(main)
        with side:
            x[0, number].add_(step)
        main.wait_stream(side)


def copies_in_flight(x, count):
    host, events = torch.zeros(2, count, pin_memory=True), []
    for number in range(count):
        x[0, number].copy_(host[0, number], non_blocking=True)
        host[1, number].copy_(x[0, number], non_blocking=True)
        events.append(torch.sim.current_stream().record_event())
    for event in events:
        event.synchronize()


def lines_run(program, count):
    x, lines = torch.zeros(2, count).to("sim"), 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    torch.sim.synchronize()
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        program(x, count)
        torch.sim.synchronize()
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize(
    "program",
    [
        two_streams_write_elements,
        two_streams_write_columns,
        a_stream_for_each_element,
        a_stream_for_each_step,
        copies_in_flight,
    ],
)
def test_four_times_the_ops_cost_four_times_as_much(program):
    lines_run(program, 2)
    assert lines_run(program, 400) < 4.4 * lines_run(program, 100)
