"""What can go wrong with an endpoint. This folder has no `__init__.py`, which keeps asv's discovery out of it."""


class EndpointError(ValueError):
    """Bad input, or a server that cannot be used. One line that names the cause and the fix, and holds no secret."""
