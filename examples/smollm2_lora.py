"""Fine-tune SmolLM2-135M from its files: int8 weights, LoRA and autocast, on the simulated device.

The same model is then trained without offloading. The exit status is 1 unless the losses are the
same and offloading took at most a quarter of the device memory. It needs transformers and torchao.
"""

import argparse
import gc
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorlaws.sim
from tensorlaws_impl import offload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The output layer takes 54 MiB, and one op needs all of it.
BUDGET = "56MiB"
# Little, since a CPU multiplies bfloat16 slowly.
TEXT, STEPS = "The engine evicts the chunk needed last.", 3


class LoRA(nn.Module):
    """A frozen linear layer, and a trained correction of low rank."""

    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def quantize_and_add_lora(model, device):
    """An offloaded model takes in the new weights and layers by itself."""
    model.requires_grad_(False)
    torch.manual_seed(0)
    for layer in tqdm(model.model.layers, "  quantizing", unit="layer"):
        quantize_(layer, Int8WeightOnlyConfig())
        attention = layer.self_attn
        attention.q_proj = LoRA(attention.q_proj).to(device)
        attention.v_proj = LoRA(attention.v_proj).to(device)
    return [param for param in model.parameters() if param.requires_grad]


def offloaded(folder, device):
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    handle = offload(model, device, BUDGET, weights=folder)
    trained = quantize_and_add_lora(model, device)
    return model, handle.optimizer(torch.optim.AdamW, trained, lr=1e-3)


def plain(folder, device):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    trained = quantize_and_add_lora(model, device)
    return model, torch.optim.AdamW(trained, lr=1e-3, foreach=False)


def train(build, folder, device):
    """The losses, and the device's own peak in MiB from the start of loading."""
    print(f"{build.__name__}:", flush=True)
    gc.collect()  # the model of the run before
    counters = torch.get_device_module(device)
    counters.reset_peak_memory_stats()
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    model, optimizer = build(folder, device)
    tokens = tokenizer(TEXT, return_tensors="pt")["input_ids"].to(device)
    for _ in (progress := tqdm(range(STEPS), "  training", unit="step")):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1])
    peak = counters.max_memory_allocated() / 2**20
    print(f"  peak {peak:.0f} MiB, losses", *(f"{loss:.5f}" for loss in losses))
    return losses, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["sim", "cuda"], default="sim")
    name = parser.parse_args().device
    device = tensorlaws.sim.install() if name == "sim" else torch.device(name)
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))

    losses, peak = train(offloaded, folder, device)
    plain_losses, plain_peak = train(plain, folder, device)
    errors = [abs(got - want) / want for got, want in zip(losses, plain_losses, strict=True)]
    checks = {
        "trains to the plain losses, within 1e-4": all(error <= 1e-4 for error in errors),
        f"takes {peak / plain_peak:.2f} of the plain peak, at most 0.25": peak <= plain_peak / 4,
    }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':>7}  {claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
