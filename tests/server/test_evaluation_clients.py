"""What evaluation harnesses send: `echo`, sampling settings beyond OpenAI's basics, and a template's variables."""

import json
import urllib.error
import urllib.request

import pytest
from engine_cases import TURN, engine, write_piece_model
from served import serve

from longwatch import SamplingParams
from longwatch.engine.models.builtin.byte_tokenizer import ByteTokenizer
from longwatch.server.errors import ApiError
from longwatch.server.input_processor import InputProcessor
from longwatch.server.parsing import parse_request
from longwatch.server.settings import ServerSettings

TEXT = "red fox é red"
HELLO = [{"role": "user", "content": "red fox"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer = write_piece_model(folder)
    tokenizer.add_bos_token = True
    tokenizer.chat_template += "{% if enable_thinking is false %}" + TURN + "{% endif %}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    return engine(model)


@pytest.fixture(scope="module")
def post(model):
    def send(**body):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(server.url + path, json.dumps({"temperature": 0} | body).encode(), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            if not body.get("stream"):
                return json.load(response)
            return [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]

    with serve("--num-kv-blocks 64 --max-num-batched-tokens 16", str(model)) as server:
        yield send


def test_echo_scores_every_token_of_each_prompt_though_it_is_cached(post, llm):
    prompts = [llm.get_tokenizer().encode(TEXT * count) for count in (4, 1)]
    post(prompt=prompts, max_tokens=1)
    choices = post(prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1234)["choices"]
    for ids, choice in zip(prompts, choices, strict=True):
        rows = llm.logits({"prompt_token_ids": ids}, range(len(ids))).log_softmax(-1)
        expected = [row[token].item() for row, token in zip(rows, [*ids[1:], rows[-1].argmax()], strict=True)]
        scores = choice["logprobs"]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        assert [max(best.values()) for best in scores["top_logprobs"][1:]] == pytest.approx(rows.amax(-1), abs=1e-4)
        assert "".join(scores["tokens"]) == choice["text"]


def test_an_echoed_text_comes_back_as_sent_with_true_offsets_streamed_or_not(post):
    settings = {"prompt": TEXT, "max_tokens": 3, "ignore_eos": True, "skip_special_tokens": False}
    text = TEXT + post(**settings)["choices"][0]["text"]
    assert post(**settings, echo=True)["choices"][0]["text"] == text
    (whole,) = post(**settings, echo=True, logprobs=0)["choices"]
    tokens, offsets = whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"]
    assert (whole["text"], tokens[0], offsets[:2]) == (text, "<s>", [0, 0])
    assert all(text.startswith(token, offset) for token, offset in zip(tokens[2:], offsets[2:], strict=True))
    chunks = [chunk["choices"][0] for chunk in post(**settings, echo=True, logprobs=0, stream=True)]
    assert "".join(chunk["text"] for chunk in chunks) == text
    assert [offset for chunk in chunks for offset in chunk["logprobs"]["text_offset"]] == offsets


def test_echo_with_no_tokens_gives_the_prompt_alone(post):
    result = post(prompt=TEXT, echo=True, logprobs=1, max_tokens=0, n=2)
    assert [(choice["text"], choice["finish_reason"]) for choice in result["choices"]] == [(TEXT, "length")] * 2
    usage, scores = result["usage"], result["choices"][1]["logprobs"]["token_logprobs"]
    assert (usage["completion_tokens"], usage["prompt_tokens"]) == (0, len(scores))


def test_an_echo_too_large_to_hold_is_refused_before_any_work():
    body = json.dumps({"prompt": "x" * 30_000, "echo": True, "logprobs": 20, "stream": True}).encode()
    request = parse_request(body, False, ServerSettings("m", 4, 2**20, 5, 60, 60, 60))
    with pytest.raises(ApiError, match="limit of 256 MiB"):
        InputProcessor(ByteTokenizer(), 258, 10**6, 10**6).encode(request)


def test_penalties_and_the_bias_reach_the_engine(post, llm):
    settings = {"temperature": 1, "seed": 3, "max_tokens": 30, "ignore_eos": True, "min_p": 0.05}
    settings |= {"repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": 0.4, "logit_bias": {260: -9}}
    expected = llm.generate(TEXT, SamplingParams(**settings))[0].outputs[0].token_ids
    assert post(prompt=TEXT, return_token_ids=True, **settings)["choices"][0]["token_ids"] == expected
    assert "outside the vocabulary" in post(prompt=TEXT, logit_bias={10**6: 1})["error"]["message"]


def test_a_top_p_of_zero_is_greedy(post):
    assert post(prompt=TEXT, top_p=0, temperature=5)["choices"] == post(prompt=TEXT)["choices"]


def test_a_message_may_name_its_type(post):
    typed = post(messages=[HELLO[0] | {"type": "text"}], max_tokens=4)
    assert typed["choices"] == post(messages=HELLO, max_tokens=4)["choices"]


def test_a_templates_variables_reach_it_but_cannot_replace_it(post):
    def ask(**variables):
        return post(messages=HELLO, max_tokens=1, chat_template_kwargs=variables)

    lengths = [ask(enable_thinking=flag)["usage"]["prompt_tokens"] for flag in (True, False)]
    assert lengths[1] == lengths[0] + 1
    for name in ("chat_template", "tokenize", "messages"):
        assert ask(**{name: "x"})["error"]["param"] == "chat_template_kwargs"
