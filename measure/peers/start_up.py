"""Times whole commands, from their start to the first character of the answer."""

import os
import subprocess
import sys
import tempfile
from time import perf_counter

from longwatch.measure.peers.cases import OURS
from longwatch.measure.peers.worker import PeerFailure

_PROMPT = "Name three primes."
_TRANSFORMERS_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
chat = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:]), flush=True)
"""


def first_token(engine: str, folder: str, num_threads: int) -> tuple[float, str]:
    """The seconds that it took, and its text."""
    ours = ["-m", "longwatch.cli", "generate", _PROMPT, "--model", folder, "--max-tokens", "1"]
    command = [sys.executable, "-P", *(ours if engine == OURS else ["-c", _TRANSFORMERS_SCRIPT, folder, _PROMPT])]
    environment = os.environ | {"OMP_NUM_THREADS": str(num_threads), "CUDA_VISIBLE_DEVICES": ""}
    start = perf_counter()
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages, env=environment) as process,
    ):
        assert process.stdout
        text = process.stdout.read(1)
        seconds = perf_counter() - start
        text += process.stdout.read()
        if process.wait():
            messages.seek(0)
            last_line = messages.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise PeerFailure(f"{engine}'s command failed: {last_line}")
    return seconds, text.decode(errors="replace").strip()
