"""Drives each engine through its fastest interface. Each imports its library itself, so a process holds only one."""

import ctypes
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from longwatch.measure.peers.cases import LLAMA_CPP, OPENVINO, OURS, TRANSFORMERS
from longwatch.measure.peers.setup import Prompts, Setup


class Longwatch:
    def __init__(self, setup: Setup) -> None:
        import torch

        from longwatch import LLM, SamplingParams

        torch.set_num_threads(setup.num_threads)
        # A batch is prefilled in one step, so that its sequences decode at equal lengths.
        budget = setup.batch_size * setup.max_length if setup.batch_size > 1 else None
        limits: dict[str, Any] = {"max_model_len": setup.max_length, "max_num_batched_tokens": budget}
        self._llm = LLM(setup.model, device="cpu", verbose=False, **limits, **setup.settings)
        self._params = SamplingParams(temperature=0, max_tokens=setup.max_length, ignore_eos=True)
        self._ids: list[str] = []
        self.density = 1.0

    def forget(self) -> None:
        self._llm.abort_request(self._ids)
        self._llm.reset_prefix_cache()

    def prefill(self, prompts: Prompts) -> None:
        llm, before = self._llm, self._llm.stats()
        self._ids = [str(number) for number in range(len(prompts))]
        for request_id, prompt in zip(self._ids, prompts, strict=True):
            llm.add_request(request_id, {"prompt_token_ids": prompt}, self._params)
        while not (outputs := llm.step()):
            pass
        self._check(outputs)
        after = llm.stats()
        self.density = (after.attention_pairs - before.attention_pairs) / (after.causal_pairs - before.causal_pairs)

    def decode(self) -> None:
        self._check(self._llm.step())

    def logits_at(self, prompt: list[int], positions: range) -> np.ndarray:
        self.forget()
        return self._llm.logits({"prompt_token_ids": prompt}, positions).numpy()

    def _check(self, outputs: list[Any]) -> None:
        if len(outputs) != len(self._ids) or any(one.finished or one.num_cached_tokens for one in outputs):
            raise RuntimeError(outputs[0].outputs[0].error or "a request lagged, ended early or hit the prefix cache")


class Peer:
    """`logits` are the latest of each sequence, and `tokens` the greedy choices that the next step will read."""

    logits: np.ndarray
    tokens: list[int]

    def prefill(self, prompts: Prompts) -> None:
        self._advance(prompts)

    def decode(self) -> None:
        self._advance([[token] for token in self.tokens])

    def first_logits(self, prompts: Prompts, next_tokens: list[int]) -> np.ndarray:
        """After the prompts, and after one more token each: [sequences, 2, vocabulary]."""
        self.forget()
        self.prefill(prompts)
        first, self.tokens = self.logits, next_tokens
        self.decode()
        return np.stack([first, self.logits], 1)

    def _advance(self, token_ids: Prompts) -> None:
        self.logits = self._forward(token_ids)
        self.tokens = self.logits.argmax(-1).tolist()

    def forget(self) -> None:
        raise NotImplementedError

    def _forward(self, token_ids: Prompts) -> np.ndarray:
        raise NotImplementedError


class Transformers(Peer):
    def __init__(self, setup: Setup) -> None:
        import torch
        import transformers

        torch.set_num_threads(setup.num_threads)
        transformers.logging.disable_progress_bar()
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._model = load(setup.model, dtype=setup.settings["dtype"], attn_implementation="sdpa")
        if setup.num_layers:
            self._model.model.layers = self._model.model.layers[: setup.num_layers]
        self._chunk = setup.settings["chunk"] or setup.max_length
        # Releases differ in what they call it.
        self._cache_name = "cache" if "cache" in self._model.forward.__annotations__ else "past_key_values"
        self._cache = None

    def logits_at(self, prompt: list[int], positions: range) -> np.ndarray:
        import torch

        with torch.inference_mode():
            return self._model(torch.tensor([prompt]), logits_to_keep=torch.tensor(positions)).logits[0].float().numpy()

    def forget(self) -> None:
        self._cache = None

    def _forward(self, token_ids: Prompts) -> np.ndarray:
        import torch

        with torch.inference_mode():
            for chunk in torch.tensor(token_ids).split(self._chunk, 1):
                output = self._model(chunk, use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache})
                self._cache = output[self._cache_name]
        return output.logits[:, -1].float().numpy()


class LlamaCpp(Peer):
    """Through the C interface, as llama-bench does: the library's Python class adds work of its own."""

    def __init__(self, setup: Setup) -> None:
        import llama_cpp as library

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        library.llama_backend_init()
        self._library, settings = library, setup.settings
        model_params, params = library.llama_model_default_params(), library.llama_context_default_params()
        model_params.n_gpu_layers = 0
        params.n_ctx = params.n_batch = setup.batch_size * (-(-setup.max_length // 256) * 256)
        params.n_ubatch, params.n_seq_max = settings["ubatch"], setup.batch_size
        params.n_threads = params.n_threads_batch = setup.num_threads
        params.flash_attn_type = int(settings["attention"] != "plain")
        params.kv_unified = settings["unified"]
        if settings["attention"] == "flash q8_0":
            params.type_k = params.type_v = library.GGML_TYPE_Q8_0
        self._model = library.llama_model_load_from_file(os.fsencode(setup.model), model_params)
        self._context = self._model and library.llama_init_from_model(self._model, params)
        self._batch = library.llama_batch_init(params.n_batch, 0, 1)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot load {setup.model} with {settings}")
        self._vocab_size = library.llama_vocab_n_tokens(library.llama_model_get_vocab(self._model))
        self._position = 0

    def __del__(self) -> None:
        if getattr(self, "_context", None):
            self._library.llama_batch_free(self._batch)
            self._library.llama_free(self._context)
            self._library.llama_model_free(self._model)

    def forget(self) -> None:
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)
        self._position = 0

    def _forward(self, token_ids: Prompts) -> np.ndarray:
        batch, length = self._batch, len(token_ids[0])
        batch.n_tokens = len(token_ids) * length
        tokens, positions = batch.token, batch.pos
        counts, sequences, wanted = batch.n_seq_id, batch.seq_id, batch.logits
        for row in range(batch.n_tokens):
            number, offset = divmod(row, length)
            tokens[row], positions[row] = token_ids[number][offset], self._position + offset
            counts[row], sequences[row][0], wanted[row] = 1, number, offset == length - 1
        if status := self._library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._position += length
        rows = (
            self._library.llama_get_logits_ith(self._context, row) for row in range(length - 1, batch.n_tokens, length)
        )
        row_type = ctypes.c_float * self._vocab_size
        return np.stack([np.frombuffer(row_type.from_address(ctypes.addressof(row.contents)), "f") for row in rows])


def _openvino(setup: Setup) -> Any:
    # Importing OpenVINO reports to its maker. Without this module, it takes a stub of its own.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from longwatch.measure.peers.openvino_engine import OpenVino

    return OpenVino(setup)


ENGINES: dict[str, Callable[[Setup], Any]] = {
    OURS: Longwatch,
    TRANSFORMERS: Transformers,
    LLAMA_CPP: LlamaCpp,
    OPENVINO: _openvino,
}
