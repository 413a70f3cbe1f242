"""An error that stops a job for another reason than a missing op, in words and with its line."""

import re
from typing import NamedTuple

from tensorlaws._core.findings import Frame, IsOwn, frames_of, summary

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")

# What other libraries expect of a parameter: a part of the path, a pattern for the line that runs
# there or for the error, and the convention.
_CONVENTIONS = [
    (
        "accelerate/utils/modeling.py",
        r"param_cls\(.*\n(TypeError|RuntimeError: .*requires_grad)",
        "accelerate rebuilds a parameter by calling its class as it would call Parameter, "
        "cls(tensor, requires_grad=...)",
    ),
    (
        "peft/tuners/lora/torchao.py",
        "get_apply_tensor_subclass",
        "PEFT merges into torchao's weights only if transformers loaded them with a TorchAoConfig",
    ),
    (
        "torch/nn/parameter.py",
        r"detach\(\)",
        "nn.Parameter needs detach() to give a tensor of the same class",
    ),
    (
        "",
        r"\.data [-+]?= .*\n.*incompatible tensor type",
        "the library assigns to .data, which takes only a tensor of the same sort",
    ),
    (
        "torch/_dynamo/",
        r"Skip inlining `torch.compiler.disable.*__torch_function__",
        "a graph breaks at a __torch_function__ that is under torch.compiler.disable",
    ),
    (
        "torch/_dynamo/",
        "Detected recompile",
        "a second weight of the same configuration compiles again, as a guard tells the two apart",
    ),
]


class Obstacle(NamedTuple):
    text: str  # its first line can stand alone
    blame: str | None  # "path:line" in the subject's own code, if that raised


def obstacle_from(error: BaseException, is_own: IsOwn) -> Obstacle:
    frames = [frame for frame in frames_of(error) if not _is_suite(frame)]
    own = [frame for frame in frames if is_own(frame.file)]
    others = [frame for frame in frames if frame not in own]
    raised, blame = summary(error), str(own[-1]) if own else None
    for frame in reversed(others):
        for path, pattern, convention in _CONVENTIONS:
            if path in _path(frame) and re.search(pattern, f"{frame.text}\n{raised}"):
                return Obstacle(f"{convention}\n{_shown(frame)}\nraised {raised}", blame)
    # The line of the job's library says more than those of torch that it calls.
    outside_torch = [frame for frame in others if not _path(frame).startswith("torch/")]
    shown = [*(outside_torch or others)[-1:], *own[-1:]]
    return Obstacle("\n".join([raised, *map(_shown, shown)]), blame)


def _is_suite(frame: Frame) -> bool:
    return frame.file.startswith((__file__.rpartition("_kinds")[0], "<"))


def _path(frame: Frame) -> str:
    installed = _INSTALLED.fullmatch(frame.file)
    return installed[1].replace("\\", "/") if installed else frame.file_name


def _shown(frame: Frame) -> str:
    return f"at {_path(frame)}:{frame.line}: {frame.text}"
