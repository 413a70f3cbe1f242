"""What a step can run inside: contexts, and ways to call it. Several may meet in one step."""

import contextlib
import copy
import io
import pickle
import textwrap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tensorlaws._core.case import NAMES
from tensorlaws._explore.choices import Menu


def saved_and_loaded(tensor: Tensor) -> Any:
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def in_thread(function: Callable[..., Any], *operands: Tensor) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *operands).result()


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


class Recomputed(torch.autograd.Function):
    """Runs a function in its forward, and again in its backward."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *operands: Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*operands)
        return function(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        operands = [t.detach().requires_grad_(t.requires_grad) for t in ctx.saved_tensors]
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(*operands), grads)
        return None, *(t.grad for t in operands)


_HELPERS = (
    saved_and_loaded,
    in_thread,
    default_dtype,
    deterministic,
    Recomputed,
    checkpoint,
    copy,
    pickle,
)
PROGRAM_NAMES = {**NAMES, **{helper.__name__: helper for helper in _HELPERS}}


@dataclass(frozen=True)
class Setting:
    name: str
    source: str  # a context, or a call of {function} on {operands}

    @property
    def is_context(self) -> bool:
        return "{function}" not in self.source


_AUTOCAST = "torch.autocast(subject.device.type, dtype=torch.{})"
_CHECKPOINT = "checkpoint({{function}}, {{operands}}, use_reentrant={}, preserve_rng_state=False)"
_COMPILE = "subject.compile({{function}}, backend=subject_backend{})({{operands}})"
# Each with its weight, and with the words that a subject's source might have for it.
_SETTINGS = [
    ("no_grad", "torch.no_grad()", 5, "is_grad_enabled"),
    ("inference_mode", "torch.inference_mode()", 4, "is_inference_mode_enabled is_inference"),
    ("enable_grad", "torch.enable_grad()", 0.5, "is_grad_enabled"),
    ("autocast", _AUTOCAST.format("bfloat16"), 4, "is_autocast_enabled is_autocast_cpu_enabled"),
    ("autocast", _AUTOCAST.format("float16"), 1.5, "is_autocast_enabled get_autocast_dtype"),
    ("default_dtype", "default_dtype(torch.float64)", 1, "get_default_dtype"),
    ("default_dtype", "default_dtype(torch.bfloat16)", 0.5, "get_default_dtype"),
    ("deterministic", "deterministic()", 0.7, "are_deterministic_algorithms_enabled"),
    (
        "thread",
        "in_thread({function}, {operands})",
        2,
        "threading main_thread current_thread get_ident",
    ),
    ("checkpoint", _CHECKPOINT.format(False), 1, "saved_tensors_hooks"),
    ("checkpoint", _CHECKPOINT.format(True), 1, "is_grad_enabled"),
    ("custom_function", "Recomputed.apply({function}, {operands})", 1.5, "is_grad_enabled"),
    ("compile", _COMPILE.format(""), 0.3, "is_compiling tensor_flatten tensor_unflatten"),
    ("compile", _COMPILE.format(", dynamic=True"), 0.1, "symint"),
]
_WORDS = {source: [name, *words.split()] for name, source, _, words in _SETTINGS}
SETTINGS = Menu(
    [(f"in {name}", Setting(name, source), weight) for name, source, weight, _ in _SETTINGS],
    lambda _, setting: _WORDS[setting.source],
)


def inside(
    settings: Sequence[Setting], code: str, result: str | None, operands: Sequence[str]
) -> str:
    """Statements that run the code in the settings, outermost first, and assign its ``result``."""
    listed, names = ", ".join(operands), iter(["step", "inner", "innermost"])

    def written(settings: Sequence[Setting], lead: str) -> str:
        if not settings:
            return lead + code
        first, *rest = settings
        if first.is_context:
            return f"with {first.source}:\n{textwrap.indent(written(rest, lead), '    ')}"
        name = next(names)
        body = textwrap.indent(written(rest, "return " if result else ""), "    ")
        call = first.source.format(function=name, operands=listed)
        return f"def {name}({listed}):\n{body}\n{lead}{call}"

    return written(settings, f"{result} = " if result else "")
