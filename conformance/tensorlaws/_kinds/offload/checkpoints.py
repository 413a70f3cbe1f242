"""How a model and its optimizer are saved and loaded, unless the adapter says otherwise."""

from pathlib import Path
from typing import Any

import torch
from torch import nn


def save_plain(model: nn.Module, optimizer: Any, folder: Path) -> None:
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "plain.pt")


def load_plain(model: nn.Module, optimizer: Any, folder: Path) -> None:
    of_model, of_optimizer = torch.load(folder / "plain.pt")
    model.load_state_dict(of_model)
    optimizer.load_state_dict(of_optimizer)


def save_distributed(model: nn.Module, optimizer: Any, folder: Path) -> None:
    from torch.distributed.checkpoint import save  # slow to import, and only ranks need it
    from torch.distributed.checkpoint.state_dict import get_state_dict

    of_model, of_optimizer = get_state_dict(model, optimizer)
    save({"model": of_model, "optimizer": of_optimizer}, checkpoint_id=folder)


def load_distributed(model: nn.Module, optimizer: Any, folder: Path) -> None:
    from torch.distributed.checkpoint import load
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    of_model, of_optimizer = get_state_dict(model, optimizer)
    both: dict[str, Any] = {"model": of_model, "optimizer": of_optimizer}
    load(both, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=both["model"], optim_state_dict=both["optimizer"]
    )
