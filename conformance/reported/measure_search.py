"""Search each subject until its first fault, and print the CPU time and the cases that it took.

The search runs in a forked process, keeps no failures and writes no scripts.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
import warnings

import torch
import torch._dynamo  # once, and not in each search's time

from tensorlaws import _targets
from tensorlaws._explore.memory import Memory
from tensorlaws._explore.search import Search, Task
from tensorlaws._explore.space import MACHINES
from tensorlaws._run.trials import open_trial


def search(task, seconds):
    memory, trial = Memory(), open_trial(task.target, task.lane, "explore")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for _ in Search(task, trial, memory, clock=time.process_time).run(seconds):
            if memory.explained:
                break
    found = next((fault.message[-200:] for fault in memory.faults.values()), "MISSED")
    print(f"{task.subject}: {time.process_time():.1f} s, {memory.cases} cases: {found}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", help="such as planted.py or planted.py:CatOfMany")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-steering", action="store_false", dest="steers")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for target, subject in (pair for each in args.targets for pair in _targets.load(each).items()):
        kind, options = subject._kind, {"seed": args.seed, "steers": args.steers, "scripts": False}
        task = Task(target, subject.name, kind, args.device, (MACHINES[kind].law,), **options)
        child = multiprocessing.get_context("fork").Process(
            target=search, args=(task, args.seconds)
        )
        child.start()
        child.join()


if __name__ == "__main__":
    main()
