"""How records' fields are spelled in the database."""

import json
import struct
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any


def pack_samples(samples: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(samples)}d", *samples)


def unpack_samples(packed: bytes | None) -> tuple[float, ...]:
    return struct.unpack(f"<{len(packed) // 8}d", packed) if packed else ()


def to_epoch(moment: datetime | None) -> float | None:
    """A time with no zone counts as UTC, so that a file imports alike everywhere."""
    return None if moment is None else moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def from_epoch(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)


def storable(text: str) -> str:
    """Text from a crashed process may hold NUL or half a surrogate pair, which databases refuse."""
    return text.replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()
