"""Loads the programs that tvmci built. A program is a dict with its `library` and its input's `shape`.

As a script, it reads a `base` and a `head` program for each name, and prints their ratios in this process.
"""

import json
import random
import statistics
import sys

import numpy as np
import tvm
import tvm_ffi

ROUND_COUNT = 5


def load_program(program):
    """Return the program's virtual machine, and an input."""
    vm = tvm.runtime.vm.VirtualMachine(tvm_ffi.load_module(program["library"]), tvm.cpu())
    x = tvm.runtime.tensor(np.random.default_rng(0).standard_normal(program["shape"], "float32"))
    return vm, x


def measure_ratio(programs_by_side):
    """Return head over base. The sides load in random order, after random padding, to vary the layout."""
    kept_alive = []
    timers = {}
    inputs = {}
    for side in random.sample(list(programs_by_side), 2):
        kept_alive.append(bytearray(random.randint(1_000, 60_000)))
        vm, inputs[side] = load_program(programs_by_side[side])
        kept_alive.append(vm)
        timers[side] = vm.time_evaluator("main", tvm.cpu(), number=1, repeat=3)
    ratios = []
    for _ in range(ROUND_COUNT):
        latencies_s = {side: timer(inputs[side]).median for side, timer in timers.items()}
        ratios.append(latencies_s["head"] / latencies_s["base"])
    return statistics.median(ratios)


if __name__ == "__main__":
    print(json.dumps({name: measure_ratio(programs) for name, programs in json.load(sys.stdin).items()}))
