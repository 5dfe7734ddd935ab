"""`longwatch generate`: one answer from the engine, printed as it comes."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from longwatch.cli.options import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to answer; - reads standard input.")],
    model: Model = None,
    max_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    attn_type: Annotated[str, Option(metavar="TYPE", help="dense, sparse, minference or a_shape.")] = "dense",
    kv_cache_dtype: Annotated[str, Option(metavar="TYPE", help="auto, fp8 or fp8_e5m2.")] = "auto",
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
) -> None:
    """Answer a prompt with the engine. The default model is SmolLM2-135M-Instruct."""
    from longwatch.engine.errors import EngineError
    from longwatch.engine.params import SamplingParams
    from longwatch.engine.source import resolve_model
    from longwatch.engine.text.prompts import chat_prompt

    # Whatever can be refused without torch is refused first.
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    if not text.strip():
        raise EngineError("The prompt is empty: give some text.")
    source = resolve_model(model or DEFAULT_MODEL)

    from longwatch.engine.llm import LLM

    llm = LLM(source.name, attn_type=attn_type, kv_cache_dtype=kv_cache_dtype, verbose=False)
    tokenizer = llm.get_tokenizer()
    use_template = not raw and getattr(tokenizer, "chat_template", True)
    llm.add_request(
        "0", chat_prompt([{"role": "user", "content": text}], tokenizer, True) if use_template else text, params
    )
    num_shown = 0
    while llm.has_unfinished_requests():
        for output in llm.step():
            answer = output.outputs[0]
            # A model can write anything, terminal escape codes included.
            print("".join(c for c in answer.text[num_shown:] if c in "\n\t" or not _is_control(c)), end="", flush=True)
            num_shown = len(answer.text)
    print()
    if answer.finish_reason == "length":
        print(f"Stopped at the limit, after {len(answer.token_ids)} tokens: see --max-tokens.", file=sys.stderr)
    if answer.finish_reason == "error":
        print(f"longwatch: {answer.error}", file=sys.stderr)
        raise Exit(1)


def _is_control(character: str) -> bool:
    return character < " " or "\x7f" <= character <= "\x9f"
