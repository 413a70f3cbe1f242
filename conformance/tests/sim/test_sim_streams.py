"""Correctly ordered programs give the right values and no error, on sim as on CUDA."""

import threading

import pytest
import torch

pytestmark = pytest.mark.lanes("sim", "cuda")

VALUES = [0.0, 1.0, 2.0, 3.0]
DOUBLED = [0.0, 2.0, 4.0, 6.0]


@pytest.fixture
def gpu(device):
    module = torch.get_device_module(device)
    module.synchronize()
    yield module
    module.synchronize()


@pytest.fixture
def host():
    return torch.tensor(VALUES, pin_memory=True)


def wait_stream(gpu, waiter, producer):
    waiter.wait_stream(producer)


def wait_event(gpu, waiter, producer):
    waiter.wait_event(producer.record_event())


def event_wait(gpu, waiter, producer):
    event = gpu.Event()
    with gpu.stream(producer):
        event.record()
    with gpu.stream(waiter):
        event.wait()


def through_a_third_stream(gpu, waiter, producer):
    third = gpu.Stream()
    third.wait_stream(producer)
    waiter.wait_stream(third)


def synchronize_stream(gpu, waiter, producer):
    producer.synchronize()


def synchronize_event(gpu, waiter, producer):
    producer.record_event().synchronize()


def synchronize_device(gpu, waiter, producer):
    gpu.synchronize()


def synchronize_accelerator(gpu, waiter, producer):
    torch.accelerator.synchronize()


def poll_event(gpu, waiter, producer):
    event = producer.record_event()
    while not event.query():
        pass


def poll_stream(gpu, waiter, producer):
    while not producer.query():
        pass


HOST_WAITS = [
    synchronize_stream,
    synchronize_event,
    synchronize_device,
    synchronize_accelerator,
    poll_event,
    poll_stream,
]
WAITS = [wait_stream, wait_event, event_wait, through_a_third_stream, *HOST_WAITS]


@pytest.mark.parametrize("wait", WAITS)
def test_read_after_upload(gpu, device, host, wait):
    side = gpu.Stream()
    with gpu.stream(side):
        x = host.to(device, non_blocking=True)
    wait(gpu, gpu.current_stream(), side)
    assert (x * 2).tolist() == DOUBLED


@pytest.mark.parametrize("wait", WAITS)
def test_overwrite_after_read(gpu, device, host, wait):
    x, side = host.to(device), gpu.Stream()
    y = x * 2
    wait(gpu, side, gpu.current_stream())
    with gpu.stream(side):
        x.zero_()
    assert y.tolist() == DOUBLED


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_host_read_after_download(gpu, device, host, wait):
    result = (host.to(device) * 2).to("cpu", non_blocking=True)
    wait(gpu, None, gpu.current_stream())
    assert result.is_pinned()
    assert result.tolist() == result.numpy().tolist() == DOUBLED


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_host_write_after_upload(gpu, device, host, wait):
    x = host.to(device, non_blocking=True)
    wait(gpu, None, gpu.current_stream())
    host.zero_()
    assert x.tolist() == VALUES


@pytest.mark.parametrize(
    "blocking",
    [
        "x[0].item()",
        "bool(x[0])",
        "x.cpu()",
        "x.tolist()",
        "x.nonzero()",
        "x[x > 0]",
        "x[torch.tensor([0, 1])]",
        "x.clone().index_put_((x > 0,), x[1:])",
        "x.repeat_interleave(x.long())",
        "x.histc(2)",
        "torch.equal(x, x)",
        "torch.ones(2).to(x.device)",
    ],
)
def test_blocking_op_finishes_its_stream(gpu, device, host, blocking):
    x = host.to(device)
    result = x.to("cpu", non_blocking=True)
    eval(blocking, {"x": x, "torch": torch})
    assert result.tolist() == VALUES


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex128])
def test_download_into_a_strided_target_leaves_the_gaps(gpu, device, dtype):
    target = torch.zeros(2, 4, dtype=dtype, pin_memory=True)
    target[:, ::2].copy_(torch.ones(2, 2, device=device), non_blocking=True)
    gpu.synchronize()
    assert target.tolist() == [[1, 0, 1, 0]] * 2


def test_upload_sees_an_earlier_download_of_its_stream(gpu, device, host):
    host.copy_(host.to(device) * 2, non_blocking=True)
    assert host.to(device, non_blocking=True).tolist() == DOUBLED


def test_the_last_of_two_downloads_wins(gpu, device, host):
    x = host.to(device)
    host.copy_(x + 7, non_blocking=True)
    host.copy_(x * 2, non_blocking=True)
    gpu.synchronize()
    assert host.tolist() == DOUBLED


def test_host_reads_what_an_upload_reads(gpu, device, host):
    host.to(device, non_blocking=True)
    assert (host * 2).tolist() == DOUBLED


def test_host_uses_the_half_that_is_not_in_flight(gpu, device, host):
    host[:2].copy_(torch.zeros(2, device=device), non_blocking=True)
    host[2:] *= 2
    gpu.synchronize()
    assert host.tolist() == [0, 0, 4, 6]


def test_streams_read_together(gpu, device, host):
    x, results = host.to(device), []
    for side in (gpu.Stream(), gpu.Stream()):
        with gpu.stream(side):
            results.append(x * 2)
    gpu.synchronize()
    assert [result.tolist() for result in results] == [DOUBLED] * 2


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(slice(0, 2), slice(2, 4), [1, 1, 2, 2]), (slice(0, 4, 2), slice(1, 4, 2), [1, 2, 1, 2])],
)
def test_streams_write_apart_in_one_storage(gpu, device, host, first, second, expected):
    x = host.to(device)
    with gpu.stream(gpu.Stream()):
        x[first].fill_(1)
    x[second].fill_(2)
    gpu.synchronize()
    assert x.tolist() == expected


