"""English text for prompts, since sparsity depends on the text. It is the help text that ships with CPython."""

import hashlib
from functools import cache


@cache
def prose() -> str:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return " ".join(dict.fromkeys(filter(None, paragraphs)))


def prose_hash() -> str:
    return hashlib.sha256(prose().encode()).hexdigest()[:8]
