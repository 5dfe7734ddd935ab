"""A throwaway clone of this checkout, with a commit for each fault that a trial plants."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from longwatch.measure.demo.plants import Plant, commit, git

BASE = "trial-base"


def clone_with(clone: Path, plants: Mapping[str, Plant]) -> None:
    """Clones HEAD as the tag BASE, with a tag `trial-NAME` on top for each plant. It appears only when it is whole."""
    draft = clone.with_name(f"draft-{os.getpid()}")
    subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], draft], check=True)
    git(draft, "tag", BASE)
    for name, plant in plants.items():
        git(draft, "tag", f"trial-{name}", commit(draft, plant, f"Plant: {name}"))
        git(draft, "checkout", "--detach", BASE)
    draft.rename(clone)