def test_views_and_metadata_need_no_wait(gpu, device, host):
    with gpu.stream(gpu.Stream()):
        x = host.to(device, non_blocking=True)
    view = x.view(2, 2).t().detach()[0]
    assert torch.empty_like(x).shape == (4,)
    gpu.synchronize()
    assert view.tolist() == [0, 2]


@pytest.mark.parametrize("protection", ["record_stream", "wait"])
def test_free_while_another_stream_reads(gpu, device, host, protection):
    x, side = host.to(device), gpu.Stream()
    with gpu.stream(side):
        y = x * 2
    if protection == "record_stream":
        x[1:].record_stream(side)
    else:
        gpu.current_stream().wait_stream(side)
    del x
    torch.zeros(4, device=device)
    side.synchronize()
    assert y.tolist() == DOUBLED


def test_double_buffered_prefetch(gpu, device):
    weights = [torch.full((4,), float(n), pin_memory=True) for n in range(6)]
    buffers = torch.zeros(2, 4, device=device)
    total = torch.zeros(4, device=device)
    main, side = gpu.current_stream(), gpu.Stream()
    consumed = [main.record_event(), main.record_event()]
    for step, weight in enumerate(weights):
        slot = step % 2
        side.wait_event(consumed[slot])
        with gpu.stream(side):
            buffers[slot].copy_(weight, non_blocking=True)
        main.wait_stream(side)
        total += buffers[slot]
        consumed[slot].record()
    assert total.tolist() == [15] * 4


def test_backward_runs_each_op_on_the_stream_of_its_forward(gpu, device, host):
    x, side, seen = host.to(device).requires_grad_(), gpu.Stream(), []
    with gpu.stream(side):
        inner = x * x
    gpu.current_stream().wait_stream(side)
    outer = inner * 1
    for tensor in (inner, outer):
        tensor.grad_fn.register_hook(lambda *_: seen.append(gpu.current_stream()))
    outer.sum().backward()
    assert seen == [gpu.default_stream(), side]
    assert x.grad.tolist() == DOUBLED


def test_hook_of_a_side_stream_node_is_ordered_after_its_gradient(gpu, device, host):
    x, side, copier = host.to(device).requires_grad_(), gpu.Stream(), gpu.Stream()

    def offload(gradient):
        copier.wait_stream(gpu.current_stream())
        with gpu.stream(copier):
            host.copy_(gradient, non_blocking=True)
        gradient.record_stream(copier)

    with gpu.stream(side):
        inner = x * 1
    gpu.current_stream().wait_stream(side)
    inner.register_hook(offload)
    (inner * inner).sum().backward()
    copier.synchronize()
    assert host.tolist() == DOUBLED


def test_autograd_protects_the_gradients_that_it_passes_between_streams(gpu, device, host):
    x, side = host.to(device).requires_grad_(), gpu.Stream()
    square = x * x
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        outer = square * 1
    gpu.current_stream().wait_stream(side)
    outer.sum().backward()
    with gpu.stream(side):
        torch.zeros(4, device=device)
    assert x.grad.tolist() == DOUBLED


def test_device_generic_streams_and_events(gpu, device, host):
    side, uploaded, downloaded = torch.Stream(device), torch.Event(device), torch.Event()
    with side:
        x = host.to(device, non_blocking=True)
        uploaded.record()
    torch.accelerator.current_stream().wait_event(uploaded)
    result = (x * 2).to("cpu", non_blocking=True)
    downloaded.record()
    downloaded.synchronize()
    assert result.tolist() == DOUBLED
    assert isinstance(side, torch.Stream) and torch.Stream("cpu").device.type == "cpu"


def test_training_on_a_side_stream(gpu, device, host):
    with gpu.stream(gpu.Stream()):
        x = host.to(device).requires_grad_()
        (x * x).sum().backward()
        assert x.grad.tolist() == DOUBLED


def test_gradient_offloaded_from_a_hook(gpu, device, host):
    x, side = host.to(device).requires_grad_(), gpu.Stream()

    def offload(parameter):
        side.wait_stream(gpu.current_stream())
        with gpu.stream(side):
            host.copy_(parameter.grad, non_blocking=True)
        parameter.grad.record_stream(side)
        parameter.grad = None

    x.register_post_accumulate_grad_hook(offload)
    (x * x).sum().backward()
    side.synchronize()
    assert host.tolist() == DOUBLED


def test_current_stream_nests_and_survives_an_error(gpu):
    outer, inner = gpu.Stream(), gpu.Stream()
    with gpu.stream(outer):
        with pytest.raises(KeyError), inner, gpu.stream(None):
            assert gpu.current_stream() == inner
            # A torch.cuda.Stream never equals the torch.Stream that names the same queue.
            assert torch.accelerator.current_stream().stream_id == inner.stream_id
            raise KeyError
        assert gpu.current_stream() == outer != inner
    assert gpu.current_stream() == gpu.default_stream()


def test_each_thread_has_its_own_current_stream(gpu):
    seen, side = [], gpu.Stream()

    def work():
        seen.append(gpu.current_stream())
        gpu.set_stream(gpu.Stream())

    with gpu.stream(side):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert gpu.current_stream() == side
    assert seen == [gpu.default_stream()]


def test_an_event_never_recorded_is_complete(gpu):
    event = gpu.Event()
    gpu.current_stream().wait_event(event)
    event.synchronize()
    assert event.query()


def test_elapsed_time(gpu):
    start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
    start.record()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        gpu.Event().elapsed_time(end)
