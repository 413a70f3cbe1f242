"""Train with the weights, gradients and optimizer state shared out among several ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded.py checkpoint
    torchrun --standalone --nproc-per-node 3 examples/sharded.py checkpoint

The second run resumes from the first one's checkpoint, on another number of ranks. Each run checks
its losses against one plain process on the whole batch, and exits with 1 if they differ.
"""

import argparse
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tensorlaws_impl import offload

WIDTH, ROWS_PER_RANK, STEPS = 128, 4, 5


def build():
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, folder):
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def step(model, optimizer, rows):
    loss = (model(rows) - rows.tanh()).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main():
    parser = argparse.ArgumentParser(description="Run this with torchrun.")
    parser.add_argument("folder", type=Path, help="where the checkpoint is, or is to go")
    folder = parser.parse_args().folder

    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    # A rank waits this long for one that has stalled.
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    model, plain = build(), build().to(device)
    handle = offload(model, device, "256KiB", group=dist.group.WORLD)
    optimizer = handle.optimizer(torch.optim.AdamW, lr=1e-3)
    plain_optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-3)
    if (folder / ".metadata").exists():
        resume(model, optimizer, folder)
        resume(plain, plain_optimizer, folder)

    agrees = True
    for _ in range(STEPS):
        batch = torch.randn(ranks * ROWS_PER_RANK, WIDTH).to(device)  # the same on every rank
        loss = step(model, optimizer, batch.chunk(ranks)[rank]) / ranks
        dist.all_reduce(loss)
        plain_loss = step(plain, plain_optimizer, batch)
        agrees &= torch.allclose(loss, plain_loss, rtol=1e-4)
        if rank == 0:
            print(f"loss {loss:.6f}, and in one plain process {plain_loss:.6f}")

    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    if rank == 0:
        whole = 2 * sum(p.nbytes for p in plain.parameters())
        print(f"each rank kept {handle.stats.host_bytes} of {whole} bytes of weights and gradients")
    dist.destroy_process_group()
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
