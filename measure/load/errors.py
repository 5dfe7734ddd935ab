"""What can go wrong with an endpoint."""


class EndpointError(ValueError):
    """Bad input, or a server that cannot be used. One line that names the cause and the fix, and holds no secret."""
