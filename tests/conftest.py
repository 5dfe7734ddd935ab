import os
import shutil

# Triton reads this when it is first imported, which transformers may do before the Triton tests are collected.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
