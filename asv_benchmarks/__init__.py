"""The reference's benchmarks, which asv and scripts/bench_figures.py run.

Their workloads, counters, timer and gate are those of `tensorlaws._bench`. asv installs each commit
in turn, and all must meet the same workloads. So `tensorlaws` comes from this working tree, and
only `tensorlaws_impl` from the commit.

Each case runs in a fork of one process. So importing a module here must neither import the
reference nor touch CUDA: `build` does both, through `_lookup`.
"""

import os
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(_ROOT / "conformance"))
sys.path.append(str(_ROOT))  # asv finds this package in a way of its own, which ranks do not know
# A library may ask at import whether there is a GPU. Unless NVML answers, no fork can then use it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
