"""Runs `longwatch import` as a user does, and reads back what it stored."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from longwatch.cli import main

SAMPLES = Path(__file__).parent / "import_samples"
A, B, C = "a" * 40, "b" * 40, "c" * 40


@dataclass
class Longwatch:
    folder: Path
    capsys: pytest.CaptureFixture
    out: str = ""
    err: str = ""

    def run(self, *arguments):
        code = main([str(argument) for argument in arguments])
        self.out, self.err = self.capsys.readouterr()
        return code

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def load(self, *arguments):
        """Imports, and returns everything that the database then holds."""
        assert self.run("import", *arguments) == 0, self.err
        return self.rows()

    def rows(self, *arguments):
        out, err = self.out, self.err
        self.run("export", *arguments)
        rows, self.out, self.err = [json.loads(line) for line in self.out.splitlines()], out, err
        return rows

    def verdicts(self, base, head):
        self.run("compare", base, head, "--format", "json")
        return {row["benchmark"]: row["verdict"] for row in json.loads(self.out)["rows"]}


@pytest.fixture(name="lw")
def longwatch_in_an_empty_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LONGWATCH_DB", "LONGWATCH_MACHINE"):
        monkeypatch.delenv(name, raising=False)
    return Longwatch(tmp_path, capsys)


def pick(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


# SGLang and TensorRT-LLM were not run for these: they follow the shape that their benchmark scripts write.
def sglang(length=1024, slowdown=1, completed=100, **more):
    return {
        **{"backend": "sglang", "dataset_name": "random", "request_rate": float("inf"), "max_concurrency": 8},
        **{"random_input_len": length, "random_output_len": 64, "random_range_ratio": 1.0, "completed": completed},
        **{"duration": length * slowdown / 100, "total_input_tokens": completed * length, "concurrency": 7.7},
        **{"total_output_tokens": 64 * completed, "total_output_tokens_retokenized": 63 * completed},
        **{"request_throughput": 10_000 / length / slowdown, "output_throughput": 640_000 / length / slowdown},
        **{"median_ttft_ms": length * slowdown / 10, "p99_e2e_latency_ms": length * slowdown, **more},
    }


def trtllm(concurrency):
    return {
        "engine": {"model": "org/m", "version": "1.2", "backend": "Pytorch", "dtype": "bfloat16", "quantization": None},
        "machine": {"name": "A card"},
        "world_info": {"tp_size": 2, "pp_size": 1, "world_size": 2, "max_batch_size": 64, "issue_rate": concurrency},
        "request_info": {"num_requests": 200, "avg_num_concurrent_requests": concurrency, "avg_output_length": 29.5},
        "performance": {"total_latency_ms": 9000 / concurrency, "system_output_throughput_tok_s": 50 * concurrency}
        | {"request_latency_percentiles_ms": {"p50": 700.0, "p99": 950.0, "average": 720.0}},
        "streaming_metrics": {
            "avg_ttft_ms": 90.0,
            "ttft_percentiles": {"p50": 80.0},
            "tpot_percentiles": {"p99": 21.0},
        },
        "dataset": {"avg_isl": 2000, "avg_osl": 32},
    }
