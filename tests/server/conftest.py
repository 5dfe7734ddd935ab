import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# These tests are small versions of scripts/serve_trials.py, and borrow the engine tests' checkpoint.
sys.path += [str(ROOT / "scripts"), str(ROOT / "tests/engine")]
