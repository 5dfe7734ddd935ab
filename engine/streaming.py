"""Answers one prompt with an engine of its own, piece by piece."""

from collections.abc import Iterator
from typing import Any

from longwatch.engine.errors import EngineError
from longwatch.engine.outputs import CompletionOutput
from longwatch.engine.params import SamplingParams
from longwatch.engine.source import resolve_model
from longwatch.engine.text.prompts import chat_prompt


def stream_answer(
    model: str, text: str, params: SamplingParams, raw: bool, **arguments: Any
) -> Iterator[tuple[str, CompletionOutput]]:
    """The text that each step adds, and the answer so far. `raw` leaves out the chat template; the rest is `LLM`'s."""
    if not text.strip():
        raise EngineError("The prompt is empty: give some text.")
    source = resolve_model(model, arguments.get("quantization"), arguments.get("load_format", "auto"))

    from longwatch.engine.llm import LLM  # and torch, once nothing is left to refuse

    llm = LLM(source.name, generation_config="vllm", verbose=False, **arguments)
    tokenizer = llm.get_tokenizer()
    use_template = not raw and getattr(tokenizer, "chat_template", True)
    prompt = chat_prompt([{"role": "user", "content": text}], tokenizer, True) if use_template else text
    llm.add_request("0", prompt, params)
    num_sent = 0
    while llm.has_unfinished_requests():
        for output in llm.step():
            answer = output.outputs[0]
            yield answer.text[num_sent:], answer
            num_sent = len(answer.text)
