"""What a HookParam tells a fetcher, and the switch for fused kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorlaws_impl import BufferStore, ChunkFetcher, HookParam, fused_torch_functions, offload


@pytest.fixture(autouse=True)
def defaults():
    yield
    HookParam.release_fetcher()
    HookParam.disable_fused_kernel()
    fused_torch_functions.clear()


class Hiding:
    """A fetcher of a user's own. Between ops its parameters hold NaN, in other memory."""

    def __init__(self, *params):
        self.calls = []
        self.values = {param: param.detach().clone() for param in params}

    def trans_to_compute(self, params):
        self.calls.append(("compute", list(params)))
        return list(params)

    def fetch_chunks(self, chunks):
        self.calls.append(("fetch", chunks))
        for param in chunks:
            padded = torch.cat([torch.zeros(3), self.values[param].flatten()])
            param.data = padded[3:].view(param.shape)

    def trans_to_hold(self, params, phase):
        self.calls.append((phase, list(params)))
        for param in params:
            self.values[param] = param.detach().clone()
            param.data = torch.full_like(param, torch.nan)

    def told(self):
        calls, self.calls = self.calls, []
        return [(name, [id(param) for param in params]) for name, params in calls]


def weight():
    return torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def test_with_no_fetcher_it_is_a_plain_parameter():
    values = weight()
    param = HookParam(values)
    assert isinstance(param, nn.Parameter) and param.requires_grad
    assert param.data_ptr() == values.data_ptr()
    assert repr(param) == repr(nn.Parameter(values))
    (param @ param).sum().backward()
    assert type(param.grad) is torch.Tensor and param.grad.tolist() == [[7, 11], [9, 13]]
    param.detach().numpy()[0, 0] = 9
    assert values[0, 0] == 9


def test_results_are_plain_and_views_are_no_parameters():
    param = HookParam(weight())
    assert {type(param + 1), type(param.clone()), type(param.T @ param)} == {torch.Tensor}
    assert not any(isinstance(v, nn.Parameter) for v in (param.T, param.data, param.detach()))


def test_a_fetcher_is_told_of_each_op_in_both_phases():
    param, x = HookParam(weight()), torch.ones(1, 2, requires_grad=True)
    fetcher = Hiding(param)
    HookParam.attach_fetcher(fetcher, None)
    y = F.linear(x, param)
    assert fetcher.told() == [(name, [id(param)]) for name in ("compute", "fetch", "f")]
    y.sum().backward()
    assert fetcher.told() == [(name, [id(param)]) for name in ("compute", "fetch", "b")]
    assert (y.tolist(), x.grad.tolist()) == ([[3, 7]], [[4, 6]])
    assert (param @ param).tolist() == [[7, 10], [15, 22]]
    assert fetcher.told()[0] == ("compute", [id(param)])


def test_views_follow_data_that_a_fetcher_moves():
    param = HookParam(weight(), requires_grad=False)
    column = param[:, 1]
    HookParam.attach_fetcher(Hiding(param))
    column.mul_(10)
    assert (param.tolist(), column.tolist()) == ([[1, 20], [3, 40]], [20, 40])


def test_a_fetcher_is_released_when_an_op_raises():
    param = HookParam(weight())
    fetcher = Hiding(param)
    HookParam.attach_fetcher(fetcher)
    with pytest.raises(RuntimeError, match="size"):
        param + torch.ones(3)
    assert [name for name, _ in fetcher.told()] == ["compute", "fetch", "f"]


def test_the_default_is_for_parameters_with_no_fetcher_of_their_own():
    layer, fetcher = nn.Linear(2, 2), Hiding()
    offload(layer, "cpu", 32, chunk_size=16)
    HookParam.attach_fetcher(fetcher)
    layer(torch.ones(2)).sum().backward()
    HookParam.release_fetcher()
    HookParam(weight()).sum()
    assert fetcher.calls == []


@pytest.mark.lanes("cpu", "sim", "cuda")
def test_a_chunk_fetcher_as_the_default_trains_under_its_budget(device):
    params = [HookParam(weight().to(device) * i) for i in range(1, 5)]
    store = BufferStore(device, 32)
    fetcher = ChunkFetcher(store)
    HookParam.attach_fetcher(fetcher, store)
    sum(param.square().sum() for param in params).backward()
    torch.optim.SGD(params, lr=0.25).step()
    assert [param.tolist() for param in params] == [
        (weight() * i / 2).tolist() for i in range(1, 5)
    ]
    assert fetcher.stats.peak_resident_bytes == 32 and fetcher.stats.bytes_written_back > 0


def test_bad_fetchers_are_refused():
    with pytest.raises(TypeError, match="trans_to_compute"):
        HookParam.attach_fetcher(object())
    with pytest.raises(ValueError, match="was made with"):
        HookParam.attach_fetcher(ChunkFetcher(BufferStore("cpu", 64)), BufferStore("cpu", 64))


@pytest.mark.parametrize("budget", [None, "1KiB"])
def test_fused_functions_replace_calls_while_enabled(budget):
    layer, x = nn.Linear(2, 2, bias=False), torch.ones(2)
    layer.weight = HookParam(weight())
    if budget is not None:
        offload(layer, "cpu", budget)
    fused_torch_functions[F.linear] = lambda x, w, bias: F.linear(x, w, bias) + 100
    assert layer(x).tolist() == [3, 7]
    HookParam.enable_fused_kernel()
    assert layer(x).tolist() == [103, 107]
    assert F.linear(x, weight()).tolist() == [3, 7]
    HookParam.disable_fused_kernel()
    assert layer(x).tolist() == [3, 7]


def test_split_points_can_be_offloaded():
    points = nn.ParameterList(
        [nn.Parameter(torch.tensor([1, 3]), requires_grad=False) for _ in "ab"]
    )
    offload(points, "cpu", 16)
    parts = torch.tensor_split(torch.arange(4), points[0])
    assert [part.tolist() for part in parts] == [[0], [1, 2], [3]]
