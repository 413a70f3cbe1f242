"""Private torch names behind the explaining of a fault."""

import inspect
from typing import Any

import torch

from tensorlaws._private import torch_name

foreach_add_ = torch_name("torch:_foreach_add_")


def parameter_names(op: Any) -> list[str]:
    """In order, for an ATen op or a function of torch. Empty if torch does not tell."""
    if schema := getattr(op, "_schema", None):
        return [argument.name for argument in schema.arguments]
    described = op if inspect.isfunction(op) else torch.overrides.get_testing_overrides().get(op)
    parameters = inspect.signature(described).parameters.values() if described else ()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
