"""An access that no wait orders raises RaceError, which names both ops."""

import contextlib
import random
import threading

import numpy as np
import pytest
import torch

from tensorlaws.sim import RaceError

pytestmark = pytest.mark.lanes("sim")

UPLOAD = r"copy_ \(host to device\)"
DOWNLOAD = r"copy_ \(device to host\)"


@pytest.fixture(autouse=True)
def settled():
    torch.sim.synchronize()
    yield
    torch.sim.synchronize()


@pytest.fixture
def side():
    return torch.sim.Stream()


@pytest.fixture
def x(device):
    return torch.arange(4.0).to(device)


def race(later, earlier):
    return pytest.raises(RaceError, match=rf"^{later} on .* that {earlier} on ")


def test_read_before_upload(x, side):
    with side:
        x.copy_(torch.ones(4), non_blocking=True)
    with pytest.raises(RaceError) as caught:
        x.sin()
    assert str(caught.value) == (
        "sin on the default stream reads a tensor of shape (4,) that copy_ (host to device) on "
        f"stream {side.stream_id} may still be writing. Order them with wait_stream() or "
        "wait_event()."
    )


def test_overwrite_while_being_read_changes_nothing(x, side):
    x.sin()
    with side, race(UPLOAD, "sin"):
        x.copy_(torch.ones(4), non_blocking=True)
    assert x.tolist() == [0, 1, 2, 3]


def test_device_generic_streams_race_too(x):
    x.sin_()
    with torch.Stream(), race("cos", "sin_"):
        x.cos()


def test_two_writes(x, side):
    x.sin_()
    with side, race("cos_", "sin_"):
        x.cos_()


def test_download_before_compute(x, side):
    y = x.sin()
    with side, race(DOWNLOAD, "sin"):
        y.cpu()


def test_out_argument_and_list_operand(x, side):
    torch.sin(x.clone(), out=x)
    with side, race("cat", "sin"):
        torch.cat([x, x])


def test_views_of_other_dtypes_that_share_one_byte(x, side):
    x[1:2].sin_()
    with side:
        x.view(torch.uint8)[8:].zero_()
        with race("zero_", "sin_"):
            x.view(torch.uint8)[7:8].zero_()


def test_a_wait_covers_only_what_was_queued_before_it(x, side):
    side.wait_stream(torch.sim.current_stream())
    x.sin_()
    with side, race("cos", "sin_"):
        x.cos()


def test_a_wait_in_the_wrong_direction(x, side):
    x.sin_()
    torch.sim.current_stream().wait_stream(side)
    with side, race("cos", "sin_"):
        x.cos()


def test_an_event_recorded_after_the_wait(x, side):
    event = torch.sim.Event()
    side.wait_event(event)
    x.sin_()
    event.record()
    with side, race("cos", "sin_"):
        x.cos()


def test_a_query_that_said_no(x, side):
    x.sin_()
    assert not torch.sim.current_stream().record_event().query()
    with side, race("cos", "sin_"):
        x.cos()


@pytest.mark.parametrize(
    "call",
    [
        "x[:2].repeat_interleave(ones, output_size=2)",
        "x.histc(2, 0, 3)",
        "x.histc(2, max=3)",
        "x[ones]",
        "x.clone().__setitem__(x > 0, 0)",
    ],
)
def test_ops_that_know_their_size_do_not_make_the_host_wait(x, call):
    ones = torch.ones(2, dtype=torch.int64, device=x.device)
    host = x.to("cpu", non_blocking=True)
    eval(call, {"x": x, "ones": ones})
    with race("sum", DOWNLOAD):
        host.sum()


def test_record_stream_orders_nothing(x, side):
    x.sin_().record_stream(side)
    with side, race("cos", "sin_"):
        x.cos()


@pytest.mark.parametrize("free", ["del", "resize_"])
def test_reuse_while_being_read(device, side, free):
    x = torch.ones(4).to(device)
    with side:
        x.sin()
    if free == "del":
        del x
        with pytest.raises(RaceError, match=r"^zero_ on .* that sin on .*record_stream"):
            torch.zeros(4, device=device)
    else:
        x.untyped_storage().resize_(0)
        x.untyped_storage().resize_(16)
        with race("zero_", "sin"):
            x.zero_()
    assert torch.zeros(4, device=device).tolist() == [0] * 4


def test_side_stream_writes_a_fresh_tensor_without_waiting(x, side):
    x.sin()  # its result is freed, and the next allocation may be that memory
    fresh = torch.empty_like(x)
    with side, race(UPLOAD, "sin"):
        fresh.copy_(torch.ones(4), non_blocking=True)


