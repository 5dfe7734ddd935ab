"""Whether `longwatch explain` names the function behind a fault that is planted in the engine, and how soon.

The trials run on the `gate` profile in a throwaway clone of HEAD, which is kept in FOLDER for the next time.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from command import longwatch
from trial_clone import BASE, clone_with

from longwatch.measure.demo.plants import LEAK, NOTHING, QUADRATIC_LOOP, Plant

_LIMIT_S = 120

KV_COPY = Plant(
    "engine/core/kv_cache.py",
    """
def back_up_layers(self, *arguments, prepare=KVCache.prepare):
    self.backup = [tensor.clone() for layer in self.layers for tensor in layer.tensors]
    return prepare(self, *arguments)


KVCache.prepare = back_up_layers
""",
)

# Decode steps replay this kernel natively, with no Python between it and the others.
SLOW_KERNEL = Plant(
    "kernels/cpu/decode.py",
    """
import numba

_attend_once = numba.njit(inline="always")(_attend_split._body)


@Kernel
def _attend_split(job: _attend_split._job_class, item: int, scratch) -> None:
    for _ in range(2):
        _attend_once(job, item, scratch)
""",
)


class Trial(NamedTuple):
    plant: Plant
    bench: str
    guilty: str | None


TRIALS = {
    "loop": Trial(QUADRATIC_LOOP, "time_to_first_token.*=16384", "count_shared_blocks"),
    "copy": Trial(KV_COPY, "peak_memory.*=16384", "back_up_layers"),
    "kernel": Trial(SLOW_KERNEL, "time_per_output_token.*=16384", "_attend_split"),
    "leak": Trial(LEAK, "memory_growth", "remember_prompt"),
    "nothing": Trial(NOTHING, "time_to_first_token.*=2048", None),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the clone and the flame graphs")
    parser.add_argument("--only", nargs="+", choices=list(TRIALS), help="default: all")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the faults are planted in the CPU's back end and memory
    clone = arguments.folder.absolute() / "clone"
    if not clone.exists():
        clone_with(clone, {name: trial.plant for name, trial in TRIALS.items()})
    verdicts = [_run_trial(clone, name) for name in arguments.only or TRIALS]
    return 0 if all(verdicts) else 1


def _run_trial(clone: Path, name: str) -> bool:
    plant, bench, guilty = TRIALS[name]
    flags = ("--profile=gate", f"--bench={bench}", "--format=json", f"--output={clone.with_name(name)}.html")
    done = longwatch("explain", BASE, f"trial-{name}", *flags, cwd=clone, exit_codes=[0])
    found = json.loads(done.output)
    first_three = [(one["file"], one["name"]) for one in found["functions"][:3]]
    is_right = (plant.file, guilty) in first_three if guilty else not found["is_clear"]
    print(f"{name}: {'right' if is_right else 'WRONG'} in {done.elapsed_s:.0f} s; {found['summary']}", flush=True)
    return is_right and done.elapsed_s < _LIMIT_S


if __name__ == "__main__":
    sys.exit(main())
