"""`longwatch generate`: one answer from the engine, printed as it comes."""

import re
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Model
from longwatch.results.text import counted

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# All but tab and newline. A model can write anything, terminal escape codes included.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to answer; - reads standard input.")],
    model: Model = None,
    max_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    attn_type: Annotated[str, Option(metavar="TYPE", help="dense, sparse, adaptive, minference or a_shape.")] = "dense",
    kv_cache_dtype: Annotated[str, Option(metavar="TYPE", help="auto, fp8 or fp8_e5m2.")] = "auto",
    tensor_parallel_size: Annotated[
        int, Option(metavar="N", min=1, help="Ranks that share the model: GPUs, or processes on a CPU.")
    ] = 1,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    quantization: Annotated[str | None, Option(metavar="TYPE", help="Round the weights: int4, int8 or fp8.")] = None,
    load_format: Annotated[str, Option(metavar="NAME", help="auto, or dummy to make the weights up.")] = "auto",
) -> None:
    """Answer a prompt with the engine. The default model is SmolLM2-135M-Instruct."""
    from longwatch.engine.params import SamplingParams
    from longwatch.engine.streaming import stream_answer

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    steps = stream_answer(
        model or DEFAULT_MODEL,
        text,
        params,
        raw,
        attn_type=attn_type,
        kv_cache_dtype=kv_cache_dtype,
        quantization=quantization,
        load_format=load_format,
        tensor_parallel_size=tensor_parallel_size,
    )
    for piece, answer in steps:  # noqa: B007
        print(_CONTROL_CODES.sub("", piece), end="", flush=True)
    print()
    if answer.finish_reason == "length":
        print(
            f"Stopped at the limit, after {counted(len(answer.token_ids), 'token')}: see --max-tokens.", file=sys.stderr
        )
    if answer.finish_reason == "error":
        print(f"longwatch: {answer.error}", file=sys.stderr)
        raise Exit(1)
