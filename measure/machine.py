"""Identifies this machine by its hardware, since a host's name can change every night."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from typing import Any

from asv import machine as asv_machine
from asv import util

from longwatch.measure.target import checked_name
from longwatch.process import ChildFailed, call
from longwatch.results.errors import ResultsError
from longwatch.results.records import Machine


def this_machine(name: str | None = None, device: str | None = "auto") -> Machine:
    """Its label is `name`, $LONGWATCH_MACHINE, the name in asv's machine file, or else made from the hardware.

    `device` is the engine's argument, or None for another program, which need not use our torch.
    """
    found = hardware(device)
    name = name or os.environ.get("LONGWATCH_MACHINE") or _name_in_machine_file() or _derived_name(found)
    if not re.fullmatch(r"\w[\w .+@:-]{0,99}", name):
        raise ResultsError(f"Bad machine name {name!r}: it names a folder, so use up to 100 letters, digits and . _ -")
    return Machine.from_hardware(name, found)


def server_machine(name: str | None, *, is_local: bool) -> Machine:
    """Another machine's hardware is unknown, so its name alone identifies it."""
    if is_local:
        return this_machine(name, device=None)
    return Machine.from_hardware(checked_name(name, "--machine") or "remote", {})


def as_asv_machine(machine: Machine) -> Any:
    described = asv_machine.Machine()
    vars(described).update(asv_machine.Machine.get_defaults(), machine=machine.name)
    return described


def hardware(device: str | None = "auto") -> dict[str, Any]:
    """Only what changes speed. The size of memory is left out: what the kernel reports moves with its version."""
    cpu = util.get_cpu_info() or platform.processor() or platform.machine()
    return {
        "arch": platform.machine(),
        "cpu": " ".join(cpu.split()),
        # Virtual machines give one name to several generations of a CPU.
        "cpu_model": _cpu_model(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpus": _gpus(device),
    }


def _cpu_model() -> str:
    try:
        with open("/proc/cpuinfo") as file:
            first_cpu = file.read().partition("\n\n")[0]
    except OSError:
        return ""
    return "/".join(re.findall(r"(?m)^(?:cpu family|model|CPU implementer|CPU part)\s*: (.+)$", first_cpu))


def _gpus(device: str | None) -> list[str]:
    """Those that can be used, from the one that is used on."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device == "cpu" or visible in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    if device is not None:
        number = device.partition(":")[2]
        with suppress(ChildFailed):  # no torch
            return _gpus_of_torch(visible)[int(number) if number.isdecimal() else 0 :]
    try:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", *([f"--id={visible}"] if visible else [])]
        return sorted(subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines())
    except (OSError, subprocess.SubprocessError):
        return []


@cache
def _gpus_of_torch(visible: str | None) -> list[str]:
    """Asked in a child, since no fork of a process that has started CUDA can use it."""
    return call(_name_devices, timeout_s=120)


def _name_devices() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]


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
