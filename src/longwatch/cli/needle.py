"""`longwatch needle`. Its flags are MInference's, and each may be spelled with dashes or with underscores."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from longwatch.cli.options import Db, Jobs, MachineName


def _flag(name: str, metavar: str | None, text: str, *aliases: str, **rules: Any) -> Any:
    spellings = dict.fromkeys([name, name.replace("_", "-"), *aliases])
    return Option(*(f"--{spelling}" for spelling in spellings), metavar=metavar, help=text, **rules)


def needle(
    model: Annotated[
        str | None,
        _flag("model_name", "MODEL", "A hub name, a folder, or builtin:NAME.", "model", envvar="LONGWATCH_MODEL"),
    ] = None,
    url: Annotated[str | None, _flag("url", "URL", "Ask this OpenAI-compatible server instead of our engine.")] = None,
    task: Annotated[
        str, _flag("task", "NAME", "single, multikey, multivalue, multiquery, variables or frequent_words.")
    ] = "single",
    min_length: Annotated[int, _flag("min_length", "N", "The shortest prompt, in tokens.")] = 1000,
    max_length: Annotated[
        int | None, _flag("max_length", "N", "The longest. Default: 100,000, or the model's own if less.", min=1)
    ] = None,
    num_lengths: Annotated[int, _flag("lengths", "N", "How many lengths, evenly spaced.", min=1, max=1000)] = 15,
    num_depths: Annotated[int, _flag("depths", "N", "How many depths, from 0 to 100%.", min=1, max=101)] = 10,
    context_lengths: Annotated[str | None, _flag("context_lengths", "N,N", "These lengths instead.")] = None,
    depth_percents: Annotated[str | None, _flag("depth_percents", "P,P", "These depths instead.")] = None,
    rounds: Annotated[int, _flag("rounds", "N", "Repeats, each with a haystack of its own.", min=1)] = 3,
    jobs: Jobs = None,
    together: Annotated[bool, _flag("together", None, "Plant all depths in one haystack: one prefill.")] = False,
    haystack_file: Annotated[Path | None, _flag("haystack_file", "FILE", "Text, or JSON Lines with `text`.")] = None,
    attn_type: Annotated[str, _flag("attn_type", "TYPE", "dense, sparse, adaptive, minference or a_shape.")] = "dense",
    kv_cache_dtype: Annotated[str, _flag("kv_cache_dtype", "TYPE", "auto, fp8 or fp8_e5m2.")] = "auto",
    quantization: Annotated[str | None, _flag("quantization", "TYPE", "Round the weights: int4, int8 or fp8.")] = None,
    kv_cache_cpu: Annotated[bool, _flag("kv_cache_cpu", None, "Offload the KV cache.")] = False,
    pattern_path: Annotated[Path | None, _flag("pattern_path", "FILE", "A pattern file, for minference.")] = None,
    sparse_config: Annotated[str | None, _flag("sparse_config", "JSON", 'Such as {"mass": 0.9}.')] = None,
    device: Annotated[str, _flag("device", "NAME", "auto, cpu, cuda or cuda:N.")] = "auto",
    tensor_parallel_size: Annotated[
        int, _flag("tensor_parallel_size", "N", "Ranks that share the model: GPUs, or processes on a CPU.", min=1)
    ] = 1,
    chunk_size: Annotated[int | None, _flag("max_num_batched_tokens", "N", "A step's token budget.", min=1)] = None,
    extend_context: Annotated[bool, _flag("extend_context", None, "Allow lengths past the model's own.")] = False,
    max_tokens: Annotated[
        int | None, _flag("max_tokens", "N", "The longest answer. Default: the task's.", min=1)
    ] = None,
    output_path: Annotated[Path, _flag("output_path", "DIR", "For the result file and heatmap.")] = Path("needle"),
    run_name: Annotated[str | None, _flag("run_name", "NAME", "Default: made from settings and commit.")] = None,
    commit: Annotated[str | None, _flag("commit", "SHA", "What to file the results under. Default: HEAD.")] = None,
    project: Annotated[str | None, _flag("project", "NAME", "Default: the current folder's, or longwatch.")] = None,
    machine: MachineName = None,
    db: Db = None,
) -> None:
    """Hide a number in prompts of many lengths, at many depths, and ask the model for it; or set a harder task.

    The same command again measures only what is missing. Exits 1 if a job failed; a wrong answer is a result.
    """
    flags = dict(locals())  # each is a field of `Options`
    from longwatch.measure.needle.options import Options
    from longwatch.measure.needle.run import run_needle

    if not run_needle(Options(**flags), print):
        raise Exit(1)
