"""Faults of engines and recorders, from the reports known while the laws were written."""

import contextlib
import copy
import gc

import torch
import torch.nn.functional as F
from reporting import reported, subjects_in
from sound_engines import Hooked, Recorder, Resident
from sound_tensors import Quantized
from torch import Tensor, nn
from torch.testing import assert_close


class Calling(nn.Module):
    """Two layers, and a forward that is a function of them."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.function(self, x)


def assert_same(subject, device, module, use=lambda model, x: model(x)):
    """``use`` gives the same result for the managed module as for a plain copy of it."""
    x = torch.ones(3, 2, device=device)
    right = use(copy.deepcopy(module).to(device), x)
    assert_close(use(subject.manage(module, device, 2**20), x), right)


class SkipsTheRoot(Hooked):
    def fetch(self, layer):
        super().fetch(layer)
        for name, weight in list(self.module.named_parameters(recurse=False)):
            setattr(self.module, name, nn.Parameter(weight.to("meta"), weight.requires_grad))

    def move(self, weight, device):
        if not weight.is_meta:
            super().move(weight, device)


@reported(
    "huggingface/accelerate/issues/767",
    SkipsTheRoot,
    caught=("offload.layers", "root_with_own_weight"),
)
def root_weight_not_fetched(subject, device):
    assert_same(subject, device, nn.Linear(2, 2))


class FetchesForForwardOnly(Resident):
    waived = ("budget", "training")

    def attach(self):
        Hooked(self.module, self.device)


@reported(
    "huggingface/diffusers/pull/14695",
    FetchesForForwardOnly,
    lane="sim",
    caught=("offload.access", "matmul"),
)
def read_after_forward(subject, device):
    assert_same(subject, device, nn.Linear(2, 2), lambda model, x: model(x) + model.bias)


class NoWaitForNorms(Hooked):
    """From the second pass on, it uploads the norms' weights on a stream that nothing waits for."""

    passes = 0

    def fetch(self, layer):
        self.passes += 1
        if self.passes > 1 and self.device.type != "cpu":
            norms = nn.ModuleList(m for m in layer.modules() if isinstance(m, nn.LayerNorm))
            with torch.Stream(self.device):
                for weight in norms.parameters():
                    weight.data = weight.data.to(self.device, non_blocking=True)
        super().fetch(layer)


@reported(
    "huggingface/diffusers/pull/12077",
    NoWaitForNorms,
    lane="sim",
    caught=("offload.races", "weights_outside_blocks"),
)
def prefetch_without_wait(subject, device):
    module = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    assert_same(subject, device, module, lambda model, x: model(model(x)))


class KnowsTheFirstPassOnly(Hooked):
    """After the first pass, it does not fetch a layer with weights that that pass did not call."""

    def attach(self):
        self.passes, self.called = 0, []
        super().attach()

    def call(self, layer, *args, **kwargs):
        self.passes += layer is self.module
        if self.passes <= 1:
            self.called.append(layer)
        elif layer not in self.called and self.depth:
            self.release(layer)
        return super().call(layer, *args, **kwargs)


@reported(
    "huggingface/diffusers/pull/13211",
    KnowsTheFirstPassOnly,
    lane="sim",
    caught=("offload.layers", "later_pass_takes_another_way"),
)
def branch_of_a_later_pass(subject, device):
    module = Calling(lambda self, x: self.first(x) if len(x) == 1 else self.second(x))
    assert_same(subject, device, module, lambda model, x: model(x[:1]) + model(x))


class KeepsAFloatCopy(Resident):
    def attach(self):
        halves = [p for p in self.module.parameters() if p.dtype in (torch.half, torch.bfloat16)]
        self.module.staged = [p.detach().float() for p in halves]
        super().attach()


@reported(
    "deepspeedai/DeepSpeed/pull/7250", KeepsAFloatCopy, caught=("offload.host_memory", "weights")
)
def half_weights_take_thrice(subject, device):
    def held():
        tensors = (x for x in gc.get_objects() if type(x) in (Tensor, nn.Parameter))
        return sum(x.nbytes for x in tensors if x.shape == (13, 77))

    model = subject.manage(nn.Linear(77, 13, dtype=torch.bfloat16), device, 2**20)
    assert held() == model.weight.nbytes


