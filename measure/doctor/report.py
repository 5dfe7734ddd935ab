"""Prints the doctor's findings."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from longwatch.measure.doctor.finding import Finding
from longwatch.measure.doctor.sensitivity import PERCENTS, Noise
from longwatch.results.text import one_line, plain_table
from longwatch.results.units import format_value


def finding_text(finding: Finding) -> str:
    line = f"{finding.level:<9}{finding.check:<10}{one_line(finding.detail)}"
    return f"{line}\n{'':<19}Fix: {one_line(finding.fix)}" if finding.fix else line


def noise_text(noise: Noise) -> str:
    rows = [
        [one.method, f"{one.percent}%" if one.percent else f"over {PERCENTS[-1]}%", f"{one.false_alarms:.0%}"]
        for one in noise.visible
    ]
    lines = [
        f"Noise: fixed work takes {format_value(noise.sample_s, 'seconds')}, ±{noise.sample_spread_percent:.1f}% from"
        f" sample to sample and ±{noise.process_spread_percent:.1f}% among {noise.num_processes} processes.",
        *plain_table(["Method", "Regression seen 9 times in 10", "False alarms"], rows, indent="  "),
        "A machine can drift more between nights than it did just now. Only `compare --run` is immune to that.",
    ]
    return "\n".join(lines)


def report_json(findings: Sequence[Finding], noise: Noise | None) -> str:
    return json.dumps({"findings": list(map(asdict, findings)), "noise": noise and asdict(noise)}, indent=2)
