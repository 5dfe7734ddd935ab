"""Reads the body of a completion or chat request. What the engine cannot honour is refused, never ignored."""

import sys
from codecs import BOM_UTF8
from typing import Annotated, Any
from uuid import uuid4

import msgspec
from msgspec import Meta

from longwatch.engine.errors import EngineError
from longwatch.engine.params import SamplingParams
from longwatch.server.errors import ApiError
from longwatch.server.limits import MAX_ANSWER_BYTES, token_bytes
from longwatch.server.messages import CompletionRequest, StreamOptions
from longwatch.server.settings import ServerSettings

_COMPLETION_TOKENS = 16
_LEAST_TOP_P = 1e-12  # OpenAI allows 0, which keeps the likeliest token alone
_Count = Annotated[int, Meta(ge=1)]
_NumLogprobs = Annotated[int, Meta(ge=0, le=20)]
# Stops are searched for at every token, in the loop that all requests share.
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
_SAMPLING: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=1e6)],
    "top_p": Annotated[float, Meta(ge=0, le=1)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "presence_penalty": Annotated[float, Meta(ge=-2, le=2)],
    "frequency_penalty": Annotated[float, Meta(ge=-2, le=2)],
    "repetition_penalty": Annotated[float, Meta(gt=0, le=1e6)],
    "logit_bias": Annotated[dict[Annotated[int, Meta(ge=0)], float], Meta(max_length=1024)],
    "top_k": Annotated[int, Meta(ge=-1)],
    "seed": Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)],
    "stop": _Stop | Annotated[list[_Stop], Meta(max_length=64)],
    "stop_token_ids": Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=1024)],
    "ignore_eos": bool,
    "skip_special_tokens": bool,
}
# Labels and hints, which change no answer.
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# Parameters that the engine lacks, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("echo", "store", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "min_tokens": (0,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_PLAIN_TYPES = (("type", "text"), ("type", "message"))


class _Fields:
    """Each field is taken once, and null is the same as absent. What is left over was not understood."""

    def __init__(self, body: bytes | bytearray) -> None:
        try:
            fields = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=dict)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            message = f"The body must be a JSON object in valid Unicode, without lone surrogates ({error})."
            raise ApiError(400, message, code="invalid_json") from None
        self._left = {name: value for name, value in fields.items() if value is not None and name not in _HARMLESS}

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # some languages write 16 as 16.0
            value = int(value)
        return _convert(value, kind, name)

    def refuse_rest(self) -> None:
        for name, value in self._left.items():
            if value not in (neutral := _NEUTRAL.get(name, ())):
                fix = f", or set it to {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
                message = f"The parameter {name[:80]!r} is not supported: leave it out{fix}."
                raise ApiError(400, message, name[:80], "unsupported_parameter")


def parse_request(body: bytes | bytearray, is_chat: bool, settings: ServerSettings) -> CompletionRequest:
    fields = _Fields(body)
    check_model(fields.take("model", str) or settings.model_name, settings)
    echo = not is_chat and fields.take("echo", bool, False)
    length = Annotated[int, Meta(ge=0)] if echo else _Count
    max_tokens = fields.take("max_completion_tokens", length, fields.take("max_tokens", length))
    if is_prompt_only := max_tokens == 0:
        max_tokens = 1  # the engine always answers, and the response leaves that token out
    sampling = {name: value for name, kind in _SAMPLING.items() if (value := fields.take(name, kind)) is not None}
    if sampling.get("top_p") == 0:
        sampling["top_p"] = _LEAST_TOP_P
    logprobs = _chat_logprobs(fields) if is_chat else fields.take("logprobs", _NumLogprobs)
    try:
        params = SamplingParams(
            max_tokens=max_tokens or (None if is_chat else _COMPLETION_TOKENS),
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
            **sampling,
        )
    except EngineError as error:
        raise ApiError(400, str(error)) from None
    if params.ignore_eos and not params.stop and not params.stop_token_ids and max_tokens:
        # Load generators send both; an answer that cannot stop early meets any minimum up to its maximum.
        fields.take("min_tokens", Annotated[int, Meta(ge=0, le=min(max_tokens, 2**62))])
    prompts = [_conversation(fields)] if is_chat else _prompts(fields)
    add_generation_prompt = is_chat and fields.take("add_generation_prompt", bool, True)
    template_variables = fields.take("chat_template_kwargs", dict, {}) if is_chat else {}
    n = fields.take("n", _Count, 1)
    if len(prompts) * n > settings.max_queue:
        message = f"The request asks for {len(prompts) * n} answers, and the queue holds {settings.max_queue}"
        raise ApiError(400, f"{message}: send fewer prompts, or lower n.", "n" if n > 1 else "prompt")
    stream, options = fields.take("stream", bool, False), fields.take("stream_options", StreamOptions, StreamOptions())
    return_token_ids = fields.take("return_token_ids", bool, False)
    fields.refuse_rest()
    return CompletionRequest(
        id=f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid4().hex}",
        prompts=prompts,
        is_chat=is_chat,
        add_generation_prompt=add_generation_prompt,
        template_variables=template_variables,
        n=n,
        params=params,
        given=frozenset([*sampling, *(["max_tokens"] if max_tokens else [])]),
        most_tokens=sys.maxsize if stream else _most_tokens(len(prompts) * n, max_tokens, params.logprobs),
        body_bytes=len(body),
        model_name=settings.model_name,
        stream=stream,
        stream_options=options,
        return_token_ids=return_token_ids,
        echo=echo,
        is_prompt_only=is_prompt_only,
    )


