"""Looks for what makes timing noisy."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from longwatch.measure.doctor.finding import Finding, warning

_BUSY_CORES = 0.25


def find_disturbances(system: Path = Path("/sys")) -> list[Finding]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    percents = psutil.cpu_percent(interval=0.5, percpu=True)
    busy_cores = sum(percents[core] for core in cores if core < len(percents)) / 100
    found = [*_competition(len(cores), busy_cores, system), *_changing_clock(system)]
    return found or [Finding("timing", f"{len(cores)} idle cores, and no setting that is known to add noise")]


def _competition(num_cores: int, busy_cores: float, system: Path) -> Iterator[Finding]:
    if busy_cores > _BUSY_CORES:
        yield warning("timing", f"other work keeps {busy_cores:.1f} of {num_cores} cores busy", "stop it for a run")
    quota, _, period = _read(system / "fs/cgroup/cpu.max").partition(" ")
    if quota.isdigit() and (allowed := int(quota) / int(period)) < num_cores:
        detail = f"a quota of {allowed:g} cores pauses the threads of all {num_cores}"
        yield warning("timing", detail, "give the container whole cores instead, as with docker's --cpuset-cpus")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        if (threads := os.environ.get(name, "")).isdecimal() and int(threads) > num_cores:
            yield warning("timing", f"{name} asks for {threads} threads on {num_cores} cores", f"unset {name}")


def _changing_clock(system: Path) -> Iterator[Finding]:
    cpu = system / "devices/system/cpu"
    if governors := {_read(path) for path in cpu.glob("cpu*/cpufreq/scaling_governor")} - {"performance", ""}:
        fix = "sudo cpupower frequency-set --governor performance"
        yield warning("timing", f"the {min(governors)} governor changes the clock with the load", fix)
    for switch, on, off in ((cpu / "cpufreq/boost", "1", "0"), (cpu / "intel_pstate/no_turbo", "0", "1")):
        if _read(switch) == on:
            yield warning("timing", "turbo changes the clock with the temperature", f"echo {off} | sudo tee {switch}")
    if "Discharging" in map(_read, system.glob("class/power_supply/BAT*/status")):
        yield warning("timing", "the machine runs on its battery", "plug it in")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
