"""What a program gets as ``subject``: an engine, or ``module.to(device)`` in its place."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import Tensor, nn

from tensorlaws._core.case import Case
from tensorlaws._core.compare import Seen
from tensorlaws._core.findings import (
    NotExercised,
    Refused,
    Wrong,
    is_race,
    raised_on_purpose,
    summary,
)
from tensorlaws._core.group import PLANNED_DEATH
from tensorlaws._core.trial import Failure, Rerun, Side, Source, Trial
from tensorlaws._kinds.offload import checkpoints
from tensorlaws._kinds.offload.catalog import SMOOTH, Managed
from tensorlaws._kinds.offload.delays import delay_each_pass
from tensorlaws._kinds.offload.helpers import loss, values
from tensorlaws._kinds.offload.memory import budget_check
from tensorlaws._kinds.offload.models import BUDGET, WIDTH, Net
from tensorlaws._kinds.offload.optimizers import WithMasters
from tensorlaws._kinds.offload.subject import OffloadSubject
from tensorlaws._kinds.offload.weight_files import emptied
from tensorlaws._private.offload import SLOW_IMPORTS

Steps = Iterator[object]  # what a program yields
EngineTrial = Trial[OffloadSubject]


def on_device(module: nn.Module, device: torch.device, budget: int) -> nn.Module:
    return module.to(device)


def stock_optimizer(model: nn.Module, kind: Any, **options: Any) -> Any:
    return kind(model.parameters(), **options)


PLAIN = OffloadSubject(
    name="plain torch", manage=on_device, save=checkpoints.save_plain, load=checkpoints.load_plain
)


class Engine(Side[OffloadSubject]):
    slow_imports = SLOW_IMPORTS[:1]
    rank_imports = SLOW_IMPORTS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        adapter = PLAIN if self.is_plain else self.adapter
        self.engine = adapter.manage
        self.make_optimizer = adapter.optimizer or stock_optimizer
        self.master_optimizer: Any = WithMasters if self.is_plain else adapter.master_optimizer
        self.file_engine: Any = adapter.manage_files
        self.recover = adapter.recover
        self.save: Callable[..., object] = adapter.save or checkpoints.save_distributed
        self.load: Callable[..., object] = adapter.load or checkpoints.load_distributed
        self.budget: int = self.case.setting.get("budget", BUDGET)
        self.seed = self.trial.torch_seed
        self.generator = torch.Generator()  # for inputs, whatever else draws random numbers
        self.comparison.whole_model = True
        self.comparison.tolerance = self.case.setting.get("tolerance")
        self._host_led: list[bool] = []

    # Running a model

    def manage(self, module: nn.Module) -> Any:
        """Hand a module to the engine."""
        model = self.engine(module, self.device, self.budget)
        torch.manual_seed(self.seed)  # an engine may draw random numbers as it starts
        self.generator.manual_seed(self.seed)
        return model

    def manage_files(self, module: nn.Module, path: Path) -> Any:
        """Hand the engine an empty copy of a module, and the files that hold its weights."""
        self.generator.manual_seed(self.seed)
        if self.is_plain:
            return module.to(self.device)
        return self.file_engine(emptied(module), self.device, self.budget, path)

    def manage_and_watch(self, module: nn.Module) -> tuple[Any, Callable[..., None]]:
        """The model, and a function that raises if the device has held more than its budget."""
        check = budget_check(self.device, float("inf") if self.is_plain else self.budget)
        model = self.manage(module)
        check("over budget from the start")
        return model, check

    def optimizer_for(self, model: nn.Module, kind: Any = torch.optim.SGD, **options: Any) -> Any:
        """The engine's own optimizer if it has one, and otherwise torch's."""
        return self.make_optimizer(model, kind, **options)

    def adam_for(self, model: nn.Module) -> Any:
        # With the usual eps, Adam turns a gradient of rounding errors into a whole step.
        return self.make_optimizer(model, torch.optim.AdamW, lr=0.01, eps=1e-3)

    def randn(self, *shape: int) -> Tensor:
        """Random numbers on the device, the same on every rank."""
        return torch.randn(shape, generator=self.generator).to(self.device)

    def batch(self, rows: int = 4, width: int = WIDTH) -> Tensor:
        """New inputs: ``rows`` of its own for each rank, and all of those for the plain run."""
        whole = self.randn(rows * self.ranks, width)
        return whole if self.is_plain else whole.chunk(self.ranks)[self.rank]

    def infer(self, model: nn.Module, rows: int = 4) -> Tensor:
        with torch.no_grad():
            return model(self.randn(rows, WIDTH))

    def train(self, model: nn.Module, optimizer: Any, steps: int = 1, rows: int = 4) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model(self.batch(rows))).backward()
            optimizer.step()

    # Making things go wrong

    @contextlib.contextmanager
    def raises(self, kind: type[BaseException], model: nn.Module | None = None) -> Iterator[None]:
        """Catch an error that must come. Give ``model`` if it comes from a pass, to recover it."""
        try:
            yield
        except kind as error:
            if is_race(error) or isinstance(error, NotImplementedError):
                raise
            if self.recover and model is not None:
                self.recover(model)
        else:
            raise Wrong(f"raised nothing; plain torch raises {kind.__name__}")

    @contextlib.contextmanager
    def failure_in(
        self, model: nn.Module, layer: nn.Module, phase: str, kind: type[BaseException]
    ) -> Iterator[None]:
        """Raise an error at the layer in the "forward" or "backward" pass, and catch it outside."""

        def fail(*_: Any) -> None:
            raise kind("planted by the law")

        def arm(module: nn.Module, inputs: Any, output: Tensor) -> None:
            output.register_hook(fail)

        # First, so that it comes between an engine's own hooks.
        hook = layer.register_forward_hook(fail if phase == "forward" else arm, prepend=True)
        with hook, self.raises(kind, model):
            yield

    @contextlib.contextmanager
    def may_refuse(self, kind: type[Exception]) -> Iterator[None]:
        """For what not every engine offers: an error that it raises on purpose is a refusal."""
        try:
            yield
        except kind as error:
            if not raised_on_purpose(error):
                raise
            raise Refused(
                f"the engine raised {summary(error)}", message_is_complete=True
            ) from error

    def runs_out_of_memory(self, model: nn.Module, after: int, work: Callable[[], Any]) -> bool:
        """Whether an allocation failed in ``work()``. The error is caught, unless the engine does.

        The plain run leaves the work out, so nothing later may depend on how far it got.
        """
        if self.is_plain:
            return True
        try:
            with self.trial.lane.failing_allocation(after) as shortage:
                work()
        except torch.OutOfMemoryError:
            if self.recover:
                self.recover(model)
        return shortage.failed

    def delay_streams(self, model: nn.Module) -> None:
        """From now on. If the host never gets ahead of the device, the case is not exercised."""
        if not self.is_plain:
            copies_lag = self.case.setting.get("copies") == "late"
            delay_each_pass(model, self.trial.lane, copies_lag, self._host_led)

    # Several ranks

    def by_rank(self, x: Tensor) -> list[tuple[int, Tensor]]:
        """Each rank whose rows of a batch are in ``x``, with those rows."""
        return list(enumerate(x.chunk(self.ranks))) if self.is_plain else [(self.rank, x)]

    def die(self) -> None:
        """End this rank's process at once. The plain run goes on."""
        if not self.is_plain:
            os._exit(PLANNED_DEATH)

    def check_ranks_agree(self, tensors: dict[str, Any]) -> None:
        own = {k: None if v is None else values(v).numpy().tobytes() for k, v in tensors.items()}
        first = [own]
        dist.broadcast_object_list(first, 0, device=torch.device("cpu"))
        if differing := [name for name in own if own[name] != first[0].get(name)]:
            raise Wrong(f"found that {differing[0]} is not the same as on rank 0")

    # For the runner

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        yield
        if self._host_led and not any(self._host_led):
            raise NotExercised("the host always waited for the device, so nothing raced")

    def read(self, tensor: Tensor) -> Seen:
        """Devices are not compared, since an engine keeps its weights where it likes."""
        facts = {"is_meta": tensor.is_meta, "shape": tuple(tensor.shape), "dtype": tensor.dtype}
        return Seen(facts, None if tensor.is_meta else values(tensor))

    def script_names(self) -> dict[str, Any]:
        shown = (
            "engine",
            "make_optimizer",
            "master_optimizer",
            "file_engine",
            "recover",
            "budget",
            "seed",
        )
        names = {name: getattr(self, name) for name in shown}
        if self.trial.lane.name == "sim":  # which sees a race however fast the streams run
            names["delay_streams"] = Source("lambda model: None")
        if not self.case.ranks:  # shorter than the method, which shares a batch among ranks
            rows = "torch.randn(rows, width, generator=generator).to(device)"
            names["batch"] = Source(f"lambda rows=4, width={WIDTH}: {rows}")
        names["may_refuse"] = contextlib.nullcontext
        generator = Source("torch.Generator()")
        return {**super().script_names(), **names, "generator": generator, "values": values}

    @classmethod
    def models(cls, trial: EngineTrial) -> st.SearchStrategy[Managed]:
        def model(layers: list[str]) -> Managed:
            return Managed(f"subject.manage(Net({', '.join(layers)}))", ("subject",))

        return st.lists(st.sampled_from(list(SMOOTH.values())), max_size=3).map(model)

    @classmethod
    def oracle_key(cls, trial: EngineTrial, case: Case) -> object:
        return case.program, case.inputs  # plain torch has no budget

    @classmethod
    def overrule(
        cls, trial: EngineTrial, case: Case, failure: Failure, rerun: Rerun
    ) -> Failure | None:
        def fails(other: Case, subject: OffloadSubject = trial.adapter) -> bool:
            return any(found.is_fault for found in rerun(replace(trial, adapter=subject), other))

        alone = case.earlier and 1 in (case.ranks, case.earlier.ranks)
        if alone and 1 not in trial.adapter.ranks and fails(Case(program=_starts, ranks=1)):
            return Failure(NotExercised("the subject does not run on one rank"))
        if case.origin and failure.difference and failure.difference.aspect == "values":
            # A few drawn models are so ill-conditioned that plain torch is no oracle for them.
            lenient = replace(case, setting={**case.setting, "tolerance": 1e-3})
            if not fails(lenient) and fails(replace(case, ranks=0), _ROUNDS_INPUTS):
                return Failure(NotExercised("rounding alone moves the plain results as far"))
        return failure


def _starts(subject: Engine) -> object:
    return subject.infer(subject.manage(Net()))


def _rounding_inputs(module: nn.Module, device: torch.device, budget: int) -> nn.Module:
    error = 5e-6  # about what a pass through a Net gathers in float32, with room to spare
    module.register_forward_pre_hook(lambda _, x: x[0] * (1 + error * (x[0] * 1000).sin()))
    return module.to(device)


_ROUNDS_INPUTS = OffloadSubject(name="plain torch with rounded inputs", manage=_rounding_inputs)
