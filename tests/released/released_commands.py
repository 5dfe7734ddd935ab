"""Runs commands as a user does. `record_release.py` and the tests share them, so both ask the same of Longwatch."""

import io
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing, contextmanager, redirect_stderr, redirect_stdout
from hashlib import sha256
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock
from urllib.parse import urlsplit

from mock_endpoint import Mock

from longwatch.cli import main

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).parents[2]
LONGWATCH = [sys.executable, "-P", "-c", "import sys, longwatch.cli; sys.exit(longwatch.cli.main())"]
NEEDLE = "needle --model_name builtin:lookup --context-lengths 256 --rounds 1 --attn_type sparse --commit v1"
LOAD = "--context-length 32 --output-tokens 4 --repeats 2"
SHORT_PEER_CASES, LONG_PEER_CASES = "prefill-512,decode-512", "sparse-8000,memory-8000"
RUNNER = {"LONGWATCH_MACHINE": "runner"}


def environment(**variables):
    """Without the developer's own settings, and without a GPU, which would be another machine."""
    kept = {name: value for name, value in os.environ.items() if not re.match("LONGWATCH_(?!CACHE)|OPENAI_", name)}
    return kept | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | variables


def longwatch(folder, command, exits=0, **variables):
    """The output of a command that is run in this process."""
    with (
        chdir(folder),
        mock.patch.dict(os.environ, environment(**variables), clear=True),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as messages,
    ):
        code = main(command.split())
    assert code == exits, f"longwatch {command}\n{messages.getvalue()}{output.getvalue()}"
    return output.getvalue()


def in_subprocess(folder, command, exits=0, program=LONGWATCH, **variables):
    """For commands that set up asv or torch for the whole of their process."""
    done = subprocess.run(
        [*program, *command.split()],
        cwd=folder,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == exits, f"{command}\n{done.stderr}{done.stdout}"
    return done


@contextmanager
def serving(folder, command, **variables):
    """The URL of `serve` or `dashboard`, on a free port."""
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*LONGWATCH, *command.split(), "--port", "0"]
        process = subprocess.Popen(arguments, cwd=folder, env=environment(**variables), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 300
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)\D", said := Path(log.name).read_text())):
                assert process.poll() is None and time.monotonic() < deadline, said
                time.sleep(0.05)
            yield found[1]
        finally:
            process.terminate()
            process.wait(60)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def restore_database(folder):
    with closing(sqlite3.connect(folder / "longwatch.db")) as database:
        database.executescript((DATA / "database.sql").read_text("utf-8"))


def measure_suites(folder):
    """Outside a repository `run` measures the installed package, with or without edits."""
    (folder / "every-suite.toml").write_text((DATA / "every-suite.toml").read_text())
    in_subprocess(folder, "run --profile every-suite.toml", **RUNNER)


def measure_needle(folder, version):
    """This and the next two use every setting that becomes a parameter of a series."""
    (folder / "patterns.json").write_text((DATA / "patterns.json").read_text())
    command = (
        "needle --model_name builtin:lookup --context-lengths 256 --depth-percents 12.5,100 --rounds 1 --device cpu"
        ' --attn_type minference --pattern_path patterns.json --sparse_config {"min_length":4096}'
        " --kv_cache_dtype fp8 --kv_cache_cpu --max_num_batched_tokens 512"
    )
    longwatch(folder, f"{command} --project engine --commit {version}", **RUNNER)


def measure_needle_on_a_server(folder, version):
    (folder / "haystack.txt").write_text("The grass is green. The sky is blue. The sun is yellow. " * 40)
    flags = f"--context-lengths 256 --depth-percents 25,50 --rounds 2 --project server --commit {version}"
    unusual = "--together --haystack-file haystack.txt --max-tokens 8"
    with Mock().in_thread() as url:
        longwatch(folder, f"needle --url {url} {flags}", **RUNNER)
        longwatch(folder, f"needle --url {url}/v1/completions {flags} {unusual}", **RUNNER)


def measure_load(folder, version):
    flags = f"{LOAD} --project server --commit {version}"
    unusual = (
        "--requests 2 --request-rate 200 --max-concurrency 2 --seed 1 --shared-prefix 16 --chat --turns 2"
        ' --turn-tokens 16 --no-ignore-eos --extra-body {"top_k":1} --remote --machine far'
    )
    with Mock().beside_command() as url:
        longwatch(folder, f"load {url} {flags} --pid {os.getpid()}", **RUNNER)
        longwatch(folder, f"load {url} {flags} {unusual}", **RUNNER)


def measure_peers(folder, cases):
    _write_checkpoint(folder / "tiny")
    command = f"peers --model tiny --against transformers --repeats 1 --threads 1 --cases {cases}"
    in_subprocess(folder, command, **RUNNER)


