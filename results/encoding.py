"""How records' fields are spelled in the database."""

import json
import struct
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from math import isfinite
from typing import Any

from longwatch.results.errors import DAMAGED, DatabaseError

# The last page of a long row holds at least this much of it.
ZEROED_SAMPLES = bytes(3500)


def pack_samples(samples: Sequence[float]) -> bytearray:
    """The finite samples as little-endian doubles. A bytearray, which sqlite3 binds much faster than bytes."""
    if not isfinite(sum(samples)):
        samples = [sample for sample in samples if isfinite(sample)]
    return bytearray(_doubles(len(samples)).pack(*samples))


def unpack_samples(packed: bytes) -> tuple[float, ...]:
    return _doubles(len(packed) // 8).unpack(packed) if packed else ()


@lru_cache
def _doubles(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}d")


def to_epoch(moment: datetime | None) -> float | None:
    """A time with no zone counts as UTC, so that a file imports alike everywhere."""
    return None if moment is None else moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def from_epoch(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def to_json(value: Any, *, sort_keys: bool = False) -> str:
    """Strict JSON: NaN and infinities become text."""
    try:
        return json.dumps(value, separators=(",", ":"), default=str, sort_keys=sort_keys, allow_nan=False)
    except (TypeError, ValueError):
        # The round trip also turns keys of mixed types, which cannot be sorted, into text.
        return to_json(json.loads(json.dumps(value, default=str), parse_constant=str), sort_keys=sort_keys)


def from_json(stored: str) -> Any:
    try:
        return json.loads(stored)
    except ValueError:
        raise DatabaseError(f"the database {DAMAGED}") from None


def sealed(text: str) -> str:
    """With its checksum in front."""
    return f"{zlib.crc32(text.encode()):08x}{text}"


def unsealed(stored: object) -> str | None:
    """None where the text is not what `sealed` made."""
    return stored[8:] if isinstance(stored, str) and sealed(stored[8:]) == stored else None


def storable(text: str) -> str:
    """Text from a crashed process may hold NUL or half a surrogate pair, which databases refuse."""
    return text.replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()
