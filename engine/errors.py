"""What the engine raises. Light enough to import without torch."""


class EngineError(ValueError):
    """Bad input: a model, a setting or a request that cannot be served. The message names the cause and the fix."""


class EngineDeadError(RuntimeError):
    """A fault has left the device unusable. Only a new process can recover."""