def _write_checkpoint(folder):
    """A Llama with random weights, and the head shapes of builtin:tiny, whose kernels it can share."""
    import torch
    from safetensors.torch import save_file

    shapes = {"self_attn.q_proj": (256, 64), "self_attn.k_proj": (128, 64), "self_attn.v_proj": (128, 64)}
    shapes |= {"self_attn.o_proj": (64, 256), "mlp.gate_proj": (64, 64), "mlp.up_proj": (64, 64)}
    shapes |= {"mlp.down_proj": (64, 64), "input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (258, 64), "model.norm": (64,), "lm_head": (258, 64)}
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"{name}.weight": torch.randn(shape, generator=generator) / 8 if len(shape) == 2 else torch.ones(shape)
        for name, shape in shapes.items()
    }
    config = {"model_type": "llama", "vocab_size": 258, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))


def import_history(folder):
    """Twelve commits, c0 to c11. At c6 attention slows down, a counter grows, a benchmark fails and torch changes."""
    rows = []
    for number in range(12):
        is_late, jitter = number >= 6, 1 + (number % 3 - 1) / 1000
        run = {"project": "toy", "commit": f"c{number}", "date": f"2026-01-{number + 1:02}T00:00:00+00:00"}
        run |= {"run": f"run-{number}", "machine": "runner"}
        info = {"run_info": {"packages": {"torch": "2.1" if is_late else "2.0"}, "subject": f"Change {number}"}}
        for length in (1000, 4000):
            attention = length / 1000 * (2 if is_late else 1) * jitter
            for name, kind, unit, value in (
                ("prefill", "latency", "seconds", attention + 1),
                ("prefill.attention", "phase", "seconds", attention),
                ("prefill.other", "phase", "seconds", 1),
                ("steps", "counter", "count", 3 if is_late else 2),
            ):
                metric = {"benchmark": f"toy.{name}", "suite": "toy", "name": name, "kind": kind, "unit": unit}
                rows.append(run | info | metric | {"params": {"context_length": length}, "value": value})
                info = {}
        failure = {"value": None, "status": "failed", "reason": "out of memory"}
        rows.append(run | {"benchmark": "large", "unit": "seconds"} | (failure if is_late else {"value": jitter}))
    (folder / "history.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    longwatch(folder, "import history.jsonl")


def asv_project(folder):
    """Someone else's asv project, with the plugin. Returns its two commits; the second is twice as slow."""

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()

    conf = {"version": 1, "project": "plain", "repo": ".", "branches": ["HEAD"], "environment_type": "checkout"}
    (folder / "asv.conf.json").write_text(json.dumps(conf | {"plugins": [".longwatch.results.asv_plugin"]}))
    (folder / ".gitignore").write_text(".asv\nenv\nresults\n*.db*\n__pycache__\n")
    (folder / "benchmarks").mkdir()
    (folder / "benchmarks/__init__.py").touch()
    (folder / "benchmarks/work.py").write_text(
        "def track_cost(size):\n    import plain\n    return plain.COST * size\n\n"
        "track_cost.params, track_cost.param_names = [2], ['size']\n"
        "track_cost.unit, track_cost.version = 'seconds', 'first'\n"
    )
    git("init", "--quiet")
    commits = []
    for cost in (5, 10):
        (folder / "plain.py").write_text(f"COST = {cost}\n")
        git("add", "--all")
        git("commit", "--message", f"Cost {cost}")
        commits.append(git("rev-parse", "HEAD"))
    return commits


def discover(folder, **variables):
    """What asv finds in `benchmarks/`, with nothing measured."""
    import asv

    benchmarks = ROOT / json.loads((ROOT / "asv.conf.json").read_text())["benchmark_dir"]
    program = [sys.executable, Path(asv.__file__).with_name("benchmark.py"), "discover", benchmarks]
    in_subprocess(folder, "found.json", program=program, ASV_CONF_DIR=str(folder), **variables)
    return json.loads((folder / "found.json").read_text())


def cells_by_suite(benchmarks):
    return {one["name"].partition(".")[0]: one["params"][0] for one in benchmarks}


def unit_and_version(benchmark):
    return {"unit": benchmark["unit"], "version": benchmark["version"].replace(prose_hash(), "PROSE")}


def prose_hash():
    """The release's hash of CPython's help text, which is part of a version and differs from Python to Python."""
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return sha256(" ".join(dict.fromkeys(filter(None, paragraphs))).encode()).hexdigest()[:8]


def http(url, body=None, key=None, method=None):
    """The status and the text. No proxy is used, and no redirect is followed."""
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(HTTPConnection(parts.netloc, timeout=300)) as connection:
        path = url.partition(parts.netloc)[2]
        connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
