"""The earlier name of `longwatch.process`."""

from longwatch.process import OUTPUT_TAIL_BYTES, Child, ChildFailed, call, describe_exit

__all__ = ["OUTPUT_TAIL_BYTES", "Child", "ChildFailed", "call", "describe_exit"]
