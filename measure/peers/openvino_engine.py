"""OpenVINO GenAI, through the continuous-batching pipeline that its server uses."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import openvino
import openvino_genai

from longwatch.measure.peers.setup import Prompts, Setup

_MODEL_FILE = "openvino_model.xml"
_BLOCK_SIZE = 32  # on a CPU


class OpenVino:
    """`setup.model` is a GGUF file in a folder of its own. GenAI converts it once, and keeps the result beside it."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._folder = setup, Path(setup.model).parent
        self._request = openvino_genai.GenerationConfig(max_new_tokens=setup.max_length, ignore_eos=True)
        self._request.set_eos_token_id(0)  # without a tokenizer there is none, which is refused
        self._request_ids, self._handles = count(), list[Any]()
        if not (self._folder / _MODEL_FILE).exists():
            self._open(Path(setup.model), enable_save_ov_model=True)
        self._pipeline = self._open(self._folder)

    def __del__(self) -> None:
        self.forget()

    def prefill(self, prompts: Prompts) -> None:
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        self._handles = [self._pipeline.add_request(next(self._request_ids), ids, self._request) for ids in tensors]
        while not all(handle.can_read() for handle in self._handles):
            if not self._pipeline.has_non_finished_requests():
                raise RuntimeError("a request was dropped")
            self._pipeline.step()
        for handle in self._handles:
            handle.read()

    def decode(self) -> None:
        self._pipeline.step()
        if not all(handle.can_read() and handle.read() for handle in self._handles):
            raise RuntimeError("a request lagged or ended early")

    def first_logits(self, prompts: Prompts, next_tokens: list[int]) -> np.ndarray:
        """GenAI decodes only its own tokens, so the next token is prefilled with the prompt."""
        longer = [[*prompt, token] for prompt, token in zip(prompts, next_tokens, strict=True)]
        return np.stack([self.logits_at(prompt, range(len(prompt) - 2, len(prompt))) for prompt in longer])

    def logits_at(self, prompt: list[int], positions: range) -> np.ndarray:
        """GenAI shows no logits, so from now on a copy of the model runs, which hands them out. It is not timed."""
        self.forget()
        if not (tapped := self._folder / "tapped").exists():
            model = openvino.Core().read_model(self._folder / _MODEL_FILE)
            (result,) = model.get_results()
            logits = result.input_value(0)
            logits.get_tensor().set_names(set())
            result.input(0).replace_source_output(_Tap([logits]).output(0))
            model.output(0).set_names({"logits"})
            openvino.save_model(model, tapped / _MODEL_FILE, compress_to_fp16=False)
        self._pipeline = self._open(tapped, extensions=[openvino.OpExtension(_Tap)])
        rows, position = list[np.ndarray](), count()
        _Tap.receive = lambda logits: rows.extend(row.copy() for row in logits[:, 0] if next(position) in positions)
        self.prefill([prompt])
        return np.stack(rows)

    def forget(self) -> None:
        """A cancelled request gives its blocks back in the next step."""
        for handle in self._handles:
            handle.cancel()
        if self._handles:
            self._pipeline.step()
        self._handles = []

    def _open(self, path: Path, **properties: Any) -> Any:
        setup, settings, scheduler = self._setup, self._setup.settings, openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = settings["chunk"] or setup.batch_size * setup.max_length
        scheduler.num_kv_blocks = setup.batch_size * (setup.max_length // _BLOCK_SIZE + 2)
        if settings.get("sparse"):
            scheduler.use_sparse_attention = True
            scheduler.sparse_attention_config.mode = openvino_genai.SparseAttentionMode.XATTENTION
        properties |= {"INFERENCE_NUM_THREADS": setup.num_threads, "INFERENCE_PRECISION_HINT": settings["precision"]}
        properties |= {"KV_CACHE_PRECISION": settings["cache"]}
        no_tokenizer = openvino_genai.Tokenizer(self._folder)
        return openvino_genai.ContinuousBatchingPipeline(path, no_tokenizer, scheduler, "CPU", **properties)


class _Tap(openvino.Op):
    """Passes its input on, and shows it to `receive`. GenAI makes the instances, from the first class of this name."""

    class_type_info = openvino.DiscreteTypeInfo("Tap", "extension")
    receive: ClassVar[Callable[[np.ndarray], None]]

    def __init__(self, inputs: Any = None) -> None:
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def visit_attributes(self, visitor: Any) -> bool:
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Any, inputs: Any) -> bool:
        _Tap.receive(inputs[0].data)
        outputs[0].shape = inputs[0].shape
        inputs[0].copy_to(outputs[0])
        return True
