"""Faults to plant in a throwaway copy of the engine.

A plant is code that is appended to a file and wraps what is there, so it outlasts edits of that file.
"""

from pathlib import Path
from typing import NamedTuple

from longwatch.results.history.git import run_git

_GIT_SETTINGS = ("user.name=Longwatch", "user.email=longwatch@localhost", "commit.gpgsign=false", "tag.gpgsign=false")


class Plant(NamedTuple):
    file: str
    code: str


def slowdown(share: float, function: str = "LLM.step", imports: str = "") -> Plant:
    """The function takes longer by this share of its own time."""
    code = f"""
{imports}
def _stretched(function):
    from time import perf_counter

    def slower(*arguments, **options):
        started = perf_counter()
        result = function(*arguments, **options)
        until = started + (perf_counter() - started) * {1 + share}
        while perf_counter() < until:
            pass
        return result

    return slower


{function} = _stretched({function})
"""
    return Plant("engine/llm.py", code)


NOTHING = Plant("engine/llm.py", "# Nothing has changed.\n")

QUADRATIC_LOOP = Plant(
    "engine/core/scheduler.py",
    """
def count_shared_blocks(self, schedule=Scheduler.schedule):
    self.num_shared = 0
    for request in self.running:
        # Sampled, so that a short request hardly feels it.
        for block in request.block_tables[-1][::16]:
            for other in request.block_tables[-1]:
                self.num_shared += block == other
    return schedule(self)


Scheduler.schedule = count_shared_blocks
""",
)

LEAK = Plant(
    "engine/llm.py",
    """
_prompts = []


def remember_prompt(self, request_id, prompt, params=None, *, add_request=LLM.add_request):
    _prompts.append({name: list(token_ids) for name, token_ids in prompt.items()})
    add_request(self, request_id, prompt, params)


LLM.add_request = remember_prompt
""",
)


def git(clone: Path, *arguments: str) -> str:
    return run_git(*arguments, folder=clone, config=_GIT_SETTINGS).decode().strip()


def commit(clone: Path, plant: Plant, subject: str) -> str:
    """Commits the plant on top of what is checked out, and returns the hash."""
    with (clone / plant.file).open("a") as file:
        file.write(plant.code)
    git(clone, "commit", "--all", "--message", subject)
    return git(clone, "rev-parse", "HEAD")