@pytest.mark.parametrize(
    ("read", "op"),
    [
        ("host + 1", "add"),
        ("host.sum()", "sum"),
        ("host[0].item()", "_local_scalar_dense"),
        ("host.tolist()", "tolist or numpy"),
        ("host.numpy()", "tolist or numpy"),
        ("host.clone()", "copy_"),
        ("host.double()", "copy_"),
        ("host.zero_()", "zero_"),
        ("torch.cat([host, host])", "cat"),
        ("x * host[0]", "mul"),
    ],
)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_host_access_before_download(x, read, op, grad_mode):
    with grad_mode():
        host = x.to("cpu", non_blocking=True)
        with race(op, DOWNLOAD):
            eval(read, {"host": host, "x": x, "torch": torch})


def test_numpy_sees_nan_before_download(x):
    host = torch.zeros(4)
    array = host.numpy()
    host.copy_(x, non_blocking=True)
    assert np.isnan(array).all()
    torch.sim.synchronize()
    assert array.tolist() == [0, 1, 2, 3]


def test_host_overwrites_the_source_of_an_upload(device):
    host = torch.ones(4)
    host.to(device, non_blocking=True)
    with race("zero_", UPLOAD):
        host.zero_()


def test_a_stream_wait_does_not_make_the_host_wait(x, side):
    with side:
        host = x.to("cpu", non_blocking=True)
    torch.sim.current_stream().wait_stream(side)
    with race("sum", DOWNLOAD):
        host.sum()


def test_upload_before_another_streams_download(x, side):
    host = x.to("cpu", non_blocking=True)
    with side, race(UPLOAD, DOWNLOAD):
        host.to(x.device, non_blocking=True)


def test_host_access_from_another_thread(x):
    host, errors = x.to("cpu", non_blocking=True), []

    def read():
        with race("sum", DOWNLOAD) as caught:
            host.sum()
        errors.append(caught.value)

    thread = threading.Thread(target=read)
    thread.start()
    thread.join()
    assert len(errors) == 1


def test_race_in_backward_reaches_the_caller(x, side):
    weight = torch.ones(4, device=x.device, requires_grad=True)
    loss = (weight * x).sum()
    torch.sim.synchronize()
    with side:
        x.data.copy_(torch.ones(4), non_blocking=True)
    with race("mul", UPLOAD):
        loss.backward()


def test_old_accesses_are_not_forgotten(device, side):
    x = torch.zeros(1000).to(device)
    for element in x:
        element.sin_()
    with side, race("cos", "sin_"):
        x[0].cos()


def part_of_a_line(rng):
    part = slice(rng.randrange(8), 8, rng.randrange(1, 8))
    return lambda x: x[part]


def part_of_a_matrix(rng):
    """Small, and of many kinds, so that a storage gathers enough of them to be indexed."""
    width, start = rng.choice([8, 8, 16]), rng.choice([0, 0, 3])
    row, column = rng.randrange(7), rng.randrange(width)
    rows = slice(row, row + rng.choice([1, 2, 8]))
    columns = slice(column, column + rng.choice([1, 1, 3]), rng.choice([1, 2]))
    return lambda x: x[start : start + 112].view(-1, width)[rows, columns]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("draw_part", "steps"), [(part_of_a_line, 80), (part_of_a_matrix, 300)])
def test_random_programs_race_exactly_when_no_path_orders_them(device, seed, draw_part, steps):
    """The oracle keeps the whole set of earlier ops of each stream, and shares no code with sim."""
    rng = random.Random(seed)
    x = torch.zeros(128).to(device)
    streams = [torch.sim.default_stream(), torch.sim.Stream(), torch.sim.Stream()]
    results = [torch.zeros(()).to(device) for _ in streams]
    before = [set() for _ in streams]
    events, accesses = [], []
    for _ in range(steps):
        index = rng.randrange(len(streams))
        stream = streams[index]
        kinds = ["read", "write", "record", "wait", "finish"]
        [step] = rng.choices(kinds, [steps / 40, steps / 80, 2, 2, 80 / steps])
        if step == "record" or not events:
            events.append((stream.record_event(), set(before[index])))
        elif step == "wait":
            event, covered = rng.choice(events[-3:])
            stream.wait_event(event)
            before[index] |= covered
        elif step == "finish":
            event, covered = rng.choice(events)
            event.synchronize()
            before = [known | covered for known in before]
        else:
            part = draw_part(rng)
            cells, writes = set(part(torch.arange(128)).flatten().tolist()), step == "write"
            races = any(
                number not in before[index] and (writes or wrote) and cells & touched
                for number, (touched, wrote) in enumerate(accesses)
            )
            with stream, pytest.raises(RaceError) if races else contextlib.nullcontext():
                part(x).zero_() if writes else torch.sum(part(x), (), out=results[index])
            if not races:
                before[index].add(len(accesses))
                accesses.append((cells, writes))
