"""The pieces that pages are built from."""

from pathlib import Path

# The style sheets and scripts that go with them.
ASSETS = Path(__file__).parent.with_name("assets")
