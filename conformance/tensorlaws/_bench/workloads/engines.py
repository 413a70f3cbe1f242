"""Workloads for offload engines. Plain torch keeps the whole model on the device."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._bench.workload import Build, Job, Workload, variants_on
from tensorlaws._bench.workloads import models
from tensorlaws._core.compare import Comparison, record
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.optimizers import WithMasters
from tensorlaws._kinds.offload.subject import OffloadSubject

MIB = 2**20
STACK_LAYERS = 20
DECODER_LAYERS, DECODER_WIDTH = 8, 64
# On the modelled clock, a float32 Linear computes this many rows while its weight uploads.
BALANCED_ROWS = 1220

PLAIN = OffloadSubject(
    name="plain",
    manage=lambda module, device, budget: module.to(device),
    master_optimizer=WithMasters,  # type: ignore[arg-type]
)


def manage(
    subject: OffloadSubject, model: nn.Module, device: torch.device, share: float
) -> nn.Module:
    """The model under the engine, with a budget of ``share`` times its weights."""
    return subject.manage(model, device, int(share * models.weight_bytes(model)))


def inference(model: Callable[..., Any], *inputs: Tensor) -> Job:
    def step(*inputs: Tensor) -> Any:
        with torch.no_grad():
            return model(*inputs)

    return Job(variants_on(step, *inputs))


def optimizer_for(subject: OffloadSubject, model: nn.Module, kind: Any, **options: Any) -> Any:
    if subject.optimizer is None:
        return kind(model.parameters(), **options)
    return subject.optimizer(model, kind, **options)


def training(loss: Callable[[Tensor], Tensor], optimizer: Any, x: Tensor) -> Job:
    """The loss of a later step shows whether the earlier ones changed the weights rightly."""

    def step(x: Tensor) -> Tensor:
        value = loss(x)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value

    return Job(variants_on(step, x), accumulates=True)


def stack(subject: OffloadSubject, device: torch.device, evicting: bool, backward: bool) -> Job:
    """Layers too small to hide the cost of a hook."""
    model: nn.Module = models.linears(STACK_LAYERS, width=8)
    x = torch.randn(4, 8).to(device)
    model = manage(subject, model, device, 0.5) if evicting else subject.manage(model, device, MIB)
    if not backward:
        return inference(model, x)

    def step(x: Tensor) -> Tensor:
        y = model(x)
        y.sum().backward()
        return y

    # On several ranks, a parameter and its gradient are shards.
    compared = [model] if "access" not in subject.waives and not subject.ranks else []

    def with_gradients(y: Tensor) -> Any:
        return record([y, *(p.grad for each in compared for p in each.parameters())])

    # Gradients add up, so after timing only the output is compared.
    return Job(variants_on(step, x, read=with_gradients), restart=compared.clear)


def moves(
    subject: OffloadSubject,
    device: torch.device,
    writes: bool,
    chunks: int = 8,
    size: int = 16 * MIB,
    room: float = 1.25,
) -> Job:
    """A pass that uses one element of each large weight, with room for ``room`` of them."""
    model = subject.manage(models.Ballasts(chunks, size), device, int(room * size))
    index, out = _index_and_out(chunks, device)
    if not writes:
        return inference(model, index, out)
    weights, one = list(model.parameters()), torch.ones(1, device=device)

    def step(index: Tensor, out: Tensor) -> Tensor:
        for weight, place in zip(weights, out, strict=True):
            torch.take(weight.put_(index, one, accumulate=True), index, out=place)
        return out

    return Job(variants_on(step, index, out), accumulates=True)


def bare_moves(
    _: object, device: torch.device, writes: bool, chunks: int = 8, size: int = 16 * MIB
) -> Job:
    """The same pass by ``copy_`` alone, through one buffer on the device."""
    homes = [weight.detach() for weight in models.Ballasts(chunks, size).parameters()]
    if device.type != "cpu":
        homes = [home.pin_memory() for home in homes]
    layer, one = models.Ballast(size, 0.0).to(device), torch.ones(1, device=device)
    buffer = layer.weight
    index, out = _index_and_out(chunks, device)

    def step(index: Tensor, out: Tensor) -> Tensor:
        for home, place in zip(homes, out, strict=True):
            buffer.copy_(home, non_blocking=True)
            if writes:
                buffer.put_(index, one, accumulate=True)
                torch.take(buffer, index, out=place)
                home.copy_(buffer, non_blocking=True)
            else:
                layer(index, place)
        return out

    return Job(variants_on(step, index, out), accumulates=writes)


def _index_and_out(chunks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.zeros(1, dtype=torch.int64, device=device), torch.zeros(chunks, 1, device=device)


def decoder() -> nn.Module:
    return models.Decoder(DECODER_LAYERS, DECODER_WIDTH, vocabulary=256)


def decoding(managed: nn.Module, device: torch.device) -> Job:
    """The 17th token of a ``decoder()``."""
    cache = drawn(DECODER_LAYERS, 2, 1, models.HEADS, 16, DECODER_WIDTH // models.HEADS)
    return inference(managed, torch.tensor([[7]], device=device), cache.to(device))


def token(subject: OffloadSubject, device: torch.device) -> Job:
    return decoding(manage(subject, decoder(), device, 1 / 3), device)


def drawn(*shape: int) -> Tensor:
    """An input that is the same on both sides, even if the engine drew numbers of its own."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def encoder_training(
    subject: OffloadSubject,
    device: torch.device,
    share: float = 1.0,
    shape: tuple[int, int, int] = (2, 8, 32),
) -> Job:
    """A step of AdamW on six layers. A ``share`` of 1 is half of the weights and gradients."""
    model = manage(subject, models.encoder(layers=6, width=shape[-1]), device, share)
    x = drawn(*shape).to(device)
    optimizer = optimizer_for(subject, model, torch.optim.AdamW, lr=1e-3)
    return training(lambda x: model(x).square().mean(), optimizer, x)


