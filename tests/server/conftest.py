import sys
from pathlib import Path

# These tests borrow the engine tests' checkpoint.
sys.path.append(str(Path(__file__).parents[1] / "engine"))
