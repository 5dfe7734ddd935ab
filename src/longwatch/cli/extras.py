"""`require` names the optional extra that a command lacks. It lives in `results`, which needs it for PostgreSQL."""

from longwatch.results.extras import require

__all__ = ["require"]