def overlap(subject: OffloadSubject, device: torch.device, trains: bool) -> Job:
    """Layers whose copies take as long as their kernels, with room for a sixth of them.

    Training triples both: the weights come up twice, and their gradients go down.
    """
    width = 128 if device.type == "sim" else 2048  # a real kernel must outlast its launch
    model = manage(subject, models.linears(layers=30, width=width), device, 1 / 6)
    x = drawn(BALANCED_ROWS, width).to(device)
    if not trains:
        return inference(model, x)
    optimizer = optimizer_for(subject, model, torch.optim.SGD, lr=0.01)
    return training(lambda x: model(x).square().mean(), optimizer, x)


def beside_plain(name: str, build: Build, *promises: str, **options: Any) -> Workload:
    def plain(subject: OffloadSubject, device: torch.device) -> Job:
        # The waivers and ranks stay, since they say what can be read of a result.
        job = build(dataclasses.replace(PLAIN, waives=subject.waives, ranks=subject.ranks), device)
        return dataclasses.replace(job, comparison=Comparison(whole_model=True))

    return Workload(name, build, plain, promises, **options)


def _stack(name: str, evicting: bool, backward: bool) -> Workload:
    build = partial(stack, evicting=evicting, backward=backward)
    return beside_plain(name, build, "training") if backward else beside_plain(name, build)


def _moves(name: str, writes: bool, *promises: str) -> Workload:
    plain = partial(bare_moves, writes=writes)
    return Workload(name, partial(moves, writes=writes), plain, promises)


_OVERLAP: dict[str, Any] = {"lanes": ACCELERATORS, "overlaps": True}

WORKLOADS = [
    _stack("hooks.resident.forward", evicting=False, backward=False),
    _stack("hooks.resident.backward", evicting=False, backward=True),
    _stack("hooks.evicting.forward", evicting=True, backward=False),
    _stack("hooks.evicting.backward", evicting=True, backward=True),
    _moves("moves.fetch", False),
    _moves("moves.write_back", True, "access"),
    beside_plain("transformer.token", token),
    beside_plain("transformer.training", encoder_training, "training"),
    beside_plain("overlap.inference", partial(overlap, trains=False), **_OVERLAP),
    beside_plain("overlap.training", partial(overlap, trains=True), "training", **_OVERLAP),
]
