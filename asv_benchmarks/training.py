"""Whole training steps (forward, backward and AdamW), by budget.

A budget is a share of what the weights and their gradients take together.
"""

from typing import Any

import torch

from asv_benchmarks._engines import Reference
from asv_benchmarks._lookup import need
from asv_benchmarks._workload import COUNTED_LANES, TIMED_LANES, Timed, Workload
from tensorlaws._bench.asv import unit
from tensorlaws._bench.counters import allocations
from tensorlaws._bench.workload import Step
from tensorlaws._bench.workloads import engines

# As multiples of the weights alone. "resident" has room for the padding of chunks too.
SHARES = {"plain": 0, "resident": 2.2, "3/4": 1.5, "1/2": 1.0, "1/4": 0.5}


class DistilGPT2(Timed):
    """The shape of distilgpt2 with random weights, so that nothing is downloaded."""

    param_names = ("lane", "budget")
    # A quarter would not hold the embedding and its gradient.
    params = (TIMED_LANES, ("plain", "resident", "3/4", "1/2"))
    warm_up = 2
    tokens = 128

    def build(self, budget: str) -> Step:
        engine = engines.PLAIN if budget == "plain" else Reference().subject
        config = need("transformers", "GPT2Config")(n_layer=6, use_cache=False)
        model = need("transformers", "GPT2LMHeadModel")(config)
        model = engines.manage(engine, model, self.device, SHARES[budget])
        optimizer = engines.optimizer_for(engine, model, torch.optim.AdamW, lr=1e-5)
        ids = torch.randint(config.vocab_size, (1, self.tokens), device=self.device)
        return engines.training(lambda ids: model(ids, labels=ids).loss, optimizer, ids).step


class Traffic(Workload):
    """A transformer of 6 small layers."""

    param_names = ("lane", "budget")
    params = (COUNTED_LANES, ("resident", "1/2", "1/4"))

    def build(self, budget: str) -> Step:
        self._engine = Reference()
        return engines.encoder_training(self._engine.subject, self.device, SHARES[budget]).step

    def _in_a_step(self, counter: str) -> int:
        before = getattr(self._engine.handle.stats, counter)
        self.run()
        return getattr(self._engine.handle.stats, counter) - before

    @unit("bytes")
    def track_bytes_fetched(self, *params: Any) -> int:
        return self._in_a_step("bytes_fetched")

    @unit("bytes")
    def track_bytes_written_back(self, *params: Any) -> int:
        return self._in_a_step("bytes_written_back")

    @unit("allocations")
    def track_allocations(self, *params: Any) -> int:
        return allocations(self.run, self.device)
