"""Faults to plant in the engine, and a throwaway clone with a commit for each.

A plant is code that is appended to a file and wraps what is there, so it outlasts edits of that file.
"""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

BASE = "trial-base"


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
    identity = ["-c", "user.name=Trials", "-c", "user.email=trials@example.com", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", "-C", clone, *identity, *arguments], check=True, capture_output=True, text=True)
    return done.stdout.strip()


def commit(clone: Path, plant: Plant, subject: str) -> str:
    """Commits the plant on top of what is checked out, and returns the hash."""
    with (clone / plant.file).open("a") as file:
        file.write(plant.code)
    git(clone, "commit", "--all", "--message", subject)
    return git(clone, "rev-parse", "HEAD")


def clone_with(clone: Path, plants: Mapping[str, Plant]) -> None:
    """Clones HEAD as the tag BASE, with a tag `trial-NAME` on top for each plant. It appears only when it is whole."""
    draft = clone.with_name(f"draft-{os.getpid()}")
    subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], draft], check=True)
    git(draft, "tag", BASE)
    for name, plant in plants.items():
        git(draft, "tag", f"trial-{name}", commit(draft, plant, f"Plant: {name}"))
        git(draft, "checkout", "--detach", BASE)
    draft.rename(clone)
