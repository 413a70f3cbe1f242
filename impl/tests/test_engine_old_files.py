"""Training goes on from what release 0.1 saved. Never write the files in saved/ again."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from engine_models import assert_same, assert_same_weights, rows, small_model, step
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tensorlaws_impl import offload

pytestmark = pytest.mark.lanes("cpu", "sim", "cuda")
SAVED = Path(__file__).parent / "saved"


def from_one_process(model, optimizer):
    saved = torch.load(SAVED / "offloaded-0.1.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def from_two_ranks(model, optimizer):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=SAVED / "two-ranks-0.1")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def plain_resumed(load, device, steps=0):
    """Plain torch from the same file. Training it anew would round as this processor does."""
    plain = small_model().to(device)
    optimizer = torch.optim.AdamW(plain.parameters())
    load(plain, optimizer)
    assert all(state["step"] == 2 for state in optimizer.state.values())
    assert len(optimizer.state) == len(list(plain.parameters()))
    for _ in range(steps):
        step(plain, optimizer, device)
    return plain


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("load", [from_one_process, from_two_ranks])
def test_training_resumes(device, load):
    model = small_model()
    optimizer = offload(model, device, 1024).optimizer(torch.optim.AdamW)
    load(model, optimizer)
    assert_same_weights(model, plain_resumed(load, device))
    step(model, optimizer, device)
    assert_same_weights(model, plain_resumed(load, device, steps=1))


def test_a_whole_model_loads_and_is_offloaded_again(device):
    model = torch.load(SAVED / "offloaded-0.1.pt", weights_only=False)["module"]
    offload(model, device, 1024)
    assert_same(model(rows(device)), plain_resumed(from_one_process, device)(rows(device)))
