"""A prompt as `echo` sends it back."""

from longwatch.engine.outputs import RequestOutput
from longwatch.engine.text.detokenizer import Detokenizer
from longwatch.engine.text.tokenizer import Tokenizer
from longwatch.server.messages import Echo


def echo_of(prompt: object, output: RequestOutput, tokenizer: Tokenizer | None) -> Echo:
    """A text comes back as it was sent, and token ids as what they read as."""
    first, *token_ids = output.prompt_token_ids
    if output.prompt_logprobs is None:
        return Echo(prompt if isinstance(prompt, str) else tokenizer.decode([first, *token_ids]) if tokenizer else "")
    logprobs = [entries for entries in output.prompt_logprobs if entries]
    if tokenizer is None:
        return Echo("", f"token_id:{first}", token_ids, logprobs)
    start = Detokenizer(tokenizer, [], (), skip_special=False).preview(first, is_last=not token_ids)
    pieces = (entries[token].decoded_token or "" for token, entries in zip(token_ids, logprobs, strict=True))
    decoded = start + "".join(pieces)
    text = prompt if isinstance(prompt, str) else decoded
    return Echo(text, start, token_ids, logprobs, lead=max(decoded.rfind(text), 0))
