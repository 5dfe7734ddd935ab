"""Identifies this machine by its hardware, since a host's name can change every night."""

import os
import platform
import re
import subprocess
from typing import Any

from asv import machine as asv_machine
from asv import util

from longwatch.measure.target import checked_name
from longwatch.results.errors import ResultsError
from longwatch.results.records import Machine


def this_machine(name: str | None = None) -> Machine:
    """Its label is `name`, $LONGWATCH_MACHINE, the name in asv's machine file, or else made from the hardware."""
    found = hardware()
    name = name or os.environ.get("LONGWATCH_MACHINE") or _name_in_machine_file() or _derived_name(found)
    if not re.fullmatch(r"\w[\w .+@:-]{0,99}", name):
        raise ResultsError(f"Bad machine name {name!r}: it names a folder, so use up to 100 letters, digits and . _ -")
    return Machine.from_hardware(name, found)


def server_machine(name: str | None, *, is_local: bool) -> Machine:
    """Another machine's hardware is unknown, so its name alone identifies it."""
    return this_machine(name) if is_local else Machine.from_hardware(checked_name(name, "--machine") or "remote", {})


def as_asv_machine(machine: Machine) -> Any:
    described = asv_machine.Machine()
    vars(described).update(asv_machine.Machine.get_defaults(), machine=machine.name)
    return described


def hardware() -> dict[str, Any]:
    """Only what changes speed. The size of memory is left out: what the kernel reports moves with its version."""
    cpu = util.get_cpu_info() or platform.processor() or platform.machine()
    return {
        "arch": platform.machine(),
        "cpu": " ".join(cpu.split()),
        # Virtual machines give one name to several generations of a CPU.
        "cpu_model": _cpu_model(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpus": _gpus(),
    }


def _cpu_model() -> str:
    try:
        with open("/proc/cpuinfo") as file:
            first_cpu = file.read().partition("\n\n")[0]
    except OSError:
        return ""
    return "/".join(re.findall(r"(?m)^(?:cpu family|model|CPU implementer|CPU part)\s*: (.+)$", first_cpu))


def _gpus() -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return sorted(subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines())
    except (OSError, subprocess.SubprocessError):
        return []


def _name_in_machine_file() -> str | None:
    """A project that used asv before keeps its results folder."""
    try:
        return asv_machine.MachineCollection.load(platform.node()).get("machine")
    except util.UserError:
        return None


def _derived_name(found: dict[str, Any]) -> str:
    cpu = re.sub(r"(?i)\((r|tm)\)|@.*|\b(cpu|processor|\d+-core)\b", "", found["cpu"])
    words = " ".join([cpu, f"{found['cores']}cpu", *found["gpus"][:1]])
    return "-".join(re.findall(r"[a-z0-9]+", words.lower()))[:100]
