"""Turns prompts and conversations into checked token ids."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from longwatch.engine.errors import EngineError
from longwatch.engine.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]


def read_prompt(prompt: Prompt, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[str | None, list[int]]:
    """A prompt's text, if it has any, and its token ids."""
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    if not isinstance(prompt, Mapping) or not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise EngineError(f'A prompt is a string or {{"prompt_token_ids": [...]}}, not {str(prompt)[:60]}.')
    text = prompt.get("prompt")
    token_ids = prompt["prompt_token_ids"] if "prompt_token_ids" in prompt else _encode(text, tokenizer, True)
    try:
        checked = array("q", iter(token_ids)).tolist()
    except (TypeError, OverflowError):
        raise EngineError("prompt_token_ids must be a list of whole numbers.") from None
    if not checked:
        raise EngineError("The prompt is empty: give it at least one token.")
    for token in (min(checked), max(checked)):
        if not 0 <= token < vocab_size:
            raise EngineError(f"The token id {token} is outside the model's vocabulary, 0 to {vocab_size - 1}.")
    return text, checked


def chat_prompt(conversation: Conversation, tokenizer: Tokenizer | None, add_generation_prompt: bool) -> Prompt:
    if not isinstance(conversation, list | tuple) or not conversation or not all(map(_is_message, conversation)):
        raise EngineError('A conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    if tokenizer is None:
        raise EngineError("This model has no tokenizer, so it cannot chat: add its tokenizer files to the folder.")
    try:
        text = tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=add_generation_prompt)
    except Exception as error:  # a template may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise EngineError(f"The model's chat template cannot be applied ({cause}): use a plain prompt.") from None
    # The template has written the start token, if the model has one.
    return {"prompt": text, "prompt_token_ids": _encode(text, tokenizer, False)}


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _encode(text: object, tokenizer: Tokenizer | None, add_special_tokens: bool) -> list[int]:
    if not isinstance(text, str):
        raise EngineError(f"A prompt's text must be a string, not {type(text).__name__}.")
    if tokenizer is None:
        raise EngineError('This model has no tokenizer: give the prompt as {"prompt_token_ids": [...]}.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise EngineError(f"The prompt is not valid Unicode at character {error.start}: save it as UTF-8.") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)
