"""The plugin that hands a bare `asv run` or `asv find` to the runner."""
