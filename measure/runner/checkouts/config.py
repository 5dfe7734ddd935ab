"""Finds asv's configuration. Outside a checkout, the installed package stands in for a repository with one commit.

It is copied into the usual environment, so its series go on across upgrades, and one during a run changes nothing.
"""

import shutil
import time
from pathlib import Path
from typing import Any

from asv.config import Config
from asv.repo import Repo
from asv.util import UserError

from longwatch.measure.installed import PACKAGE, installed_commit
from longwatch.measure.runner.worker.messages import COMMIT_FILE
from longwatch.results.errors import ResultsError
from longwatch.results.project import folders_upwards

PLUGIN = ".longwatch.results.asv_plugin"


class InstalledPackage(Repo):
    dvcs = "installed"

    def __init__(self, url: str, mirror_path: str) -> None:
        self._folder = Path(url)
        self.commit = installed_commit(self._folder)

    @classmethod
    def url_match(cls, url: str) -> bool:
        return False

    def checkout(self, path: str, commit_hash: str) -> None:
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(self._folder, Path(path, PACKAGE), ignore=shutil.ignore_patterns("__pycache__"))
        Path(path, COMMIT_FILE).write_text(commit_hash)

    def pull(self) -> None:
        pass

    def get_branch_commits(self, branch: str) -> list[str]:
        return [self.commit.hash]

    def get_hash_from_name(self, name: str) -> str:
        if name not in ("HEAD", self.commit.hash, self.commit.short):
            raise self._only_one()
        return self.commit.hash

    def get_hashes_from_range(self, range_spec: str) -> list[str]:
        return [self.get_hash_from_name(range_spec)]

    def get_tags(self) -> dict[str, str]:
        raise self._only_one()

    def get_date(self, commit_hash: str) -> int:
        """For asv's own files, which must have one."""
        return round(1000 * time.time())

    def _only_one(self) -> ResultsError:
        return ResultsError(
            f"This folder has no asv.conf.json, so only the installed Longwatch ({self.commit.short}) can be measured: "
            "leave the range out, or run this in a checkout."
        )


def config_folder() -> Path | None:
    """The current folder, or one above it in the same repository, if it has a configuration of asv."""
    return next((folder for folder in folders_upwards() if _has_config(folder)), None)


def folder_config() -> Any:
    try:
        return Config.load()
    except (UserError, ValueError) as error:
        folder = config_folder()
        example = folder if folder and folder != Path.cwd() else "the checkout"
        raise ResultsError(f"Run this in a folder with a sound asv.conf.json, such as {example}: {error}") from None


def own_settings() -> dict[str, Any]:
    """Those of our own asv.conf.json that hold wherever the code lies."""
    return {
        "project": PACKAGE,
        "branches": ["HEAD"],
        "plugins": [PLUGIN],
        "environment_type": "checkout",
        "longwatch_worker": True,
        "env_dir": ".asv/env",
        "results_dir": ".asv/results",
    }


def installed_config() -> Any:
    """For the package and its benchmarks where they are installed."""
    folder = Path(__file__).parents[3]
    places = {"repo": str(folder), "dvcs": InstalledPackage.dvcs, "benchmark_dir": str(folder / "benchmarks")}
    return Config.from_json(own_settings() | places)


def _has_config(folder: Path) -> bool:
    return any((folder / f"asv.conf.{suffix}").exists() for suffix in ("json", "jsonc"))
