"""The process that holds the engine."""
