"""Ops that ``torch.nn`` calls off the CPU and that have no CPU kernel."""

from typing import Any

import torch

from tensorlaws._private import sim as private
from tensorlaws.sim._registry import library, register

Tensor = torch.Tensor


def register_all() -> None:
    for name, cell in (("_thnn_fused_lstm_cell", _lstm_cell), ("_thnn_fused_gru_cell", _gru_cell)):
        register(name, cell)
        # Autograd follows the ops inside, so the fused backward ops are never called.
        library().impl(name, cell, "AutogradPrivateUse1")
    register("_nested_tensor_from_mask_left_aligned", _never_nest)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@private.hide_from_compiler
def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    with private.no_torch_function():
        gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
        admit, forget, candidate, output = gates.chunk(4, 1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return output.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


@private.hide_from_compiler
def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    with private.no_torch_function():
        input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, 1)
        hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
        reset = (input_reset + hidden_reset).sigmoid()
        update = (input_update + hidden_update).sigmoid()
        new = (input_new + reset * hidden_new).tanh()
        return (hidden - new) * update + new, hidden.new_empty(0)


def _never_nest(*args: Any) -> bool:
    """Keep ``nn.TransformerEncoder`` off its nested-tensor path, which sim lacks."""
    return False