class RebuildsByClass(Resident):
    """It makes each weight anew from its class and its data, as if all were plain Parameters."""

    def attach(self):
        rebuilt = {p: self.rebuild(p) for p in self.module.parameters()}
        for layer in self.module.modules():
            for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(layer, name, rebuilt[weight])
        super().attach()

    def rebuild(self, weight):
        if type(weight.data) is Tensor:
            return weight
        return type(weight)(weight.data, requires_grad=weight.requires_grad)


@reported(
    "huggingface/diffusers/issues/10526",
    RebuildsByClass,
    caught=("offload.subclasses", "quantized_inference"),
)
def wrapper_weight_raises(subject, device):
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(Quantized.of(layer.weight), requires_grad=False)
    assert_same(subject, device, layer)


class Scaled(nn.Parameter):
    scale = None

    def __deepcopy__(self, memo):
        twin = super().__deepcopy__(memo)
        twin.scale = self.scale
        return twin


class DropsAttributes(Resident):
    def attach(self):
        for weight in self.module.parameters():
            if issubclass(type(weight), nn.Parameter) and type(weight) is not nn.Parameter:
                vars(weight).clear()
        super().attach()


@reported(
    "huggingface/accelerate/pull/2381",
    DropsAttributes,
    caught=("offload.subclasses", "parameter_with_attributes"),
)
def parameter_subclass_loses_state(subject, device):
    module = Calling(lambda self, x: x @ self.packed * self.packed.scale)
    module.packed = Scaled(torch.eye(2))
    module.packed.scale = 0.5
    assert_same(subject, device, module)


class StaysOffAfterAFailedLoad(Hooked):
    """It stops fetching while it loads weights, and starts again only if that succeeds."""

    loading = False

    def attach(self):
        super().attach()
        self.module.load_state_dict = self.load

    def load(self, *args, **kwargs):
        self.loading = True
        result = type(self.module).load_state_dict(self.module, *args, **kwargs)
        self.loading = False
        return result

    def fetch(self, layer):
        if not self.loading:
            super().fetch(layer)


@reported(
    "huggingface/diffusers/issues/5060",
    StaysOffAfterAFailedLoad,
    lane="sim",
    caught=("offload.state_dict", "load_wrong_shape"),
)
def forward_after_failed_load(subject, device):
    def use(model, x):
        with contextlib.suppress(RuntimeError):
            model.load_state_dict({"weight": torch.ones(5, 5)})
        return model(x)

    assert_same(subject, device, nn.Linear(2, 2), use)


class AveragesOldGradientsAgain(Resident):
    """The report gives no cause. Here, each backward pass scales down what had accumulated."""

    def attach(self):
        super().attach()
        for weight in self.module.parameters():
            if weight.requires_grad:
                weight.register_hook(
                    lambda grad, p=weight: grad if p.grad is None else grad - p.grad / 2
                )


@reported(
    "deepspeedai/DeepSpeed/issues/1488",
    AveragesOldGradientsAgain,
    caught=("offload.backward", "two_backward_passes"),
)
def accumulated_gradients_differ(subject, device):
    def use(model, x):
        for _ in range(2):
            model(x).sum().backward()
        return model.weight.grad

    assert_same(subject, device, nn.Linear(2, 2), use)


class UnfetchedByKeyword(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            freed = {k: v.new_empty(0) for k, v in (kwargs or {}).items() if isinstance(v, cls)}
            return func(*args, **(kwargs or {}) | freed)


class FetchesByPositionOnly(Resident):
    def attach(self):
        super().attach()
        for weight in self.module.parameters():
            if type(weight) is nn.Parameter:
                weight.__class__ = UnfetchedByKeyword


@reported(
    "hpcaitech/ColossalAI/pull/1117",
    FetchesByPositionOnly,
    caught=("offload.expressions", "keywords"),
)
def weight_by_keyword(subject, device):
    assert_same(subject, device, Calling(lambda self, x: F.linear(x, weight=self.first.weight)))


class ReplaysOnce(Recorder):
    def get(self):
        inputs = super().get()
        self.clear()
        return inputs


@reported("deepspeedai/DeepSpeed/pull/7356", ReplaysOnce, caught=("recorder.put_get_clear", "once"))
def second_replay_raises(subject, device):
    recorder = subject.make()
    recorder.put(torch.ones(2))
    assert recorder.get().shape == recorder.get().shape


SUBJECTS = subjects_in(globals())
