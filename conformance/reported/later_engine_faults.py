"""Faults of engines, from the reports that were found after the laws were written."""

from collections import Counter

import torch
from engine_faults import Calling, assert_same
from reporting import reported, subjects_in
from sound_engines import Hooked, Resident
from torch import nn


class TiesByAddress(Hooked):
    """Weights on meta all have the address 0, so one tied weight stands for all of its shape."""

    def attach(self):
        uses = Counter(p for _, p in self.module.named_parameters(remove_duplicate=False))
        for tied in [p for p in uses if uses[p] > 1][:1]:
            for weight in uses:
                if weight.shape == tied.shape:
                    weight.data = tied.data
        super().attach()


@reported("huggingface/accelerate/pull/4083", TiesByAddress, caught=("offload.layers", "tied"))
def tied_weight_replaces_others(subject, device):
    module = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    module[2].weight = module[0].weight
    assert_same(subject, device, module)


class KnowsTheFirstWeightsOnly(Hooked):
    def attach(self):
        self.names = list(dict(self.module.named_parameters(remove_duplicate=False)))
        super().attach()

    def fetch(self, layer):
        super().fetch(layer)
        for name, weight in self.module.named_parameters():
            if name not in self.names:
                self.move(weight, "cpu")


@reported("huggingface/diffusers/pull/11804", KnowsTheFirstWeightsOnly, lane="sim")
def adapter_added_later(subject, device):
    def use(model, x):
        adapter = nn.Linear(2, 2, bias=False, device=model[0].weight.device)
        nn.init.ones_(adapter.weight)
        return model.append(adapter)(x)

    assert_same(subject, device, nn.Sequential(nn.Linear(2, 2)), use)


class FetchesForTheRootOnly(Hooked):
    def fetch(self, layer):
        if layer is self.module:
            super().fetch(layer)


@reported("huggingface/diffusers/pull/12692", FetchesForTheRootOnly, lane="sim")
def layer_called_alone(subject, device):
    assert_same(subject, device, Calling(None), lambda model, x: model.second(x))


class SkipsEmptyFetches(Hooked):
    def call(self, layer, *args, **kwargs):
        own = list(layer.parameters(recurse=False))
        assert not own or sum(p.numel() for p in own), "a weight is NOT_AVAILABLE"
        return super().call(layer, *args, **kwargs)


@reported("deepspeedai/DeepSpeed/pull/8375", SkipsEmptyFetches, caught=("offload.layers", "empty"))
def empty_weight_not_fetched(subject, device):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(torch.ones(0, 2))
    assert_same(subject, device, layer)


class Wrapping:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(vars(self)["optimizer"], name)


class OptimizerIsNoOptimizer(Resident):
    @classmethod
    def adapter(cls, name, **options):
        def optimizer(model, kind, **settings):
            return Wrapping(kind(model.parameters(), **settings))

        return super().adapter(name, optimizer=optimizer, **options)


@reported("pytorch/ao/issues/1209", OptimizerIsNoOptimizer, caught=("offload.updates", "scheduler"))
def scheduler_rejects_the_optimizer(subject, device):
    model = subject.manage(nn.Linear(2, 2), device, 2**20)
    make = subject.optimizer or (
        lambda model, kind, **settings: kind(model.parameters(), **settings)
    )
    torch.optim.lr_scheduler.LambdaLR(make(model, torch.optim.SGD, lr=0.1), lambda step: 1.0)


SUBJECTS = subjects_in(globals())
