"""The pieces that pages are built from."""

from pathlib import Path
from typing import Any

# A Dash component, text, a list of those, or None.
Node = Any

# The style sheets and scripts that go with them.
ASSETS = Path(__file__).parent.with_name("assets")
