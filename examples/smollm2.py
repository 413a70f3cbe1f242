"""Generate and train with SmolLM2-135M on the simulated accelerator, in a fraction of its size.

Each run is compared with the plain model's, and the exit status is 1 if one differs. It needs
`pip install "tensorlaws[transformers]"`, and about 4 GiB of host memory.
"""

import argparse
import gc
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorlaws.sim
from tensorlaws_impl import offload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and what is it known for?"
TEXTS = [
    "A chunk is a flat run of bytes that moves between host and device as one.",
    "The engine evicts the chunk that it will need furthest in the future.",
    "Gradients are chunked too, and they count against the same budget.",
    "The optimizer keeps its state on the host, where there is room for it.",
    "A view of a parameter owns no memory, so it cannot outlive its chunk.",
]


def load(device, budget):
    """The model and its handle. With no budget, the plain model on the device and None."""
    gc.collect()  # the model of the run before
    torch.get_device_module(device).reset_peak_memory_stats()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if budget is None:
        return model.to(device), None
    return model, offload(model, device, budget)


def peak_mib(device):
    return torch.get_device_module(device).max_memory_allocated() / 2**20


def generate(tokenizer, device, budget=None):
    model, _ = load(device, budget)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt.to(device), max_new_tokens=16, do_sample=False)
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
    print(f"{budget or 'plain':>7}  peak {peak_mib(device):5.0f} MiB  {tokenizer.decode(tokens)!r}")
    return tokens, peak_mib(device)


def train(tokenizer, device, budget=None):
    model, handle = load(device, budget)
    if handle is None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)
    else:
        optimizer = handle.optimizer(torch.optim.AdamW, lr=1e-4)
    losses = []
    for text in TEXTS:
        tokens = tokenizer(text, return_tensors="pt")["input_ids"].to(device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    shown = " ".join(f"{loss:.5f}" for loss in losses)
    print(f"{budget or 'plain':>7}  peak {peak_mib(device):5.0f} MiB  losses {shown}")
    return losses, peak_mib(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["sim", "cuda"], default="sim")
    name = parser.parse_args().device
    device = tensorlaws.sim.install() if name == "sim" else torch.device(name)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    plain_tokens, plain_peak = generate(tokenizer, device)
    tokens, peak = generate(tokenizer, device, "160MiB")
    checks = {
        "generates the plain model's tokens": tokens == plain_tokens,
        "generates with under half of the plain peak": peak < plain_peak / 2,
    }
    plain_losses, plain_peak = train(tokenizer, device)
    losses, peak = train(tokenizer, device, "256MiB")
    errors = [abs(got - want) / want for got, want in zip(losses, plain_losses, strict=True)]
    checks["trains to the plain losses, within 1e-4"] = all(error <= 1e-4 for error in errors)
    checks["trains with at most a third of the plain peak"] = peak <= plain_peak / 3

    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':>7}  {claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
