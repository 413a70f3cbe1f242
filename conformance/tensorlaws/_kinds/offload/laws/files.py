"""Models whose parameters are on meta, and whose weights are in safetensors files."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensorlaws._core.case import Case, Rules
from tensorlaws._core.findings import NotExercised, Wrong
from tensorlaws._core.lane import ACCELERATORS
from tensorlaws._kinds.offload.cases import (
    Scenario,
    scenario,
    scenario_of,
    scenarios_in,
    under_budgets,
)
from tensorlaws._kinds.offload.catalog import Statement
from tensorlaws._kinds.offload.helpers import weights
from tensorlaws._kinds.offload.memory import budget_check, mib
from tensorlaws._kinds.offload.models import BUDGET, Layer, Net, linear, tied, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._kinds.offload.weight_files import (
    append_zeros,
    emptied,
    limited_memory,
    process_bytes,
    stored,
    write_file,
    write_shards,
)
from tensorlaws._laws import law

_SHARD = "model-00002-of-00002.safetensors"
_INDEX = "model.safetensors.index.json"
_KEY = "after.2.weight"

# Statements that spoil the ``tensors`` of a model or their shards, and what the error must name.
_SPOILT = {
    "missing_shard": (f"(write_shards(tensors, folder) / {_SHARD!r}).unlink()", _SHARD),
    "cut_file": (f"os.truncate(write_shards(tensors, folder) / {_SHARD!r}, 9000)", _SHARD),
    "wrong_name": (
        f"tensors['other'] = tensors.pop({_KEY!r})\nwrite_shards(tensors, folder)",
        _KEY,
    ),
    "missing_weight": (f"del tensors[{_KEY!r}]\nwrite_shards(tensors, folder)", _KEY),
    "huge_index": (f"os.truncate(write_shards(tensors, folder) / {_INDEX!r}, 2**33)", _INDEX),
    "wrong_shape": (f"write_shards({{**tensors, {_KEY!r}: torch.ones(16, 64)}}, folder)", _KEY),
}

# Statements that change the file at ``path``. The file ``other`` has the same names and size.
_CHANGES = {
    "overwritten_in_use": "path.write_bytes(other.read_bytes())",
    "cut_in_use": "os.truncate(path, 100)",
    "replaced_in_use": "os.replace(other, path)",
}


class _WithFiles(Statement):
    names = {**Statement.names, "os": os, "write_shards": write_shards}  # noqa: RUF012


@law("offload.files", kind="offload", when=lambda subject: subject.manage_files is not None)
def files(trial: EngineTrial) -> Iterator[Case]:
    """Weights that stay in files give the plain results, and the files are never written.

    A bad file is an error that names it, and leaves the model as it was. A file that changes
    while it is in use gives the old results or an error.
    """
    scenarios = scenarios_in(__name__)
    for op, (source, named) in _SPOILT.items():
        inputs = {"spoil": _WithFiles(source, ("tensors", "folder")), "named": named}
        options: dict[str, Any] = {"budget": BUDGET, "cause": "a bad file"}
        scenarios.append(Scenario(op, rejects, inputs, rules=Rules(oracle=False), **options))
    for op, source in _CHANGES.items():
        inputs = {"change": _WithFiles(source, ("path", "other"))}
        options = {"budget": BUDGET, "cause": "a file that changes", "builds_on": _ONE_FILE}
        scenarios.append(Scenario(op, changes, inputs, rules=Rules(may_raise=True), **options))
    return under_budgets(trial, scenarios)


def one_file(subject: Engine) -> Steps:
    module = Net(linear())
    with tempfile.TemporaryDirectory() as folder:
        model = subject.manage_files(module, write_file(stored(module), folder))
        yield subject.infer(model), subject.infer(model)


_ONE_FILE = [scenario_of(one_file)]


@scenario(builds_on=_ONE_FILE)
def shards_with_tied_weights(subject: Engine) -> Steps:
    module = Net(*tied(linear(), linear()))
    with tempfile.TemporaryDirectory() as folder:
        model = subject.manage_files(module, write_shards(stored(module), folder))
        yield subject.infer(model), subject.infer(model)


@scenario(builds_on=_ONE_FILE)
def buffers_and_other_dtypes(subject: Engine) -> Steps:
    half = Layer(lambda self, x: x + self.p, p=weight(32, dtype=torch.bfloat16))
    module = Net(half, nn.BatchNorm1d(32).eval())
    tensors = {**stored(module), "layers.1.running_mean": torch.randn(32)}
    if subject.is_plain:
        module.load_state_dict(tensors)
    with tempfile.TemporaryDirectory() as folder:
        yield subject.infer(subject.manage_files(module, write_file(tensors, folder)))


@scenario("training", builds_on=_ONE_FILE)
def training_leaves_files_alone(subject: Engine) -> Steps:
    module = Net(linear())
    with tempfile.TemporaryDirectory() as folder:
        path = write_file(stored(module), folder)
        before = path.read_bytes()
        model = subject.manage_files(module, path)
        subject.train(model, subject.optimizer_for(model, lr=0.1), steps=2)
        yield subject.infer(model), weights(model)
        if path.read_bytes() != before:
            raise Wrong("training changed the file of weights", message_is_complete=True)


@scenario(builds_on=_ONE_FILE)
def names_of_the_state_dict(subject: Engine) -> Steps:
    def drop_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("weight", "bias"):
            state[f"{prefix}{name}"] = state.pop(f"{prefix}inner.{name}")

    def add_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("weight", "bias"):
            state[f"{prefix}inner.{name}"] = state.pop(f"{prefix}{name}")

    wrapper = Layer(lambda self, x: self.inner(x), inner=linear())  # as checkpoint_wrapper is
    wrapper.register_state_dict_post_hook(drop_prefix)
    wrapper.register_load_state_dict_pre_hook(add_prefix)
    module = Net(wrapper)
    with tempfile.TemporaryDirectory() as folder:
        path = write_file(dict(module.state_dict()), folder)
        yield subject.infer(subject.manage_files(module, path))


@scenario(builds_on=_ONE_FILE, rules=Rules(may_raise=True))
def tied_pair_with_other_values(subject: Engine) -> Steps:
    module = Net(linear(), linear())
    with tempfile.TemporaryDirectory() as folder:
        path = write_file(stored(module), folder)
        yield subject.infer(subject.manage_files(module, path))
        if not subject.is_plain:  # the engine must untie them or raise, and not drop one
            tied(*module.layers)
        yield subject.infer(subject.manage_files(module, path))


@scenario("budget", budget=2**20, lanes=ACCELERATORS, builds_on=_ONE_FILE)
def cast_within_budget(subject: Engine) -> Steps:
    module = Net(depth=2, width=512).half()  # two of its weights fill the budget
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = write_file({name: p.double() for name, p in stored(module).items()}, folder)
        check = budget_check(subject.device, float("inf") if subject.is_plain else subject.budget)
        yield subject.manage_files(module, path)(subject.batch(1, 512).half())
        check("a cast takes memory on the device")


def changes(subject: Engine, change: Any) -> Steps:
    module = Net(linear())
    with tempfile.TemporaryDirectory() as folder:
        path = write_file(stored(module), folder)
        other = write_file({name: -p for name, p in stored(module).items()}, folder, "other")
        os.utime(path, (1e9, 1e9))  # as an old file's time differs from any change's
        model = subject.manage_files(module, path)
        yield subject.infer(model)
        change(path, other)
        yield subject.infer(model)


def rejects(subject: Engine, spoil: Any, named: str) -> None:
    module = Net(linear())
    tensors, empty = stored(module), emptied(module)
    with tempfile.TemporaryDirectory() as folder:
        spoil(tensors, folder)
        try:
            with limited_memory(2**30):
                subject.file_engine(empty, subject.device, subject.budget, Path(folder))
        except Exception as error:
            if named not in str(error):
                raise
        else:
            raise Wrong(
                f"the engine raised nothing, though {named} is spoilt", message_is_complete=True
            )
        if not all(p.is_meta for p in empty.parameters()):
            raise Wrong(
                "the engine raised an error, but filled a part of the model",
                message_is_complete=True,
            )
        write_shards(stored(module), folder)
        subject.infer(subject.file_engine(empty, subject.device, subject.budget, Path(folder)))


@scenario(budget=2**22, rules=Rules(oracle=False), lanes=["cpu"], builds_on=_ONE_FILE)
def stays_in_files(subject: Engine) -> None:
    if sys.platform != "linux":
        raise NotExercised("a process's own memory is read from Linux's /proc")
    small = Net(depth=3, width=512)  # its pass sets up whatever a first pass does
    with torch.device("meta"):
        large = Net(depth=24, width=512)
    zeros = torch.zeros(48, 512, 512)  # large enough that malloc returns it to the system
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path, size = write_file(dict(zip(stored(large), zeros, strict=True)), folder), zeros.nbytes
        del zeros
        subject.manage(small)(subject.batch(1, 512))
        before = process_bytes("RssAnon")
        model = subject.manage_files(large, path)
        model(subject.batch(1, 512))
        grown = process_bytes("RssAnon") - before
    if grown > subject.budget + size / 10:
        problem = f"the process grew by {mib(grown)} for {mib(size)} of weights in a file"
        raise Wrong(problem, message_is_complete=True)


@scenario(budget=2**26, lanes=["cpu"], builds_on=[*_ONE_FILE, scenario_of(stays_in_files)])
def larger_than_memory(subject: Engine) -> Steps:
    module = Net(linear())
    tensors = stored(module)
    with torch.device("meta"):
        idle = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(64)))  # 1 GiB
    if not subject.is_plain:
        module.add_module("idle", idle.requires_grad_(False))
    with tempfile.TemporaryDirectory() as folder, limited_memory(2**29):
        path = write_file(tensors, folder)
        append_zeros(path, {f"idle.{name}": p.shape for name, p in idle.named_parameters()})
        yield subject.infer(subject.manage_files(module, path))