def check_model(name: str, settings: ServerSettings) -> None:
    if name != settings.model_name:
        message = f"The model {name[:200]!r} is not served here: ask for {settings.model_name!r}."
        raise ApiError(404, message, "model", "model_not_found")


def _most_tokens(num_choices: int, max_tokens: int | None, num_alternatives: int | None) -> int:
    """An answer that is not streamed is held whole."""
    most = max(MAX_ANSWER_BYTES // (num_choices * token_bytes(num_alternatives)), 1)
    if (max_tokens or 0) > most:
        message = (
            f"The answers could take more than the limit of {MAX_ANSWER_BYTES >> 20} MiB, which allows {most} tokens "
            "for each: lower max_tokens, n or the number of log-probabilities, or set stream to true."
        )
        raise ApiError(400, message, "max_tokens", "answer_too_large")
    return most


def _convert(value: Any, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"Invalid {name}: {str(error).replace('`$', f'`{name}')}.", name, "invalid_value") from None


def _chat_logprobs(fields: _Fields) -> int | None:
    wanted, count = fields.take("logprobs", bool), fields.take("top_logprobs", _NumLogprobs, 0)
    if count and not wanted:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs", "invalid_value")
    return count if wanted else None


def _prompts(fields: _Fields) -> Any:
    prompt = fields.take("prompt", Any)
    if not prompt or not isinstance(prompt, str | list):
        message = "prompt must be a text, a list of token ids, or a list of either, and not empty."
        raise ApiError(400, message, "prompt", "invalid_value")
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt[0], str | list):
        return _convert(prompt, list[str] if isinstance(prompt[0], str) else list[list[int]], "prompt")
    return [_convert(prompt, list[int], "prompt")]


def _conversation(fields: _Fields) -> list[dict[str, str]]:
    if not (messages := fields.take("messages", list[dict])):
        raise ApiError(400, 'messages must be a list such as [{"role": "user", "content": "Hi"}].', "messages")
    return [_message(message, f"messages[{number}]") for number, message in enumerate(messages)]


def _message(message: dict[str, Any], place: str) -> dict[str, str]:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise ApiError(400, f"{place}.role must be one of {', '.join(_ROLES)}.", f"{place}.role", "invalid_value")
    # Clients send an earlier answer back whole, with its empty `tool_calls`, `refusal` and so on.
    for key, value in message.items():
        if value and key not in ("role", "content", "name") and (key, value) not in _PLAIN_TYPES:
            param = f"{place}.{key[:80]}"
            raise ApiError(400, f"{param} is not supported: leave it out.", param, "unsupported_parameter")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    elif content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        complaint = f'{place}.content must be a text, or a list of parts of the type "text".'
        raise ApiError(400, complaint, f"{place}.content", "invalid_value")
    name = {"name": _convert(message["name"], str, f"{place}.name")} if message.get("name") else {}
    return {"role": _ROLES[role], "content": content, **name}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
