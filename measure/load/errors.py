"""What can go wrong with an endpoint, and the limits past which input is refused."""

MAX_TOKENS = 2**24
MAX_LOAD = 100_000  # clients, or requests a second


class EndpointError(ValueError):
    """Bad input, or a server that cannot be used. One line that names the cause and the fix, and holds no secret."""
