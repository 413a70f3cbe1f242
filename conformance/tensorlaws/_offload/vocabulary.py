"""The names that programs use beside torch's. They act on the run in progress."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorlaws._lanes import failing_allocation
from tensorlaws._offload.models import WIDTH, Net
from tensorlaws._offload.stage import PLAIN, PLANNED_DEATH, Stage, is_race
from tensorlaws._offload.values import Seen, snapshot


def manage(module: nn.Module, budget: int | None = None) -> Any:
    """Hand a module to the engine."""
    stage = Stage.current
    stage.budget = budget or stage.budget
    managed = stage.subject.manage(module, stage.device, stage.budget)
    stage.models.add(managed)
    torch.manual_seed(stage.seed + 1)  # an engine may draw random numbers as it starts
    return managed


def optimizer_for(model: nn.Module, kind: Any = torch.optim.SGD, **options: Any) -> Any:
    """The engine's own optimizer if it has one, and otherwise torch's."""
    make = Stage.current.subject.optimizer
    return make(model, kind, **options) if make else kind(model.parameters(), **options)


def adam_for(model: nn.Module) -> Any:
    # With the usual eps, Adam turns a gradient of rounding errors into a whole step.
    return optimizer_for(model, torch.optim.AdamW, lr=0.01, eps=1e-3)


def see(value: Any, tolerance: float | None = None) -> None:
    """Note a tensor, a literal or a container of them, to be compared with the plain run's."""
    stage = Stage.current
    stage.seen.append(Seen(stage.running_line(), snapshot(value), tolerance))


def device() -> torch.device:
    return Stage.current.device


def rank() -> int:
    return Stage.current.rank


def ranks() -> int:
    return Stage.current.size


def randn(*shape: int) -> Tensor:
    """Random numbers on the device, the same in every run."""
    stage = Stage.current
    numbers = torch.randn(shape, generator=stage.inputs)
    if stage.noise:
        numbers *= 1 + stage.noise * (numbers * 1000).sin()  # draws nothing, so later ones stay
    return numbers.to(stage.device)


def batch(rows: int = 4, width: int = WIDTH) -> Tensor:
    """New inputs: ``rows`` of its own for each rank, and all of those for the plain run."""
    whole = randn(rows * ranks(), width)
    return whole if Stage.current.subject is PLAIN else whole.chunk(ranks())[rank()]


def by_rank(x: Tensor) -> list[tuple[int, Tensor]]:
    """Each rank whose rows of a batch are in ``x``, with those rows."""
    return list(enumerate(x.chunk(ranks()))) if Stage.current.subject is PLAIN else [(rank(), x)]


def die() -> None:
    """End this rank's process at once. The plain run goes on."""
    if Stage.current.subject is not PLAIN:
        os._exit(PLANNED_DEATH)


def loss(output: Tensor) -> Tensor:
    return (output - 0.5).square().mean()


def train(model: nn.Module, optimizer: Any, steps: int = 1, rows: int = 4) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(batch(rows))).backward()
        optimizer.step()


@torch.no_grad()
def infer(model: nn.Module, rows: int = 4) -> Tensor:
    return model(randn(rows, WIDTH))


def _net_in(model: nn.Module) -> tuple[str, Net]:
    """The engine may have wrapped the Net, which puts a prefix on its names."""
    name, net = next(item for item in model.named_modules() if isinstance(item[1], Net))
    return f"{name}." if name else "", net


def _by_name(model: nn.Module, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    prefix = _net_in(model)[0]
    return {name.removeprefix(prefix): value for name, value in items}


def layers(model: nn.Module) -> Any:
    """The layers that were given to Net."""
    return _net_in(model)[1].layers


def weights(model: nn.Module) -> dict[str, Tensor]:
    return _by_name(model, model.named_parameters())


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    return {name: parameter.grad for name, parameter in weights(model).items()}


def state(model: nn.Module) -> dict[str, Tensor]:
    return _by_name(model, model.state_dict().items())


def through_file(value: Any, weights_only: bool = True) -> Any:
    """What ``torch.load`` makes of what ``torch.save`` wrote."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def save(model: nn.Module, optimizer: Any) -> None:
    """Write a checkpoint from all ranks."""
    from torch.distributed.checkpoint import save as save_state
    from torch.distributed.checkpoint.state_dict import get_state_dict

    stage = Stage.current
    assert stage.folder is not None
    if stage.subject is PLAIN:
        torch.save([model.state_dict(), optimizer.state_dict()], stage.folder / "plain.pt")
    elif stage.subject.save is not None:
        stage.subject.save(model, optimizer, stage.folder)
    else:
        of_model, of_optimizer = get_state_dict(model, optimizer)
        save_state({"model": of_model, "optimizer": of_optimizer}, checkpoint_id=stage.folder)


def load(model: nn.Module, optimizer: Any) -> None:
    """Read what an earlier program saved, maybe on another number of ranks."""
    from torch.distributed.checkpoint import load as load_state
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    stage = Stage.current
    assert stage.folder is not None
    if stage.subject is PLAIN:
        of_model, of_optimizer = torch.load(stage.folder / "plain.pt")
        model.load_state_dict(of_model)
        optimizer.load_state_dict(of_optimizer)
    elif stage.subject.load is not None:
        stage.subject.load(model, optimizer, stage.folder)
    else:
        of_model, of_optimizer = get_state_dict(model, optimizer)
        both: dict[str, Any] = {"model": of_model, "optimizer": of_optimizer}
        load_state(both, checkpoint_id=stage.folder)
        set_state_dict(
            model, optimizer, model_state_dict=both["model"], optim_state_dict=both["optimizer"]
        )


def _recover() -> None:
    stage = Stage.current
    if stage.subject.recover is not None:
        for model in stage.models:
            stage.subject.recover(model)


@contextlib.contextmanager
def raises(kind: type[BaseException], in_pass: bool = True) -> Iterator[None]:
    """Catch an error, and note that it came. An engine may recover from one in a pass."""
    try:
        yield
    except kind as error:
        if is_race(error) or isinstance(error, NotImplementedError):
            raise
        see(kind.__name__)
        if in_pass:
            _recover()
    else:
        see("no error")


@contextlib.contextmanager
def failure_in(layer: nn.Module, phase: str, kind: type[BaseException]) -> Iterator[None]:
    """Raise an error at the layer in the "forward" or "backward" pass, and catch it outside."""

    def fail(*_: Any) -> None:
        raise kind("planted by the law")

    def arm(module: nn.Module, inputs: Any, output: Tensor) -> None:
        output.register_hook(fail)

    # First, so that it comes between an engine's own hooks.
    hook = layer.register_forward_hook(fail if phase == "forward" else arm, prepend=True)
    with hook, raises(kind):
        yield


@contextlib.contextmanager
def out_of_memory(after: int) -> Iterator[None]:
    """Fail an allocation on the device, and catch the error unless the engine does."""
    try:
        with failing_allocation(device(), after):
            yield
    except torch.OutOfMemoryError:
        _recover()


def _scale(x: Tensor, factor: Tensor, interrupt: bool) -> Tensor:
    if interrupt:
        raise KeyboardInterrupt
    return x * factor


# An op that no engine has heard of, in which Ctrl-C can arrive while its operands are in use.
torch.library.define("tensorlaws::scale", "(Tensor x, Tensor factor, bool interrupt) -> Tensor")
torch.library.impl("tensorlaws::scale", "CompositeExplicitAutograd", _scale)
