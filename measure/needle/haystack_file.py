"""Reads --haystack-file."""

import json
import re
from pathlib import Path

from longwatch.benchmarks.suite import SettingsError


def read_haystack(path: Path) -> str:
    """Plain text, or JSON Lines whose objects have a `text`."""
    try:
        data = path.read_bytes()
        content = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingsError(f"Cannot read the haystack {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"The haystack {path} is not UTF-8 text: save it as UTF-8.") from None
    content = re.sub(r"\r\n?", "\n", content)
    if "\0" in content:
        raise SettingsError(f"The haystack {path} is not a text file: give plain text or JSON Lines.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', content):
        lines = enumerate(content.split("\n"), 1)
        content = "\n\n".join(_text_of(line, f"Line {number} of {path}") for number, line in lines if line.strip())
    if not content.strip():
        raise SettingsError(f"The haystack {path} holds no text: give another, or leave --haystack-file out.")
    return content.strip()


def _text_of(line: str, where: str) -> str:
    try:
        text = json.loads(line)["text"]
        text.encode()
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        raise SettingsError(f'{where} is not an object such as {{"text": "..."}}: write one on each line.') from None
    return text.strip()
