"""What the state laws leave open: the kinds of error, and the counts of bytes."""

import copy

import pytest
import torch

from tensorlaws_impl import StatefulTensor, TensorState


def test_states_keep_their_numbers():
    numbers = {state.name: state.value for state in TensorState}
    assert numbers == {"FREE": 0, "HOLD": 1, "HOLD_AFTER_FWD": 2, "HOLD_AFTER_BWD": 3, "COMPUTE": 4}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.trans_state("x"), TypeError, "TensorState"),
        (lambda s: s.reset_payload("x"), TypeError, "torch.Tensor"),
        (lambda s: s.copy_payload(torch.ones(4)), ValueError, "4 values"),
        (lambda s: s.move_to("meta"), RuntimeError, "COMPUTE"),
        (lambda s: s.to("cpu"), RuntimeError, "move_to"),
        (lambda s: s.to_("cpu"), RuntimeError, "move_to"),
    ],
)
def test_a_refusal_says_why(call, error, words):
    payload = torch.ones(3)
    holder = StatefulTensor(payload, TensorState.COMPUTE)
    with pytest.raises(error, match=words):
        call(holder)
    assert holder.payload is payload and holder.state is TensorState.COMPUTE


def test_a_copy_is_counted_while_it_lives():
    def counted():
        return StatefulTensor.live_bytes("meta", TensorState.HOLD_AFTER_BWD)

    holder = StatefulTensor(torch.ones(5, device="meta"), TensorState.HOLD_AFTER_BWD)
    before = counted()
    twin = copy.deepcopy(holder)
    assert counted() == before + 20
    del twin
    assert counted() == before
