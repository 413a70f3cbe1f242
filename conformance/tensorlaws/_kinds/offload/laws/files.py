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
from tensorlaws._kinds.offload.cases import (
    Scenario,
    scenario,
    scenarios_in,
    under_budgets,
)
from tensorlaws._kinds.offload.catalog import Statement
from tensorlaws._kinds.offload.helpers import (
    weights,
)
from tensorlaws._kinds.offload.memory import mib
from tensorlaws._kinds.offload.models import BUDGET, Layer, Net, linear, tied, weight
from tensorlaws._kinds.offload.side import Engine, EngineTrial, Steps
from tensorlaws._kinds.offload.weight_files import emptied, stored, write_file, write_shards
from tensorlaws._laws import law

_SHARD = "model-00002-of-00002.safetensors"
_KEY = "after.2.weight"

# Statements that spoil the ``tensors`` of a model or their shards, and what the error must name.
_SPOILT = {
    "missing_shard": (f"(write_shards(tensors, folder) / {_SHARD!r}).unlink()", _SHARD),
    "cut_file": (f"os.truncate(write_shards(tensors, folder) / {_SHARD!r}, 9000)", _SHARD),
    "wrong_name": (
        f"tensors['other'] = tensors.pop({_KEY!r})\nwrite_shards(tensors, folder)",
        _KEY,
    ),
    "wrong_shape": (f"write_shards({{**tensors, {_KEY!r}: torch.ones(16, 64)}}, folder)", _KEY),
}


class _WithFiles(Statement):
    names = {**Statement.names, "os": os, "write_shards": write_shards}  # noqa: RUF012


@law("offload.files", kind="offload", when=lambda subject: subject.manage_files is not None)
def files(trial: EngineTrial) -> Iterator[Case]:
    """Weights that stay in files give the plain results, and the files are never written.

    A bad file is an error that names it, and leaves the model as it was.
    """
    scenarios = scenarios_in(__name__)
    for op, (source, named) in _SPOILT.items():
        inputs = {"spoil": _WithFiles(source, ("tensors", "folder")), "named": named}
        options: dict[str, Any] = {"budget": BUDGET, "cause": "a bad file"}
        scenarios.append(Scenario(op, rejects, inputs, rules=Rules(oracle=False), **options))
    return under_budgets(trial, scenarios)


def one_file(subject: Engine) -> Steps:
    module = Net(linear())
    with tempfile.TemporaryDirectory() as folder:
        model = subject.manage_files(module, write_file(stored(module), folder))
        yield subject.infer(model), subject.infer(model)


_ONE_FILE = [Scenario("one_file", one_file)]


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


def rejects(subject: Engine, spoil: Any, named: str) -> None:
    module = Net(linear())
    tensors, empty = stored(module), emptied(module)
    with tempfile.TemporaryDirectory() as folder:
        spoil(tensors, folder)
        try:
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


def _own_memory() -> int:
    """The bytes of this process that no file backs."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


@scenario(budget=2**22, rules=Rules(oracle=False), lanes=["cpu"], builds_on=_ONE_FILE)
def stays_in_files(subject: Engine) -> None:
    if sys.platform != "linux":
        raise NotExercised(
            "a process's own memory is read from Linux's /proc", message_is_complete=True
        )
    small = Net(depth=3, width=512)  # its pass sets up whatever a first pass does
    with torch.device("meta"):
        large = Net(depth=24, width=512)
    zeros = torch.zeros(48, 512, 512)  # large enough that malloc returns it to the system
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path, size = write_file(dict(zip(stored(large), zeros, strict=True)), folder), zeros.nbytes
        del zeros
        subject.manage(small)(subject.batch(1, 512))
        before = _own_memory()
        model = subject.manage_files(large, path)
        model(subject.batch(1, 512))
        grown = _own_memory() - before
    if grown > subject.budget + size / 10:
        problem = f"the process grew by {mib(grown)} for {mib(size)} of weights in a file"
        raise Wrong(problem, message_is_complete=True)
