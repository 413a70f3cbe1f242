"""Print, as one line of JSON, the machine and the reference's subjects. gpu_run.py runs this."""

import json
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tensorlaws import TensorSubject
from tensorlaws._core.errors import UsageError
from tensorlaws._core.lane import open_lane
from tensorlaws._core.subject import Subject
from tensorlaws_impl import subjects


def machine(lane: str) -> dict[str, Any]:
    found: dict[str, Any] = {
        "hardware": "no GPU (a rehearsal on sim)",
        "gpus": [],
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "tensorlaws": next((d.version for d in metadata.distributions(name="tensorlaws")), None),
    }
    if lane == "cuda":
        gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
        driver = Path("/proc/driver/nvidia/version")
        found |= {
            "hardware": f"{len(gpus)} x {gpus[0].name}",
            "gpus": [f"{g.name}, sm_{g.major}{g.minor}, {g.total_memory >> 20} MiB" for g in gpus],
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "driver": driver.read_text().splitlines()[0] if driver.exists() else None,
        }
    return found


def part_of(subject: Subject) -> str:
    if max(getattr(subject, "ranks", ()), default=1) > 1:
        return "ranks"
    if isinstance(subject, TensorSubject):
        return "dataless" if subject.unwrap is None else "tensors"
    return "engine"


def probe(lane: str) -> dict[str, Any]:
    # A torch that was built for other GPUs finds the device, and fails only at its first kernel.
    torch.ones(2, device=open_lane(lane).device).sum().item()
    by_part: dict[str, list[str]] = {"engine": [], "ranks": [], "tensors": [], "dataless": []}
    for subject in vars(subjects).values():
        if isinstance(subject, Subject):
            by_part[part_of(subject)].append(f"{subjects.__name__}:{subject.name}")
    return {"machine": machine(lane), "subjects": by_part}


if __name__ == "__main__":
    try:
        print(json.dumps(probe(sys.argv[1])))
    except UsageError as error:
        sys.exit(str(error))
