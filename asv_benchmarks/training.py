"""Whole training steps (forward, backward and AdamW), by budget.

A budget is a share of what the weights and their gradients take together.
"""

from typing import Any

import torch
from torch import nn

from asv_benchmarks import _models
from asv_benchmarks._counters import allocations
from asv_benchmarks._lookup import need, reference
from asv_benchmarks._workload import COUNTED_LANES, TIMED_LANES, Step, Timed, Workload, count

# "resident" has room for the padding of chunks too.
SHARES = {"resident": 1.1, "3/4": 0.75, "1/2": 0.5, "1/4": 0.25}


class _Training(Workload):
    param_names = ("lane", "budget")

    def _manage(self, model: nn.Module, budget: str) -> torch.optim.Optimizer:
        if budget == "plain":
            return torch.optim.AdamW(model.to(self.device).parameters(), lr=1e-5)
        nbytes = int(2 * _models.weight_bytes(model) * SHARES[budget])
        self._handle = reference("offload")(model, self.device, nbytes)
        return self._handle.optimizer(torch.optim.AdamW, lr=1e-5)


class DistilGPT2(_Training, Timed):
    """The shape of distilgpt2 with random weights, so that nothing is downloaded."""

    # A quarter would not hold the embedding and its gradient.
    params = (TIMED_LANES, ("plain", "resident", "3/4", "1/2"))
    warm_up = 2
    tokens = 128

    def build(self, budget: str) -> Step:
        if budget != "plain":
            reference("offload")  # skip before the slow part
        config = need("transformers", "GPT2Config")(n_layer=6, use_cache=False)
        model = need("transformers", "GPT2LMHeadModel")(config)
        optimizer = self._manage(model, budget)
        ids = torch.randint(config.vocab_size, (1, self.tokens), device=self.device)
        return _models.training(lambda: model(ids, labels=ids).loss, optimizer)


class Traffic(_Training):
    """A transformer of 6 small layers."""

    params = (COUNTED_LANES, ("resident", "1/2", "1/4"))

    def build(self, budget: str) -> Step:
        model = _models.transformer(layers=6, width=32)
        self.weight_bytes = _models.weight_bytes(model)
        optimizer = self._manage(model, budget)
        x = torch.randn(2, 8, 32).to(self.device)
        return _models.training(lambda: model(x).square().mean(), optimizer)

    def _in_a_step(self, counter: str) -> int:
        before = getattr(self._handle.stats, counter)
        self.run()
        return getattr(self._handle.stats, counter) - before

    @count("bytes")
    def track_bytes_fetched(self, *params: Any) -> int:
        return self._in_a_step("bytes_fetched")

    @count("bytes")
    def track_bytes_written_back(self, *params: Any) -> int:
        return self._in_a_step("bytes_written_back")

    @count("allocations")
    def track_allocations(self, *params: Any) -> int:
        return allocations(self.run, self.device)
