"""Private torch names that tell whether ``torch.compile`` really compiles."""

import contextlib
import os
from collections.abc import Iterator
from traceback import FrameSummary
from typing import Any, NamedTuple
from unittest import mock

from tensorlaws._private import torch_name


def graphs_compiled() -> int:
    """How many graphs Dynamo has given to a backend in this process."""
    return int(torch_name("torch._dynamo.utils:counters")["stats"]["unique_graphs"])


def setting_that_bypasses_the_compiler() -> str | None:
    """The setting under which a function would run eagerly, or with another backend."""
    config = torch_name("torch._dynamo:config")
    stance = torch_name("torch._dynamo.eval_frame:_stance")
    is_set = {
        "TORCHDYNAMO_DISABLE=1": os.environ.get("TORCHDYNAMO_DISABLE") == "1",
        "TORCH_COMPILE_DISABLE=1, or torch._dynamo.config.disable,": config.disable,
        "TORCHDYNAMO_SUPPRESS_ERRORS, or torch._dynamo.config.suppress_errors,": (
            config.suppress_errors
        ),
        "TORCH_COMPILE_OVERRIDE_BACKENDS": getattr(config, "debug_backend_override", ""),
        f"torch.compiler.set_stance({stance.stance!r})": stance.stance != "default",
        "torch.compiler.set_stance(force_backend=...)": stance.backend is not None,
    }
    return next((setting for setting in is_set if is_set[setting]), None)


def is_graph_break(error: BaseException) -> bool:
    """Whether this is what ``fullgraph=True`` raises at code that Dynamo cannot trace."""
    return isinstance(error, torch_name("torch._dynamo.exc:Unsupported"))


class GraphBreak(NamedTuple):
    unsupported: Exception  # what fullgraph=True raises
    error: BaseException  # as it was raised, or Dynamo's stand-in, whose text is its repr
    was_raised: bool  # False if Dynamo only traced a ``raise``
    stack: list[FrameSummary]  # of the code that Dynamo was tracing


@contextlib.contextmanager
def collecting_graph_breaks(breaks: list[Any]) -> Iterator[None]:
    """Dynamo keeps only a count of each graph break, so its exceptions are caught as it counts."""
    unsupported = torch_name("torch._dynamo.exc:Unsupported")
    count = unsupported.add_to_stats

    def collect(self: Any, *category: Any) -> None:
        breaks.append(self)
        count(self, *category)

    with mock.patch.object(unsupported, "add_to_stats", collect):
        yield


def breaks_over_errors(breaks: list[Any]) -> Iterator[GraphBreak]:
    """Those of the collected breaks at which Dynamo met an error, and went on eagerly."""
    observed = torch_name("torch._dynamo.exc:ObservedException")
    for each in breaks:
        if (error := each.__context__) and each.real_stack:
            yield GraphBreak(each, error, not isinstance(error, observed), list(each.real_stack))
