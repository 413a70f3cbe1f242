"""The modelled clock, on schedules whose answer is known."""

import itertools
import json

import pytest
import torch
from pytest import approx

from tensorlaws.sim import _costs
from tensorlaws.sim._clock import measure

pytestmark = pytest.mark.lanes("sim")

ELEMENTS = 8000
UNIT = 4 * ELEMENTS / _costs.LINK_BYTES_PER_SECOND  # the time of one copy below


def compute(units=1):
    torch.sim._sleep(round(units * UNIT * _costs.CYCLES_PER_SECOND))


def upload(non_blocking=True, pinned=True):
    torch.empty(ELEMENTS, pin_memory=pinned).to("sim", non_blocking=non_blocking)


def download():
    torch.empty(ELEMENTS, device="sim").to("cpu", non_blocking=True)


def on_new_stream(work, *args, **kwargs):
    with torch.sim.Stream() as stream:
        work(*args, **kwargs)
    return stream


def units_taken(*steps):
    with measure() as schedule:
        for step in steps:
            step()
    return approx(schedule.seconds / UNIT)


def test_one_stream_does_one_thing_at_a_time():
    assert units_taken(upload, compute, download) == 3


def test_the_two_directions_and_compute_overlap_on_three_streams():
    assert units_taken(lambda: on_new_stream(upload), lambda: on_new_stream(download), compute) == 1


@pytest.mark.parametrize("work", [upload, download, compute])
def test_streams_take_turns_on_one_resource(work):
    assert units_taken(lambda: on_new_stream(work), work) == 2


def test_work_that_is_ready_passes_work_that_still_waits():
    def late_upload():
        compute(2)
        upload()

    assert units_taken(late_upload, lambda: on_new_stream(upload)) == 3


@pytest.mark.parametrize(
    ("options", "ratio"),
    [({}, 9 / 8), ({"non_blocking": False}, 2), ({"pinned": False}, 9 / 8)],
    ids=["prefetched", "blocking", "pageable"],
)
def test_eight_layers(options, ratio):
    """A pageable copy on its own stream blocks the host, but the last kernel is queued by then."""
    main = torch.sim.current_stream()
    copier = torch.sim.Stream() if options.get("non_blocking", True) else main
    with measure() as schedule:
        for _ in range(8):
            with copier:
                upload(**options)
            main.wait_stream(copier)
            compute()
    assert schedule.ratio == approx(ratio)
    assert [schedule.busy(r) / UNIT for r in ("compute", "upload", "download")] == approx([8, 8, 0])


@pytest.mark.parametrize(
    ("source", "units"),
    [
        ("torch.empty(N, pin_memory=True)", 1),
        ("torch.empty(N // 2, 2, pin_memory=True).t()", 1),
        ("torch.empty(N)", 2),
        ("torch.empty(2 * N, pin_memory=True)[::2]", 2),
    ],
)
def test_a_copy_through_pageable_memory_blocks_the_host(source, units):
    host = eval(source, {"torch": torch, "N": ELEMENTS})
    assert units_taken(lambda: on_new_stream(host.to, "sim", non_blocking=True), compute) == units


@pytest.mark.parametrize(
    ("wait", "units"),
    [
        (lambda event: None, 2),
        (lambda event: event.query(), 2),
        (lambda event: event.wait(), 3),
        (lambda event: event.synchronize(), 3),
        (lambda event: (event.query(), event.query()), 3),
        (lambda event: torch.sim.synchronize(), 4),
    ],
)
def test_a_wait_covers_what_came_before_its_event(wait, units):
    def copies():
        copier = on_new_stream(upload)
        event = copier.record_event()
        with copier:
            upload()
        wait(event)

    assert units_taken(copies, lambda: compute(2)) == units


def test_waits_pass_through_a_stream_that_does_nothing():
    def relay():
        middle = torch.sim.Stream()
        middle.wait_stream(on_new_stream(upload))
        torch.sim.current_stream().wait_stream(middle)

    assert units_taken(relay, compute) == 2


def test_reading_a_value_blocks_the_host(device):
    x = torch.ones((), device=device)
    with measure() as schedule:
        compute(3)
        x.item()
        on_new_stream(upload)
    blocked = [(s.name, s.end / UNIT) for s in schedule.spans if s.resource == "host"]
    assert blocked == [("_local_scalar_dense", approx(3, 1e-4)), ("synchronize", approx(4, 1e-4))]


def test_work_from_before_the_block_is_not_counted():
    compute(5)
    event = torch.sim.current_stream().record_event()
    assert units_taken(event.wait, upload) == 1


@pytest.mark.parametrize(
    ("call", "flops", "nbytes"),
    [
        ("x @ x", 2 * 128**3, 3 * 65536),
        ("x + 1", 0, 2 * 65536),
        ("x + x[0].expand(128, 128)", 0, 2 * 65536 + 512),
        ("x.t()[1:]", 0, 0),
        ("torch.nn.functional.embedding(rows, x)", 0, 16 + 2 * 1024),
    ],
)
def test_a_kernel_takes_the_longer_of_its_flops_and_its_bytes(device, call, flops, nbytes):
    names = {"x": torch.ones(128, 128, device=device), "rows": torch.arange(2, device=device)}
    with measure() as schedule:
        eval(call, {"torch": torch, **names})
    kernels = [span for span in schedule.spans if span.resource == "compute"]
    assert (sum(k.flops for k in kernels), sum(k.nbytes for k in kernels)) == (flops, nbytes)
    assert schedule.seconds == approx(max(flops / 19.5e12, nbytes / 1555e9), abs=0)


@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m.self_attn(x, x, x)])
def test_a_fused_transformer_layer_has_the_flops_of_its_parts(device, call):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 32, dropout=0, batch_first=True, device=device)
    x, kernels = torch.ones(3, 5, 8, device=device), []
    for training in (True, False):
        with measure() as schedule, torch.no_grad():
            call(layer.train(training), x)
        kernels.append([span.flops for span in schedule.spans if span.flops])
    assert len(kernels[0]) > 1
    assert kernels[1] == [sum(kernels[0])]


def test_backward_on_a_side_stream_is_counted_in_order(device):
    x = torch.ones(32, 32, device=device, requires_grad=True)
    with measure() as schedule:
        with torch.sim.Stream() as side:
            side.wait_stream(torch.sim.default_stream())
            y = x @ x
        torch.sim.current_stream().wait_stream(side)
        y.sum().backward()
        download()
    assert sum(span.flops for span in schedule.spans) == 3 * 2 * 32**3
    assert schedule.seconds == approx(schedule.busy("compute") + UNIT, abs=0)


def test_an_empty_block_has_no_ratio():
    with measure() as schedule:
        torch.ones(4).sum()
    with pytest.raises(ValueError, match="nothing ran on the device"):
        _ = schedule.ratio


def test_the_trace_has_a_named_track_for_each_resource_with_slices_in_a_row(device):
    with measure() as schedule:
        on_new_stream(upload)
        for size in range(1, 3000, 100):
            torch.ones(size, device=device)
    events = json.loads(json.dumps(schedule.trace(), allow_nan=False))["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    slices = {
        name: [(e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == track]
        for name, track in tracks.items()
    }
    assert "modelled" in events[0]["args"]["name"]
    assert slices["upload"] == slices["host, blocked"] == [(0, 1)]  # microseconds
    assert len(slices["compute"]) == 30
    for (start, length), (following, _) in itertools.pairwise(slices["compute"]):
        assert round(start * 1000) + round(length * 1000) == round(following * 1000)
