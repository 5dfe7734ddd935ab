"""The text that needles are hidden in: generated, or given. Either goes on for ever."""

import itertools
import random
import re
from collections.abc import Iterator

_PIECE_CHARACTERS = 4000

# No digit and no name occurs, so nothing here can be taken for a needle.
_TEMPLATES = (
    "{when}, the {who} {did} the {kind} {thing} {where}.",
    "The {who} said that the {thing} {where} had looked {kind} for a long time.",
    "Nobody {did} the {thing} until the {who} came back from the {place}.",
    "A {kind} {thing} was left {where}, and the {who} {did} it {how}.",
    "{when}, the road to the {place} was {state}, so the {who} stayed {where}.",
    "It took the {who} most of the day to bring the {thing} to the {place}.",
    "The {place} was {state}, although the {who} had {did} every {thing} there.",
    "The {who} {did} the {thing} {how} and then walked on to the {place}.",
    "People at the {place} still talk about the {kind} {thing} that the {who} {did}.",
    "Since the {place} was {state}, the {who} waited {where} with a {kind} {thing}.",
    "{when}, the {who} wrote a short letter about the {thing} from the {place}.",
    "Whoever goes past the {place} can see a {kind} {thing} {where}.",
)
_WORDS = {
    "when": "In the morning|After the rain|Later that week|Before the harvest|Towards evening|In early spring|At noon"
    "|During the winter|The next day|Long ago|After supper|At the end of summer",
    "who": "baker|ferryman|gardener|teacher|carpenter|beekeeper|doctor|shepherd|painter|weaver|innkeeper|surveyor"
    "|librarian|miller|potter|fisherman|tailor|blacksmith|cook|apprentice",
    "did": "mended|painted|carried|cleaned|borrowed|moved|examined|sold|covered|polished|sketched|weighed|packed"
    "|returned|noticed|ordered",
    "kind": "wooden|heavy|narrow|faded|plain|crooked|dusty|sturdy|green|small|worn|handsome|damp|pale|rough|shabby",
    "thing": "ladder|basket|lantern|table|barrel|cart|blanket|gate|kettle|bench|boat|mirror|saddle|chest|bucket|shelf"
    "|wheel|rug|stove|fence",
    "where": "near the bridge|behind the barn|by the river|under the oak|in the yard|at the crossroads|beside the well"
    "|on the hill|along the canal|in the cellar|outside the shop|at the edge of the wood",
    "place": "market|harbour|orchard|school|quarry|meadow|station|mill|village|farm|workshop|valley|lighthouse|inn",
    "state": "quiet|crowded|muddy|closed|empty|busy|flooded|cold|dark|noisy",
    "how": "with care|in a hurry|without a word|once more|quite slowly|with some help|as usual|rather badly",
}


def haystack_pieces(text: str | None, seed: int) -> Iterator[str]:
    """Stretches of a few thousand characters. Each round reads `text` from a place of its own."""
    return _generated(seed) if text is None else _repeated(text, seed)


def _generated(seed: int) -> Iterator[str]:
    draw = random.Random(seed).random  # the one method whose stream Python promises to keep
    words = {slot: choices.split("|") for slot, choices in _WORDS.items()}

    def fill(slot: re.Match[str]) -> str:
        choices = words[slot[1]]
        return choices[int(draw() * len(choices))]

    while True:
        yield re.sub(r"\{(\w+)\}", fill, "".join(" " + _TEMPLATES[int(draw() * len(_TEMPLATES))] for _ in range(50)))


def _repeated(text: str, seed: int) -> Iterator[str]:
    text = f" {text}" * -(-_PIECE_CHARACTERS // len(text))
    # Cut before a space that follows a sentence, or else a word, so that the cuts change no token.
    most, least = _PIECE_CHARACTERS, _PIECE_CHARACTERS // 2
    pieces = re.findall(
        rf"(?s).{{{least},{most}}}(?<=[.!?])(?=\s)|.{{{least},{most}}}(?<=\S)(?=\s)|.{{1,{most}}}", text
    )
    first = int(random.Random(seed).random() * len(pieces)) if seed else 0
    return itertools.cycle(pieces[first:] + pieces[:first])
